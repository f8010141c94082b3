#pragma once

#include <stop_token>
#include <string>

#include "proto/stored.pb.h"
#include "server/weights/common/held_shard.h"

// One rank's shard as a safetensors file, with one tensor per buffer; tied buffers are stored once.
// All of these functions block.
namespace ferry::server {

// Returns the file's manifest entry, with the rank unset. DataLoss if the shard has changed since
// it was published.
absl::StatusOr<v1::StoredVersion::Files> WriteShardFile(const std::string& path,
                                                        const HeldShard& shard,
                                                        const std::stop_token& stop);

// Checks the file's header against `layout`, without reading the tensors.
absl::Status InspectShardFile(const std::string& path, const ShardLayout& layout,
                              const v1::StoredVersion::Files& entry);

// Reads each buffer to its offset in `shard`. If `shard` is null, only verifies the checksum.
absl::Status ReadShardFile(const std::string& path, const ShardLayout& layout,
                           const v1::StoredVersion::Files& entry, std::byte* shard,
                           const std::stop_token& stop);

}  // namespace ferry::server
