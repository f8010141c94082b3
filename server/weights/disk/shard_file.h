#pragma once

#include <stop_token>
#include <string>

#include "proto/stored.pb.h"
#include "server/weights/common/held_shard.h"

// One rank's shard as a safetensors file, with a tensor for each buffer that is not tied to an
// earlier one. These block.
namespace ferry::server {

// Gives what the manifest must say of it, but for the rank. DataLoss if the shard has changed since
// it was published.
absl::StatusOr<v1::StoredVersion::Files> WriteShardFile(const std::string& path,
                                                        const HeldShard& shard,
                                                        const std::stop_token& stop);

// Reads only the header.
absl::Status InspectShardFile(const std::string& path, const ShardLayout& layout,
                              const v1::StoredVersion::Files& entry);

// Puts each buffer at its offset from `shard`. With null, it only checks them.
absl::Status ReadShardFile(const std::string& path, const ShardLayout& layout,
                           const v1::StoredVersion::Files& entry, std::byte* shard,
                           const std::stop_token& stop);

}  // namespace ferry::server
