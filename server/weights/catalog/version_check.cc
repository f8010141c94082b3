#include "server/weights/catalog/version_check.h"

#include "absl/cleanup/cleanup.h"
#include "core/os/secret.h"

namespace ferry::server {
namespace {

// A large shard takes a while to hash. A holder that is lost ends the wait sooner.
constexpr absl::Duration kPatienceForDigests = absl::Seconds(600);

}  // namespace

absl::StatusOr<ModelVersions::Contents> VersionChecker::Check(const v1::Manifest& manifest,
                                                              Instant completed,
                                                              const std::stop_token& stop) {
  v1::Found found;
  *found.mutable_manifest() = manifest;
  FERRY_ASSIGN_OR_RETURN(const auto version, layouts_.Of(found, stop));
  if (version->size_bytes == 0) {
    return InvalidArgument("none of its tensors has any element; publish the model's weights");
  }
  FERRY_ASSIGN_OR_RETURN(const auto replicas,
                         checks_.Get(version->id, [&] { return ReplicaCheck::Plan(*version); }));
  FERRY_RETURN_IF_ERROR(replicas->Run(*version, [&](const ReplicaCheck::Requests& requests) {
    return Ask(manifest, requests, stop);
  }));
  if (manifest.has_roll_call()) {
    v1::RollCall call =
        Coming::Of(manifest.roll_call(), completed).ToRollCall(EventLoop::Clock::now());
    call.set_process_set(manifest.roll_call().process_set());
    ReplicaCheck::Requests requests;
    for (int rank = 0; rank < manifest.shards_size(); ++rank) {
      *requests[rank].mutable_roll_call() = call;
    }
    FERRY_RETURN_IF_ERROR(Ask(manifest, requests, stop).status());
  }
  return ModelVersions::Contents{version->weight_count, version->size_bytes, version};
}

absl::StatusOr<ReplicaCheck::Digests> VersionChecker::Ask(const v1::Manifest& manifest,
                                                          const ReplicaCheck::Requests& requests,
                                                          const std::stop_token& stop) const {
  std::stop_source ended;
  const std::stop_callback pass_on(stop, [&] { ended.request_stop(); });
  Liveness& liveness = peers_.cluster().liveness();
  const uint64_t watcher = RandomId();
  const absl::Cleanup unwatch = [&] {
    for (const v1::Member& holder : manifest.holders()) liveness.Unwatch(IdOf(holder), watcher);
  };
  const auto holder_of = [&](int rank) -> const v1::Member& {
    return manifest.holders(manifest.shards(rank).holder());
  };

  std::map<int, Future<absl::StatusOr<v1::WeightsResponse>>> answers;
  for (const auto& [rank, wanted] : requests) {
    v1::WeightsRequest request;
    *request.mutable_digest() = wanted;
    request.mutable_digest()->set_shard_id(manifest.shards(rank).id());
    peers_.Call(holder_of(rank), std::move(request), kPatienceForDigests, answers[rank].Setter());
    if (peers_.IsSelf(holder_of(rank))) continue;
    liveness.Watch(holder_of(rank), watcher, [ended](const std::string&) { ended.request_stop(); });
  }
  ReplicaCheck::Digests digests;
  for (const auto& [rank, wanted] : requests) {
    const absl::StatusOr<v1::WeightsResponse> answer = answers[rank].Await(ended.get_token());
    if (wanted.has_roll_call() && absl::IsAborted(answer.status())) return answer.status();
    if (!answer.ok() ||
        answer->digests_size() != wanted.regions_size() + (wanted.whole() ? 1 : 0)) {
      return PeerLostError(
          absl::StrFormat("node %s did not say what rank %d has published: %s",
                          Quote(holder_of(rank).name()), rank,
                          ended.stop_requested() ? "a node was lost" : answer.status().message()),
          {rank});
    }
    digests[rank].assign(answer->digests().begin(), answer->digests().end());
  }
  return digests;
}

}  // namespace ferry::server
