#include "server/weights/fetcher.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "core/wire.h"
#include "kernels/checksum/checksum.h"
#include "server/weights/pages.h"

namespace ferry::server {

absl::StatusOr<v1::Manifest> Fetcher::Find(const ModelName& name,
                                           const v1::VersionSelector& selector,
                                           const std::stop_token& stop) {
  FERRY_ASSIGN_OR_RETURN(const absl::Duration wait, FromProto(selector.wait()));
  const absl::Duration peer_timeout = services_.peers.cluster().peer_timeout();
  const absl::Time start = absl::Now();
  v1::CatalogRequest request;
  v1::CatalogRequest::Find& find = *name.WriteTo(request).mutable_find();
  *find.mutable_selector() = selector;
  *find.mutable_hold() = ToProto(peer_timeout / 4);
  for (const auto& copy : copies_.CopiesOf(name)) {
    if (!selector.whole()) find.add_copied_ids(copy->version_id());
  }
  while (true) {
    const absl::Duration left = std::max(start + wait - absl::Now(), absl::ZeroDuration());
    *find.mutable_selector()->mutable_wait() = ToProto(left);
    absl::StatusOr<v1::WeightsResponse> answer = services_.peers.AskCoordinator(request, stop);
    if (answer.ok() && !answer->has_manifest()) continue;
    if (answer.ok()) {
      const v1::VersionInfo& info = answer->manifest().info();
      if (info.unavailable_reason().empty() ||
          std::ranges::count(find.copied_ids(), info.id()) > 0) {
        return std::move(*answer->mutable_manifest());
      }
      return absl::UnavailableError(absl::StrFormat("%s lacks a shard, since %s; publish again",
                                                    name.ToString(info.version()),
                                                    info.unavailable_reason()));
    }
    if (!absl::IsUnavailable(answer.status())) return answer.status();
    if (std::optional<v1::Manifest> known = FindHere(name, selector)) return *std::move(known);
    if (absl::Now() - start >= (selector.has_newer_than() ? wait : std::min(wait, peer_timeout))) {
      return answer.status();
    }
    FERRY_RETURN_IF_ERROR(Pause(kRetryPause, stop));
  }
}

std::optional<v1::Manifest> Fetcher::FindHere(const ModelName& name,
                                              const v1::VersionSelector& selector) {
  std::vector<v1::Manifest> known = services_.store.ManifestsOf(name);
  for (const auto& copy : copies_.CopiesOf(name)) known.push_back(copy->manifest);
  std::erase_if(known, [&](const v1::Manifest& one) { return !Matches(one.info(), selector); });
  if (known.empty()) return std::nullopt;
  return std::ranges::max(known, {}, [](const v1::Manifest& one) { return one.info().serial(); });
}

absl::StatusOr<Fetcher::Fetched> Fetcher::Fetch(const ModelName& name, v1::VersionSelector selector,
                                                const v1::Want& want, absl::Duration timeout,
                                                const std::stop_token& stop) {
  FERRY_ASSIGN_OR_RETURN(v1::Manifest manifest, Find(name, selector, stop));
  const std::shared_ptr<void> busy = activity_;
  selector.clear_wait();
  selector.set_whole(true);
  while (true) {
    absl::StatusOr<Fetched> fetched = FetchVersion({name, manifest, timeout}, want, stop);
    if (fetched.ok()) return fetched;
    const absl::Status error =
        Annotate(fetched.status(), "cannot fetch " + name.ToString(manifest.info().version()));
    if (!absl::IsUnavailable(error)) return error;
    absl::StatusOr<v1::Manifest> other = Find(name, selector, stop);
    if (!other.ok() || other->info().id() == manifest.info().id()) return error;
    manifest = *std::move(other);
  }
}

absl::StatusOr<Fetcher::Fetched> Fetcher::FetchVersion(Job job, const v1::Want& want,
                                                       const std::stop_token& stop) {
  FERRY_ASSIGN_OR_RETURN(const auto version, layouts_.Of(job.manifest, stop));
  const auto& holders = job.manifest.holders();
  const auto node = static_cast<int>(
      std::ranges::find(holders, services_.peers.cluster().self().id(), &v1::Member::id) -
      holders.begin());
  const std::string& metadata = job.manifest.info().metadata();
  job.plan_key = ChecksumOfValues<uint64_t>({version->id, static_cast<uint64_t>(node)},
                                            Target::KeyOf(want, metadata));
  FERRY_ASSIGN_OR_RETURN(job.plan, plans_.Get(job.plan_key, [&] {
    return CopyPlan::Make(version, want, metadata, node);
  }));
  const uint64_t target_id = job.plan->target.id;
  if (auto copy = copies_.Find(job.name, job.manifest.info().id(), target_id)) return Fetched{copy};

  for (CopyCache::Pointer& copy : copies_.CopiesOf(job.name)) {
    if (copy->target().id != target_id) continue;
    if (job.base && job.base->manifest.info().serial() > copy->manifest.info().serial()) continue;
    job.base = std::move(copy);
  }
  absl::StatusOr<Fetched> fetched = Fill(job, stop);
  // The base may be what is damaged, or what the trainer wanted back.
  const bool may_be_base = absl::IsDataLoss(fetched.status()) || IsShardGone(fetched.status());
  return may_be_base && std::exchange(job.base, nullptr) != nullptr ? Fill(job, stop) : fetched;
}

absl::StatusOr<Fetcher::Fetched> Fetcher::Fill(Job& job, const std::stop_token& stop) {
  std::stop_source ended;
  const std::stop_callback pass_on(stop, [&] { ended.request_stop(); });
  // Before its turn, in which the version might be retired.
  Suppliers suppliers = PinSources(job, [ended] { ended.request_stop(); });
  const auto fill = [&]() -> absl::StatusOr<Fetched> {
    const Target& target = job.plan->target;
    const uint64_t version_id = job.manifest.info().id();
    FERRY_ASSIGN_OR_RETURN(const auto turn, copies_.TakeTurn(job.name, ended.get_token()));
    if (auto copy = copies_.Find(job.name, version_id, target.id)) return Fetched{copy};
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Storage> storage, Allocate(job, ended.get_token()));

    std::vector<CopyCache::Pointer> siblings = copies_.CopiesOf(job.name);
    std::erase_if(siblings, [&](const auto& copy) { return copy->version_id() != version_id; });
    std::ranges::sort(siblings, {}, [](const auto& copy) { return copy->target().id; });
    std::vector<const Target*> their_targets;
    Sources their_bytes;
    uint64_t key = job.plan_key;
    for (const CopyCache::Pointer& copy : siblings) {
      their_bytes[static_cast<int>(their_targets.size())].bytes = {
          copy->storage->data, static_cast<size_t>(copy->storage->size)};
      their_targets.push_back(&copy->target());
      key = ChecksumOfValues<uint64_t>({copy->target().id}, key);
    }
    suppliers[Leg::kSiblings] = NewSiblingSupplier(services_, std::move(their_bytes));
    FERRY_ASSIGN_OR_RETURN(const auto legs, routes_.Get(key, [&] {
      return Route(*job.plan, their_targets, parcel_bytes_);
    }));

    FERRY_ASSIGN_OR_RETURN(const int64_t received,
                           Assemble(target, *legs, suppliers, storage->data,
                                    job.base ? job.base->storage->data : nullptr,
                                    services_.blocking, ended.get_token()));
    const auto copy =
        std::make_shared<const Copy>(job.name, job.manifest, job.plan, std::move(storage));
    copies_.Add(copy);
    return Fetched{copy, received};
  };
  absl::StatusOr<Fetched> fetched = fill();
  if (fetched.ok() || stop.stop_requested() || !ended.stop_requested()) return fetched;
  return Annotate(ShardGoneError(), "this node");
}

