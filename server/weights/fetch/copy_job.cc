#include "server/weights/fetch/copy_job.h"

#include <algorithm>

#include "core/wire.h"
#include "kernels/checksum/checksum.h"
#include "server/weights/common/pages.h"

namespace ferry::server {
namespace {

absl::Status NoSourceError() {
  return absl::UnavailableError("some of the version's bytes are on no node that answers");
}

bool Converts(const ResolvedSpec& resolved) {
  return !std::ranges::equal(resolved.buffers, resolved.layout.ranks[0].buffers, {},
                             &ResolvedSpec::Buffer::dtype, &TensorSpec::dtype);
}

// A base needs no check, since a delta against a damaged one fails its own.
std::unique_ptr<NodeSource> SourceOfCopies(const SourceServices& services,
                                           const std::vector<CopyCache::Pointer>& copies,
                                           bool is_base) {
  Sources sources;
  for (int index = 0; const CopyCache::Pointer& copy : copies) {
    Source& source = sources[index++];
    source.bytes = {copy->storage->data, static_cast<size_t>(copy->storage->size)};
    if (!is_base && copy->relayed != nullptr) source.checksums = copy->relayed->checksums();
  }
  return NewSiblingSource(services, std::move(sources));
}

}  // namespace

CopyJob::Context::Context(SourceServices services, LayoutStore& layouts, CopyCache& copies,
                          RelayedCopies& relayed_copies, int64_t parcel_bytes)
    : services(std::move(services)),
      layouts(layouts),
      copies(copies),
      relayed_copies(relayed_copies),
      parcel_bytes(parcel_bytes),
      specs(16, layouts.memo_bytes()),
      plans(16, layouts.memo_bytes()),
      routes(32, layouts.memo_bytes()),
      direct_reads(32, layouts.memo_bytes()) {}

int64_t CopyJob::Context::SourcePlans::footprint() const {
  int64_t bytes = 0;
  for (const SourcePlan& source_plan : source_plans) {
    bytes += std::ssize(source_plan.serialized_request) +
             std::ssize(source_plan.destinations) * int64_t{sizeof(Tile) + sizeof(TileDestination)};
  }
  return bytes;
}

// Records a failure of its node, so that the next attempt can avoid that node.
class CopyJob::TrackedSource : public NodeSource {
 public:
  TrackedSource(CopyJob& job, int node, std::unique_ptr<NodeSource> inner)
      : job_(job), node_(node), inner_(std::move(inner)) {}

  absl::Status AwaitPinned(const std::stop_token& stop) override {
    return Track(inner_->AwaitPinned(stop), stop);
  }
  absl::StatusOr<std::vector<float>> Measure(const SourcePlan& source_plan,
                                             const std::stop_token& stop) override {
    auto magnitudes = inner_->Measure(source_plan, stop);
    FERRY_RETURN_IF_ERROR(Track(magnitudes.status(), stop));
    return magnitudes;
  }
  absl::Status Deliver(const SourcePlan& source_plan, const Delivery& delivery,
                       const std::stop_token& stop) override {
    return Track(inner_->Deliver(source_plan, delivery, stop), stop);
  }
  bool ExpectsDeltas(const std::stop_token& stop) override { return inner_->ExpectsDeltas(stop); }
  void OnCached(uint64_t spec_id) override { inner_->OnCached(spec_id); }

 private:
  absl::Status Track(const absl::Status& outcome, const std::stop_token& stop) const {
    const MutexLock lock(job_.mutex_);
    if (!outcome.ok() && !stop.stop_requested()) job_.failed_nodes_.insert(node_);
    job_.has_met_damage_ |= absl::IsDataLoss(outcome);
    return outcome;
  }

