#pragma once

#include "server/node.h"

namespace ferry::server {

// How long a status waits for another daemon. It is wanted most when one is stuck.
inline constexpr absl::Duration kStatusPatience = absl::Seconds(2);

// What this daemon knows by itself.
v1::NodeStatus DescribeNode(Node& node);

// That, and what the coordinator says of the members and the models. Does not block.
void GetStatus(Node& node, Reply<v1::NodeStatus> reply);

// The same, but it blocks.
v1::NodeStatus AwaitStatus(Node& node);

void MeasureLag(const google::protobuf::RepeatedPtrField<v1::ModelStatus>& newest,
                v1::NodeStatus::Weights& weights);

}  // namespace ferry::server
