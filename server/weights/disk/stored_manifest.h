#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "proto/peer_weights.pb.h"
#include "proto/stored.pb.h"
#include "server/weights/common/model_name.h"

// The JSON in --state_dir: each version's manifest, and the list of drops; see stored.proto.
namespace ferry::server {

inline constexpr int kStoredFormat = 1;

// With no files yet.
v1::StoredVersion ToStored(const ModelName& name, const v1::Manifest& manifest, int holder);
v1::Manifest FromStored(const v1::StoredVersion& stored);

// Adds the checksum.
absl::StatusOr<std::string> PrintManifest(v1::StoredVersion stored);

// Unimplemented if it is of a later format, and DataLoss if it is damaged.
absl::StatusOr<v1::StoredVersion> ParseManifest(absl::string_view text);

// The same two for the drops.
absl::StatusOr<std::string> PrintDrops(v1::StoredDrops stored);
absl::StatusOr<v1::StoredDrops> ParseDrops(absl::string_view text);

}  // namespace ferry::server