  CopyJob& job_;
  const int node_;
  const std::unique_ptr<NodeSource> inner_;
};

CopyJob::CopyJob(Context& context, ModelName name, v1::Found found, const v1::FetchRequest& request,
                 absl::Duration timeout, std::stop_token stop)
    : context_(context),
      name_(std::move(name)),
      found_(std::move(found)),
      request_(request),
      timeout_(timeout),
      stop_(std::move(stop)),
      nodes_(found_.manifest().holders().begin(), found_.manifest().holders().end()),
      absent_nodes_(found_.absent_holders().begin(), found_.absent_holders().end()) {}

absl::StatusOr<std::optional<CopyJob::Result>> CopyJob::Prepare() {
  pass_on_stop_.reset();
  interrupted_ = {};
  pass_on_stop_.emplace(stop_, [this] { interrupted_.request_stop(); });
  if (stop_.stop_requested()) return StoppedWaitingError();
  const v1::VersionInfo& info = found_.manifest().info();
  FERRY_ASSIGN_OR_RETURN(version_, context_.layouts.Of(found_, stop_));
  spec_key_ = ChecksumOfValues<uint64_t>({version_->id},
                                         ResolvedSpec::KeyOf(request_.want(), info.metadata()));
  const auto resolve = [&]() -> absl::StatusOr<SlimSpec> {
    FERRY_ASSIGN_OR_RETURN(ResolvedSpec resolved,
                           ResolvedSpec::Resolve(request_.want(), *version_, info.metadata()));
    resolved.layout.tensors = std::vector<TensorSpec>();
    return SlimSpec{std::move(resolved)};
  };
  FERRY_ASSIGN_OR_RETURN(resolved_, context_.specs.Get(spec_key_, resolve));
  if (std::optional<Result> cached = FindCached()) return cached;

  if (const absl::Status planned = Plan(); !planned.ok()) {
    plan_ = nullptr;
    // A relay passes on even a copy that was cast or quantized, which no plan can read from.
    if (!absl::IsUnavailable(planned) || found_.caches().empty() || !relayed_id()) return planned;
  }
  if (plan_ != nullptr && request_.may_read_shards() && !request_.prefetch()) {
    FERRY_ASSIGN_OR_RETURN(std::optional<Result> direct, ReadDirectly());
    if (direct) return direct;
  }
  if (request_.make_no_copy()) return Result{resolved_};
  FERRY_RETURN_IF_ERROR(ChooseBase());
  if (plan_ != nullptr) PinSources();
  return std::nullopt;
}

// Returns nullopt if a copy must be made after all. Fill() then reports any error.
absl::StatusOr<std::optional<CopyJob::Result>> CopyJob::ReadDirectly() {
  if (absent_nodes_.contains(plan_->node)) return std::nullopt;
  Result result = {resolved_};
  FERRY_ASSIGN_OR_RETURN(result.direct_read, context_.direct_reads.Get(plan_key_, [&] {
    return PlanDirectRead(*plan_);
  }));
  for (const int rank : result.direct_read->ranks) {
    std::shared_ptr<HeldShard> shard = context_.services.store.FindInMemory(source_ids_[rank]);
    if (shard == nullptr || !shard->is_sealed() || !shard->ready.Await(stop_).ok()) {
      return std::nullopt;
    }
    result.shards.push_back(std::move(shard));
  }
  if (result.shards.empty()) return std::nullopt;
  return result;
}

absl::Status CopyJob::ChooseBase() {
  if (plan_ != nullptr && plan_->source_nodes == std::vector{plan_->node}) return absl::OkStatus();
  std::vector<CopyCache::Pointer> copies = context_.copies.CopiesOf(name_);
  std::erase_if(copies, [&](const CopyCache::Pointer& copy) {
    return copy->version_id() == IdOf(found_.manifest()) ||
           (copy->resolved->id != resolved_->id && copy->layout->id != version_->id);
  });
  if (copies.empty()) return absl::OkStatus();
  std::ranges::sort(copies, std::greater(), [&](const CopyCache::Pointer& copy) {
    return std::pair(copy->resolved->id == resolved_->id, copy->manifest->info().serial());
  });
  if (copies[0]->resolved->id == resolved_->id) {
    bases_ = {copies[0]};
    return absl::OkStatus();
  }
  if (plan_ == nullptr) return absl::OkStatus();
  // A delta against bytes that the base copies lack fails its checksum and is resent. So use the
  // newest version whose copies have most of the bytes.
  std::set<VersionId> tried;
  for (const CopyCache::Pointer& copy : copies) {
    if (!bases_.empty() || tried.size() == DeltaBases::kMostOfARank) break;
    if (!tried.insert(copy->version_id()).second) continue;
    std::vector<CopyCache::Pointer> others = CopiesOfVersion(copy->version_id());
    FERRY_ASSIGN_OR_RETURN(const auto route, RouteWith(others));
    int64_t had_minus_lacked = 0;
    for (const SourcePlan& source_plan : route->source_plans) {
      if (source_plan.node == plan_->node) continue;
      for (const ReadRequest::Parcel& parcel : source_plan.read_request.parcels) {
        had_minus_lacked += source_plan.node == SourcePlan::kSiblings ? parcel.size : -parcel.size;
      }
    }
    if (had_minus_lacked > 0) bases_ = std::move(others);
  }
  return absl::OkStatus();
}

// Copies of other specs are first laid out in `copy`, where the deltas are then applied.
absl::StatusOr<const std::byte*> CopyJob::PrepareBase(std::byte* copy) {
  if (const CachedCopy* base = BaseOfSameSpec()) return base->storage->data;
  const bool is_resumed =
      relay_fill_ && relay_fill_->copy()->missing_bytes() < resolved_->size_bytes;
  if (bases_.empty() || is_resumed) return nullptr;
  FERRY_ASSIGN_OR_RETURN(const auto route, RouteWith(bases_));
  NodeSources sources;
  sources[SourcePlan::kSiblings] = SourceOfCopies(context_.services, bases_, /*is_base=*/true);
  FERRY_RETURN_IF_ERROR(Assemble(*resolved_, route->source_plans, sources, copy, nullptr, nullptr,
                                 received_bytes_, context_.services.blocking, interruption()));
  return copy;
}

// Tries in order: the remaining shards; those plus the cluster's cached copies; this node's own
// copies, which can also supply bytes that are cast or quantized the way this spec asks.
absl::Status CopyJob::Plan() {
  const absl::Status from_shards = PlanWith(absent_nodes_, {});
  if (from_shards.ok() || absent_nodes_.empty()) return from_shards;
  if (const std::vector<CopySource> copies = ListCopies();
      !copies.empty() && PlanWith(absent_nodes_, copies).ok()) {
    return absl::OkStatus();
  }
  const std::vector<CopyCache::Pointer> siblings = Siblings();
  if (siblings.empty()) return NoSourceError();
  FERRY_RETURN_IF_ERROR(PlanWith({}, {}));
  FERRY_ASSIGN_OR_RETURN(const auto route, RouteWith(siblings));
  const auto is_absent = [&](const SourcePlan& source_plan) {
    return absent_nodes_.contains(source_plan.node);
  };
  return std::ranges::any_of(route->source_plans, is_absent) ? NoSourceError() : absl::OkStatus();
}

absl::Status CopyJob::PlanWith(const std::set<int>& absent_nodes,
                               const std::vector<CopySource>& copies) {
  const int self = NodeOf(context_.services.peers.cluster().self());
  std::vector<uint64_t> key = {static_cast<uint64_t>(self), absent_nodes.size()};
  key.insert(key.end(), absent_nodes.begin(), absent_nodes.end());
  source_ids_.clear();
  for (const v1::Manifest::Shard& shard : found_.manifest().shards()) {
    source_ids_.push_back(IdOf(shard));
  }
  for (const auto& [node, offer] : copies) {
    key.insert(key.end(), {static_cast<uint64_t>(node), offer.id()});
    source_ids_.push_back(ShardId{offer.id()});
  }
  plan_key_ = ChecksumOfValues<uint64_t>(key, spec_key_);
  const auto make = [&]() -> absl::StatusOr<CopyPlan> {
    std::shared_ptr<const VersionLayout> sources = version_;
    if (!absent_nodes.empty() || !version_->per_rank_tensors.empty()) {
      FERRY_ASSIGN_OR_RETURN(VersionLayout reachable, Reachable(*version_, absent_nodes, copies));
      sources = std::make_shared<const VersionLayout>(std::move(reachable));
    }
    return CopyPlan::Make(std::move(sources), *resolved_, self);
  };
  FERRY_ASSIGN_OR_RETURN(plan_, context_.plans.Get(plan_key_, make));
  return absl::OkStatus();
}

std::vector<CopySource> CopyJob::ListCopies() {
  const Peers& peers = context_.services.peers;
  std::set<int> nodes = {NodeOf(peers.cluster().self())};
  for (const v1::Member& cache : found_.caches()) nodes.insert(NodeOf(cache));
  v1::WeightsRequest request;
  request.set_list_copies(found_.manifest().info().id());
  std::map<int, Future<absl::StatusOr<v1::WeightsResponse>>> answers;
  for (const int node : nodes) {
    if (const MutexLock lock(mutex_); failed_nodes_.contains(node)) continue;
    peers.Call(nodes_[node], request, peers.cluster().peer_timeout(), answers[node].Setter());
  }
  std::vector<CopySource> copies;
  for (const auto& [node, answer] : answers) {
    const absl::StatusOr<v1::WeightsResponse> listed = answer.Await(stop_);
    if (!listed.ok()) continue;
    for (const v1::CopyOffer& offer : listed->copies()) copies.push_back({node, offer});
  }
  return copies;
}

int CopyJob::NodeOf(const v1::Member& member) {
  const auto node = std::ranges::find(nodes_, member.id(), &v1::Member::id) - nodes_.begin();
  if (node == std::ssize(nodes_)) nodes_.push_back(member);
  return static_cast<int>(node);
}

void CopyJob::PinSources() {
  const SourceServices& services = context_.services;
  const std::vector<RankLayout>& ranks = plan_->version->layout.ranks;
  const int shard_count = found_.manifest().shards_size();
  std::map<int, v1::SessionRequest::Pin> pins;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const int node = ranks[rank].node;
    if (!std::ranges::binary_search(plan_->source_nodes, node) ||
        (rank < shard_count && absent_nodes_.contains(node))) {
      continue;
    }
    v1::SessionRequest::Pin::Shard& wanted = *pins[node].add_shards();
    wanted.set_rank(rank);
    wanted.set_id(Raw(source_ids_[rank]));
    if (!bases_.empty() && node != plan_->node && rank < bases_[0]->manifest->shards_size()) {
      wanted.set_base_id(bases_[0]->manifest->shards(rank).id());
    }
  }
  for (auto& [node, pin] : pins) {
    *pin.mutable_reader() = services.peers.cluster().self();
    *pin.mutable_timeout() = ToProto(timeout_);
    pin.set_converts(Converts(*resolved_));
    node_sources_[node] = std::make_unique<TrackedSource>(
        *this, node,
        node == plan_->node
            ? NewLocalSource(services, pin, [source = interrupted_] { source.request_stop(); })
            : NewRemoteSource(services, nodes_[node], pin));
  }
}

