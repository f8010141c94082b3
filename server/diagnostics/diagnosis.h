#pragma once

#include "server/node.h"

namespace ferry::server {

// Blocks.
v1::Diagnosis Diagnose(Node& node);

}  // namespace ferry::server
