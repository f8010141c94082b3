#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "proto/peer_weights.pb.h"
#include "proto/stored.pb.h"
#include "server/weights/common/model_name.h"

// The JSON in --state_dir: each version's manifest, the drops and the marks; see stored.proto.
namespace ferry::server {

inline constexpr int kStoredFormat = 1;

// Leaves `files` empty. `holder` is this daemon's index in the manifest's holders.
v1::StoredVersion ToStored(const ModelName& name, const v1::Manifest& manifest, int holder);
v1::Manifest FromStored(const v1::StoredVersion& stored);

// Adds the checksum.
absl::StatusOr<std::string> PrintManifest(v1::StoredVersion stored);

// Unimplemented if the text has a later format, and DataLoss if it is damaged.
absl::StatusOr<v1::StoredVersion> ParseManifest(absl::string_view text);

// Like PrintManifest() and ParseManifest(), for the lists of drops and of marks.
absl::StatusOr<std::string> PrintDrops(v1::StoredDrops stored);
absl::StatusOr<v1::StoredDrops> ParseDrops(absl::string_view text);
absl::StatusOr<std::string> PrintMarks(v1::StoredMarks stored);
absl::StatusOr<v1::StoredMarks> ParseMarks(absl::string_view text);

}  // namespace ferry::server