std::vector<CopyCache::Pointer> CopyJob::Siblings() const {
  if (known_failed_nodes_.contains(SourcePlan::kSiblings)) return {};  // One of them is damaged.
  return CopiesOfVersion(IdOf(found_.manifest()));
}

std::vector<CopyCache::Pointer> CopyJob::CopiesOfVersion(VersionId version_id) const {
  std::vector<CopyCache::Pointer> copies = context_.copies.CopiesOf(name_);
  std::erase_if(copies, [&](const auto& copy) { return copy->version_id() != version_id; });
  std::ranges::sort(copies, {}, [](const auto& copy) { return copy->resolved->id; });
  return copies;
}

absl::StatusOr<std::shared_ptr<const CopyJob::Context::SourcePlans>> CopyJob::RouteWith(
    const std::vector<CopyCache::Pointer>& siblings) const {
  std::vector<const ResolvedSpec*> specs;
  uint64_t key = plan_key_;
  for (const CopyCache::Pointer& copy : siblings) {
    key = ChecksumOfValues<uint64_t>({specs.emplace_back(copy->resolved.get())->id}, key);
  }
  return context_.routes.Get(key, [&]() -> absl::StatusOr<Context::SourcePlans> {
    FERRY_ASSIGN_OR_RETURN(std::vector<SourcePlan> source_plans,
                           PlanSources(*plan_, specs, context_.parcel_bytes));
    return Context::SourcePlans{std::move(source_plans)};
  });
}

