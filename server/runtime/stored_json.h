#pragma once

#include <string>

#include "google/protobuf/util/json_util.h"

namespace ferry::server {

// Parses JSON from --state_dir or etcd, and ignores fields that a later release has added.
inline bool ParseStoredJson(const std::string& text, google::protobuf::Message& message) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  return google::protobuf::util::JsonStringToMessage(text, &message, options).ok();
}

}  // namespace ferry::server
