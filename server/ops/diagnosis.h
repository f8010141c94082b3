#pragma once

#include "proto/node.pb.h"
#include "server/ops/node.h"

namespace ferry::server {

// What `ferry doctor` prints. It may block for seconds.
v1::Diagnosis Diagnose(Node& node);

}  // namespace ferry::server