const CachedCopy* CopyJob::BaseOfSameSpec() const {
  return !bases_.empty() && bases_[0]->resolved->id == resolved_->id ? bases_[0].get() : nullptr;
}

std::vector<v1::Member> CopyJob::RemoteSources() const {
  std::vector<v1::Member> members;
  for (const auto& [node, node_source] : node_sources_) {
    if (node != SourcePlan::kSiblings && node != plan_->node) members.push_back(nodes_[node]);
  }
  return members;
}

std::optional<CopyJob::Result> CopyJob::FindCached() const {
  CopyCache::Pointer copy = context_.copies.Find(name_, IdOf(found_.manifest()), resolved_->id);
  return copy == nullptr ? std::nullopt : std::optional(Result{resolved_, std::move(copy)});
}

// A copy of one parcel comes from the shards as soon as from the coordinator's answer.
std::optional<ShardId> CopyJob::relayed_id() const {
  const bool is_all_here = plan_ != nullptr && plan_->source_nodes == std::vector{plan_->node};
  if (is_all_here || resolved_->size_bytes <= context_.parcel_bytes) return std::nullopt;
  return CachedCopy::IdFor(IdOf(found_.manifest()), *resolved_);
}

// A relay sends every block, so it is of no use where the shards would send much less.
absl::StatusOr<v1::CatalogRequest::FindParent> CopyJob::WishesForParent() {
  v1::CatalogRequest::FindParent wishes;
  if (const CachedCopy* base = BaseOfSameSpec()) wishes.set_base_id(Raw(base->id()));
  if (plan_ == nullptr) return wishes;
  int64_t sibling_bytes = 0;
  FERRY_ASSIGN_OR_RETURN(const auto route, RouteWith(Siblings()));
  for (const SourcePlan& source_plan : route->source_plans) {
    for (const ReadRequest::Parcel& parcel : source_plan.read_request.parcels) {
      if (source_plan.node == SourcePlan::kSiblings) sibling_bytes += parcel.size;
    }
  }
  const bool holds_shards = std::ranges::binary_search(plan_->source_nodes, plan_->node);
  wishes.set_needs_base(wishes.base_id() != 0 && !node_sources_.empty() &&
                        node_sources_.begin()->second->ExpectsDeltas(interruption()));
  wishes.set_wants_no_parent(holds_shards || 2 * sibling_bytes >= resolved_->size_bytes);
  return wishes;
}

