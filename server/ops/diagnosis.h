#pragma once

#include "proto/node.pb.h"
#include "server/ops/node.h"

namespace ferry::server {

// What `ferry doctor` prints.
void Diagnose(Node& node, Reply<v1::Diagnosis> reply);

}  // namespace ferry::server
