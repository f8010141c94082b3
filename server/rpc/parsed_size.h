#pragma once

#include <cstdint>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/zero_copy_stream.h"

namespace ferry::server {

// About how much memory a message takes once it is parsed, which can be a hundred times its own
// size. That includes the messages that travel serialized inside it, and not the data of a Write,
// which has a budget of its own. It stops counting once it is past `limit`, or at a malformed byte.
int64_t ParsedSize(google::protobuf::io::ZeroCopyInputStream& bytes,
                   const google::protobuf::Descriptor& type, int64_t limit);

}  // namespace ferry::server
