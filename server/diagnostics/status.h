#pragma once

#include "server/node.h"

namespace ferry::server {

// How long to wait for another daemon. Short, since status matters most when a daemon is stuck.
inline constexpr absl::Duration kStatusPatience = absl::Seconds(2);

// What this daemon knows by itself.
v1::NodeStatus DescribeNode(Node& node);

// DescribeNode(), plus the coordinator's members and models. Does not block.
void GetStatus(Node& node, Reply<v1::NodeStatus> reply);

// A blocking GetStatus().
v1::NodeStatus AwaitStatus(Node& node);

// Fills in each reader's lag, and from that `fetched`.
void MeasureLag(const google::protobuf::RepeatedPtrField<v1::ModelStatus>& newest,
                v1::NodeStatus::Weights& weights);

}  // namespace ferry::server