absl::StatusOr<std::optional<CopyJob::Result>> CopyJob::TakeFromRelays() {
  if (interrupted_.stop_requested()) return StoppedWaitingError();
  if (std::optional<Result> cached = FindCached()) return cached;
  if (!relay_fill_) {
    FERRY_ASSIGN_OR_RETURN(v1::CatalogRequest::FindParent wishes, WishesForParent());
    const v1::VersionInfo& info = found_.manifest().info();
    std::shared_ptr<RelayedCopy> copy =
        context_.relayed_copies.Start({name_, info.version(), info.serial(), resolved_->id,
                                       relayed_id().value_or(ShardId{}), resolved_->size_bytes});
    if (copy == nullptr) return std::nullopt;  // That other job is ahead in the model's queue.
    if (storage_ != nullptr) copy->Attach(storage_);
    relay_fill_.emplace(context_.services, context_.relayed_copies, std::move(copy),
                        std::move(wishes));
  }
  if (plan_ == nullptr) relay_fill_->search().AddLastResorts(found_.caches());
  const std::vector<v1::Member> holders = RemoteSources();
  while (const std::optional<v1::Parent> parent = relay_fill_->NextParent(interruption())) {
    // The fills that are ahead in the model's queue may leave room.
    if (const absl::Status allocated = EnsureStorage(); !allocated.ok()) {
      if (plan_ == nullptr) return allocated;
      break;
    }
    if (relay_fill_->TakeFrom(*parent, holders.empty() ? std::nullopt : std::optional(holders[0]),
                              BaseOfSameSpec(), received_bytes_, interruption())) {
      return Cache();
    }
    if (interrupted_.stop_requested()) return StoppedWaitingError();
  }
  return std::nullopt;
}