Suppliers Fetcher::PinSources(const Job& job, const std::function<void()>& on_evicted) {
  std::map<int, v1::SessionRequest::Pin> pins;
  for (const int node : job.plan->source_nodes) {
    *pins[node].mutable_reader() = services_.peers.cluster().self();
    *pins[node].mutable_timeout() = ToProto(job.timeout);
  }
  for (int rank = 0; rank < job.manifest.shards_size(); ++rank) {
    const v1::Manifest::Shard& shard = job.manifest.shards(rank);
    if (!pins.contains(shard.holder())) continue;
    v1::SessionRequest::Pin::Shard& wanted = *pins[shard.holder()].add_shards();
    wanted.set_rank(rank);
    wanted.set_id(shard.id());
    if (job.base && shard.holder() != job.plan->node && rank < job.base->manifest.shards_size()) {
      wanted.set_base_id(job.base->manifest.shards(rank).id());
    }
  }
  Suppliers suppliers;
  for (const auto& [node, pin] : pins) {
    suppliers[node] = node == job.plan->node
                          ? NewLocalSupplier(services_, pin, on_evicted)
                          : NewRemoteSupplier(services_, job.manifest.holders(node), pin);
  }
  return suppliers;
}

absl::StatusOr<std::shared_ptr<Storage>> Fetcher::Allocate(Job& job, const std::stop_token& stop) {
  absl::StatusOr<std::shared_ptr<Storage>> storage = copies_.Allocate(job.name, job.plan->target);
  if (!storage.ok() && std::exchange(job.base, nullptr) != nullptr) {
    storage = copies_.Allocate(job.name, job.plan->target);
  }
  if (!storage.ok() || !(*storage)->fresh) return storage;
  FERRY_RETURN_IF_ERROR(FaultInAndWait(**storage, stop));
  return storage;
}

}  // namespace ferry::server
