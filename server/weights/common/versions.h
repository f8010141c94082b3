// Definitions about versions that the coordinator, holders and readers share.
#pragma once

#include <memory>

#include "proto/peer_weights.pb.h"
#include "server/runtime/ids.h"
#include "server/weights/common/instant.h"
#include "server/weights/common/model_name.h"

namespace ferry::server {

using WeightsReply = Reply<v1::WeightsResponse>;
using ManifestPointer = std::shared_ptr<const v1::Manifest>;

// Serials lie between these, so that no step, token count or time in nanoseconds is taken for one.
inline constexpr uint64_t kLowestSerial = 1'000'000'000'000'000;
inline constexpr uint64_t kHighestSerial = 100 * kLowestSerial;

inline constexpr int kDefaultKeep = 2;

inline bool IsSerial(uint64_t number) {
  return number >= kLowestSerial && number <= kHighestSerial;
}

inline VersionId IdOf(const v1::VersionInfo& info) { return VersionId{info.id()}; }
inline VersionId IdOf(const v1::Manifest& manifest) { return IdOf(manifest.info()); }
inline VersionId IdOf(const v1::CatalogRequest::Report& report) {
  return VersionId{report.version_id()};
}
inline VersionId IdOf(const v1::StoredVersion& stored) { return VersionId{stored.id()}; }
inline VersionId IdOf(const v1::Mark& mark) { return VersionId{mark.version_id()}; }
inline ShardId IdOf(const v1::Manifest::Shard& shard) { return ShardId{shard.id()}; }
inline ShardId IdOf(const v1::ShardOffer& offer) { return ShardId{offer.shard_id()}; }
inline MemberId IdOf(const v1::ModelUser& user) { return MemberId{user.id()}; }
inline ClientId PublisherOf(const v1::ShardOffer& offer) { return ClientId{offer.publisher_id()}; }
inline MemberId CoordinatorOf(const v1::Manifest& manifest) {
  return MemberId{manifest.coordinator_id()};
}

// A *brief* manifest names a commit, and leaves out what grows with the cluster.
inline bool IsBrief(const v1::Manifest& manifest) {
  return manifest.has_info() && manifest.holders().empty() && manifest.shards().empty();
}
inline v1::Manifest BriefOf(const v1::Manifest& manifest) {
  v1::Manifest brief;
  brief.mutable_info()->set_id(manifest.info().id());
  brief.mutable_info()->set_version(manifest.info().version());
  brief.mutable_info()->set_serial(manifest.info().serial());
  brief.set_coordinator_id(manifest.coordinator_id());
  return brief;
}

inline bool Selects(const v1::VersionSelector& selector, VersionId id, int64_t label,
                    uint64_t serial) {
  return (!selector.has_version() || label == selector.version()) &&
         (selector.id() == 0 || Raw(id) == selector.id()) && serial > selector.newer_than() &&
         (selector.older_than() == 0 || serial < selector.older_than());
}

inline bool Selects(const v1::VersionSelector& selector, const v1::VersionInfo& info) {
  return Selects(selector, IdOf(info), info.version(), info.serial());
}

// As v1::Reader defines it.
inline int64_t LagOf(const v1::Reader& reader, int64_t newest_label, uint64_t newest_serial) {
  if (reader.serial() == newest_serial) return 0;
  int64_t lag = 0;  // Trainers choose version numbers, so this may overflow.
  return __builtin_sub_overflow(newest_label, reader.version(), &lag) || lag < 1 ? 1 : lag;
}

// Such a reader wants the step that the trainer is about to publish.
inline bool WaitsForLabel(const v1::VersionSelector& selector) {
  return selector.has_version() && selector.has_newer_than();
}

// Whether the offer's launcher keeps its name over restarts, so that its run is one attempt of it.
inline bool NeedsAttempt(const v1::ShardOffer& offer) {
  return offer.process_id() != 0 && offer.run().empty() && !offer.launch().empty() &&
         !offer.guest();
}

// When a publisher's process started and when it connected. For several, the latest of each.
struct Coming {
  static Coming Of(const v1::RollCall& call, Instant now) {
    return {now - PeriodOf(call.since_last_start()), now - PeriodOf(call.since_last_connection())};
  }
  v1::RollCall ToRollCall(Instant now) const {
    v1::RollCall call;
    *call.mutable_since_last_start() = ToDurationProto(now - started);
    *call.mutable_since_last_connection() = ToDurationProto(now - connected);
    return call;
  }
  // Whether another publisher, which ended at `ended`, was gone by then; see v1::RollCall.
  bool IsAfter(Instant ended, bool has_died) const {
    return ended <= (has_died ? connected : started);
  }

  Instant started = Instant::min();
  Instant connected = Instant::min();
};

inline absl::Status LeftBeforeAgreeingError(int rank) {
  return PeerLostError(
      absl::StrFormat("rank %d ended before all ranks had come, so those may be of a restart; wait "
                      "for the first version's task, or give run=",
                      rank),
      {rank});
}

inline absl::string_view RunKeyOf(const v1::Manifest& manifest) {
  return manifest.runs().empty() ? absl::string_view() : *manifest.runs().rbegin();
}

// Whether a run that has gone on with `label` has left the earlier version behind: a job that
// resumes from step 10 abandons the step 11 of the run before it.
inline bool Abandons(absl::string_view run_key, int64_t label, const v1::Manifest& earlier) {
  return run_key != RunKeyOf(earlier) && label <= earlier.info().version();
}

inline absl::Status DidNotCommitError(const ModelName& name, int64_t label,
                                      const absl::Status& cause) {
  return Annotate(cause, name.ToString(label) + " did not commit");
}

inline absl::Status LacksShardError(const ModelName& name, const v1::VersionInfo& info) {
  return absl::UnavailableError(absl::StrFormat("%s lacks a shard, since %s; publish again",
                                                name.ToString(info.version()),
                                                info.unavailable_reason()));
}

}  // namespace ferry::server