absl::StatusOr<CopyJob::Result> CopyJob::Fill() {
  if (interrupted_.stop_requested()) return StoppedWaitingError();
  if (std::optional<Result> cached = FindCached()) return *std::move(cached);
  if (plan_ == nullptr) return NoSourceError();
  FERRY_RETURN_IF_ERROR(EnsureStorage());
  std::vector<CopyCache::Pointer> siblings = Siblings();
  // Only verified bytes may be passed on, and only those that any other node would have: with a
  // rank absent, a per-rank tensor may come from another.
  const auto is_unhashed = [](const CopyCache::Pointer& copy) { return copy->relayed == nullptr; };
  if (!absent_nodes_.empty() &&
      (!version_->per_rank_tensors.empty() || std::ranges::any_of(siblings, is_unhashed))) {
    relay_fill_.reset();
  }
  if (relay_fill_) std::erase_if(siblings, is_unhashed);
  node_sources_[SourcePlan::kSiblings] = std::make_unique<TrackedSource>(
      *this, SourcePlan::kSiblings, SourceOfCopies(context_.services, siblings, /*is_base=*/false));
  FERRY_ASSIGN_OR_RETURN(const auto route, RouteWith(siblings));
  std::vector<std::string> feeders;
  for (const SourcePlan& source_plan : route->source_plans) {
    constexpr size_t kMostShown = 8;
    if (!node_sources_.contains(source_plan.node)) return NoSourceError();
    if (source_plan.node == SourcePlan::kSiblings || source_plan.node == plan_->node) continue;
    const std::string& name = nodes_[source_plan.node].name();
    if (feeders.size() < kMostShown && std::ranges::count(feeders, name) == 0)
      feeders.push_back(name);
  }
  RelayedCopy* const relayed = relay_fill_ ? relay_fill_->copy().get() : nullptr;
  if (relayed != nullptr) relayed->NoteFeed(std::move(feeders), /*is_from_relay=*/false);
  FERRY_ASSIGN_OR_RETURN(const std::byte* const base, PrepareBase(storage_->data));
  FERRY_RETURN_IF_ERROR(Assemble(*resolved_, route->source_plans, node_sources_, storage_->data,
                                 base, relayed, received_bytes_, context_.services.blocking,
                                 interruption()));
  siblings.clear();  // Or the cache would take them all to be in use.
  return Cache();
}

CopyJob::Result CopyJob::Cache() {
  // Also after a relay: this node may be first in the next version's chain.
  for (const auto& [node, node_source] : node_sources_) node_source->OnCached(resolved_->id);
  if (std::optional<Result> cached = FindCached()) return *std::move(cached);
  return {resolved_, context_.copies.Add({name_, std::make_shared<v1::Manifest>(found_.manifest()),
                                          version_, resolved_, std::move(storage_),
                                          relay_fill_ ? relay_fill_->copy() : nullptr})};
}

absl::Status CopyJob::EnsureStorage() {
  if (storage_ != nullptr) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(storage_, Allocate());
  if (relay_fill_) relay_fill_->copy()->Attach(storage_);
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Storage>> CopyJob::Allocate() {
  absl::StatusOr<std::shared_ptr<Storage>> storage = context_.copies.Allocate(name_, *resolved_);
  if (!storage.ok() && !bases_.empty() && plan_ != nullptr) {
    // Evict the base to make room, but only if the sources are there: it may be our only copy.
    for (const auto& [node, node_source] : node_sources_) {
      FERRY_RETURN_IF_ERROR(node_source->AwaitPinned(interruption()));
    }
    bases_.clear();
    storage = context_.copies.Allocate(name_, *resolved_);
  }
  if (!storage.ok() || !(*storage)->fresh) return storage;
  FERRY_RETURN_IF_ERROR(FaultInAndWait(**storage, interruption()));
  return storage;
}

absl::Status CopyJob::Recover(const absl::Status& given) {
  node_sources_.clear();
  bases_.clear();
  if (stop_.stop_requested()) return StoppedWaitingError();
  const absl::Status error =
      interrupted_.stop_requested() ? Annotate(ShardGoneError(), "this node") : given;
  first_error_.Update(error);
  const bool is_of_a_source = absl::IsUnavailable(error) || absl::IsDataLoss(error);
  if (!is_of_a_source) return error;
  const MutexLock lock(mutex_);
  // A damaged source on this node may have overwritten blocks that had arrived.
  if (std::exchange(has_met_damage_, false)) relay_fill_.reset();
  if (failed_nodes_ == known_failed_nodes_) return first_error_;
  known_failed_nodes_ = failed_nodes_;
  absent_nodes_.insert(failed_nodes_.begin(), failed_nodes_.end());
  absent_nodes_.erase(SourcePlan::kSiblings);
  return absl::OkStatus();
}

}  // namespace ferry::server
