#include "server/weights/disk/stored_manifest.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "core/limits.h"
#include "core/wire.h"
#include "kernels/checksum/checksum.h"
#include "server/runtime/stored_json.h"

namespace ferry::server {
namespace {

uint64_t ChecksumOf(v1::StoredVersion stored) {
  stored.clear_checksum();
  stored.clear_follows();
  return ChecksumOfText(stored.SerializeAsString());
}

template <typename Stored>
uint64_t ChecksumOf(Stored stored) {
  stored.clear_checksum();
  return ChecksumOfText(stored.SerializeAsString());
}

template <typename Stored>
absl::StatusOr<std::string> Print(Stored stored) {
  stored.set_checksum(ChecksumOf(stored));
  FERRY_ASSIGN_OR_RETURN(const std::string text, ToJson(stored));
  return text + "\n";
}

template <typename Stored>
absl::StatusOr<Stored> Parse(absl::string_view text, absl::string_view what) {
  Stored stored;
  const bool is_json =
      ParseStoredJson(std::string(absl::StripPrefix(text, "\xEF\xBB\xBF")), stored);
  if (is_json && stored.format() > kStoredFormat) {
    return absl::UnimplementedError(
        absl::StrFormat("it is of format %d, and this release reads up to %d; upgrade ferryd",
                        stored.format(), kStoredFormat));
  }
  if (is_json && stored.checksum() == ChecksumOf(stored)) return stored;
  return absl::DataLossError(absl::StrFormat("it is not the %s that was written", what));
}

bool IsConsistent(const v1::StoredVersion& stored) {
  std::vector<int> own_ranks;
  for (int rank = 0; rank < stored.shards_size(); ++rank) {
    const int holder = stored.shards(rank).holder();
    if (holder < 0 || holder >= stored.holders_size()) return false;
    if (holder == stored.holder()) own_ranks.push_back(rank);
  }
  return !own_ranks.empty() && stored.shards_size() <= kMaxRanks &&
         std::ranges::equal(own_ranks, stored.files(), {}, {}, &v1::StoredVersion::Files::rank);
}

}  // namespace

v1::StoredVersion ToStored(const ModelName& name, const v1::Manifest& manifest, int holder) {
  const v1::VersionInfo& info = manifest.info();
  v1::StoredVersion stored;
  name.WriteTo(stored).set_format(kStoredFormat);
  stored.set_version(info.version());
  stored.set_serial(info.serial());
  stored.set_id(info.id());
  stored.set_metadata(info.metadata());
  stored.set_run(info.run());
  stored.set_tensor_count(info.tensor_count());
  stored.set_size_bytes(info.size_bytes());
  stored.set_keep(manifest.keep());
  stored.set_coordinator_id(manifest.coordinator_id());
  stored.set_holder(holder);
  *stored.mutable_runs() = manifest.runs();
  *stored.mutable_follows() = manifest.follows();
  for (const v1::Member& member : manifest.holders()) {
    v1::StoredVersion::Holder& added = *stored.add_holders();
    added.set_id(member.id());
    added.set_name(member.name());
    added.set_address(member.address());
  }
  for (const v1::Manifest::Shard& shard : manifest.shards()) {
    v1::StoredVersion::Shard& added = *stored.add_shards();
    added.set_id(shard.id());
    added.set_layout_checksum(shard.layout_id());
    added.set_holder(shard.holder());
  }
  return stored;
}

v1::Manifest FromStored(const v1::StoredVersion& stored) {
  v1::Manifest manifest;
  v1::VersionInfo& info = *manifest.mutable_info();
  info.set_model(stored.model());
  info.set_version(stored.version());
  info.set_serial(stored.serial());
  info.set_id(stored.id());
  info.set_metadata(stored.metadata());
  info.set_run(stored.run());
  info.set_rank_count(stored.shards_size());
  info.set_tensor_count(stored.tensor_count());
  info.set_size_bytes(stored.size_bytes());
  manifest.set_keep(stored.keep());
  manifest.set_coordinator_id(stored.coordinator_id());
  manifest.set_wants_saving(true);
  *manifest.mutable_runs() = stored.runs();
  *manifest.mutable_follows() = stored.follows();
  for (const v1::StoredVersion::Holder& holder : stored.holders()) {
    v1::Member& added = *manifest.add_holders();
    added.set_id(holder.id());
    added.set_name(holder.name());
    added.set_address(holder.address());
  }
  for (const v1::StoredVersion::Shard& shard : stored.shards()) {
    v1::Manifest::Shard& added = *manifest.add_shards();
    added.set_id(shard.id());
    added.set_layout_id(shard.layout_checksum());
    added.set_holder(shard.holder());
  }
  return manifest;
}

absl::StatusOr<std::string> PrintManifest(v1::StoredVersion stored) {
  return Print(std::move(stored));
}

absl::StatusOr<v1::StoredVersion> ParseManifest(absl::string_view text) {
  FERRY_ASSIGN_OR_RETURN(v1::StoredVersion stored, Parse<v1::StoredVersion>(text, "manifest"));
  if (IsConsistent(stored)) return stored;
  return absl::DataLossError("its ranks and holders do not fit together");
}

absl::StatusOr<std::string> PrintDrops(v1::StoredDrops stored) {
  stored.set_format(kStoredFormat);
  return Print(std::move(stored));
}

absl::StatusOr<v1::StoredDrops> ParseDrops(absl::string_view text) {
  return Parse<v1::StoredDrops>(text, "list of drops");
}

absl::StatusOr<std::string> PrintMarks(v1::StoredMarks stored) {
  stored.set_format(kStoredFormat);
  return Print(std::move(stored));
}

absl::StatusOr<v1::StoredMarks> ParseMarks(absl::string_view text) {
  return Parse<v1::StoredMarks>(text, "list of tags and rollbacks");
}

}  // namespace ferry::server
