#include "server/weights/store/shard_store.h"

#include <cstdlib>

#include "core/os/secret.h"
#include "core/rounding.h"
#include "server/runtime/log.h"
#include "server/weights/common/pages.h"
#include "server/weights/common/replicas.h"
#include "server/weights/disk/stored_manifest.h"

namespace ferry::server {
namespace {

using Actions = Inventory::Actions;
using Clock = EventLoop::Clock;

constexpr absl::Duration kPatienceForEnd = absl::Milliseconds(200);
constexpr absl::Duration kPatienceForReport = absl::Milliseconds(250);

std::string TemporaryFolder() {
  const char* const given = std::getenv("TMPDIR");
  return given != nullptr && *given != '\0' ? given : "/tmp";
}

// Computes the checksums, unless the publisher already has, and then marks the shard ready.
void ChecksumInParallel(ThreadPool& threads, std::shared_ptr<HeldShard> shard, Done done) {
  const int64_t size = shard->checksums.empty() ? shard->storage->size : 0;
  shard->checksums.resize(StretchCount(shard->storage->size));
  HeldShard& held = *shard;
  threads.ParallelFor(
      DivideRoundingUp(size, kMiB),
      [&held](int64_t chunk) {
        ChecksumStretches(held.bytes().subspan(chunk * kMiB, kMiB),
                          &held.checksums[chunk * kMiB / kStretchBytes]);
      },
      [shard = std::move(shard), done = std::move(done)]() mutable {
        std::exchange(shard, nullptr)->ready.Set(absl::OkStatus());
        done(absl::OkStatus());
      });
}

}  // namespace

ShardStore::ShardStore(const Peers& peers, LayoutStore& layouts, CopyCache& copies,
                       MemoryManager& memory, ThreadPool& threads, BlockingPool& blocking)
    : peers_(peers),
      copies_(copies),
      memory_(memory),
      threads_(threads),
      blocking_(blocking),
      watcher_id_(RandomId()),
      outbox_(blocking),
      archive_(layouts, memory, blocking,
               {[this](VersionId id, const absl::Status& outcome) {
                  Note([&](Inventory& own) { own.OnSaved(id, outcome); });
                },
                [this](VersionId id, const absl::Status& outcome) {
                  Update([&](Inventory& own) { return own.OnVerified(id, outcome); });
                }}),
      spill_folder_(TemporaryFolder()),
      spill_budget_(memory.host_budget().limit(), "the files for slow readers",
                    "raise ferryd's --memory_limit") {}

Inventory& ShardStore::inventory() {
  if (!inventory_) inventory_.emplace(peers_.cluster().self(), archive_.is_open());
  return *inventory_;
}

absl::Status ShardStore::OpenStateDir(const std::string& state_dir) {
  const MutexLock lock(mutex_);  // Or on_verified could run before the version is loaded.
  FERRY_ASSIGN_OR_RETURN(const Archive::Contents found, archive_.Open(state_dir));
  spill_folder_ = state_dir;
  inventory().NoteSerial(found.last_serial);
  inventory().Load(found.drops);
  inventory().Load(found.marks);
  for (const v1::StoredVersion& stored : found.versions) {
    const auto manifest = std::make_shared<v1::Manifest>(FromStored(stored));
    *manifest->mutable_holders(stored.holder()) = peers_.cluster().self();
    inventory().Load({ModelName::Of(stored), manifest, stored.holder()});
  }
  if (!found.versions.empty()) {
    LogInfo("found %d versions in %s", found.versions.size(), Quote(state_dir));
  }
  return absl::OkStatus();
}

std::shared_ptr<ShardSlots> ShardStore::SlotsOf(Client& client, const ModelName& name, int rank) {
  Deferred after;
  const MutexLock lock(mutex_);
  const auto [publisher, is_new] = publishers_.try_emplace(client.id(), Strand(blocking_));
  if (is_new) {
    after.Add([this, &client] {
      client.AddEndHook([this, id = client.id()](const std::string& cause) {
        OnPublisherEnded(id, cause == kDisconnected ? "" : cause);
      });
    });
  }
  auto& own = publisher->second.slots_by_rank;
  if (const auto found = own.find({name, rank}); found != own.end()) return found->second;
  // Free the slots of this rank's previous publisher, which may still be connected.
  for (auto& [id, other] : publishers_) {
    if (auto slots = other.slots_by_rank.extract({name, rank}))
      after.Add([freed = std::move(slots)] {});
  }
  // Slots are only an optimization, so a client that publishes too many models loses some.
  if (own.size() >= kMaxRankSlots) after.Add([freed = own.extract(own.begin())] {});
  return own[{name, rank}] = std::make_shared<ShardSlots>(memory_);
}

void ShardStore::OnPublisherEnded(ClientId id, const std::string& cause_of_death) {
  const MutexLock lock(mutex_);
  auto ended = publishers_.extract(id);
  const Strand intake = ended.mapped().intake;
  intake.Run([this, ended = std::move(ended), cause_of_death] {
    Note([&](Inventory& own) { own.OnPublisherEnded(ended.key(), cause_of_death); });
  });
}

absl::Status ShardStore::CheckNotFenced(const Client& client, const Publication& publication) {
  const MutexLock lock(mutex_);
  return inventory().CheckNotFenced({client.options().name_space, publication.model},
                                    publication.offer);
}

void ShardStore::Publish(Client& client, Publication publication, Reply<ManifestPointer> reply) {
  const ModelName name = {client.options().name_space, publication.model};
  v1::ShardOffer& offer = publication.offer;
  const ShardId id{RandomId()};
  offer.set_shard_id(Raw(id));
  offer.set_layout_id(publication.layout->id);
  auto shard = std::make_shared<HeldShard>(HeldShard{.layout = publication.layout,
                                                     .storage = std::move(publication.storage),
                                                     .checksums = std::move(publication.checksums),
                                                     .id = id,
                                                     .name = name,
                                                     .label = offer.version(),
                                                     .rank = offer.rank(),
                                                     .slots = SlotsOf(client, name, offer.rank())});

  const auto committed = std::make_shared<ManifestPointer>();
  const WaitGroup both([committed, reply = std::move(reply)](const absl::Status& status) mutable {
    status.ok() ? reply(*committed) : reply(status);
  });
  const MutexLock lock(mutex_);
  const auto publisher = publishers_.find(client.id());
  if (publisher == publishers_.end())
    return both.Add(ClientEndedError("its connection closed during the publish"));
  auto on_outcome = [committed,
                     part = both.Part()](const absl::StatusOr<ManifestPointer>& outcome) mutable {
    *committed = outcome.value_or(nullptr);
    part(outcome.status());
  };
  entries_[id] = {shard, client.id(), std::move(on_outcome), std::move(publication.charge)};
  inventory().Add(name, std::move(offer), Clock::now());
  publisher->second.intake.Run([this, id, shard = std::move(shard),
                                on_gpu = std::move(publication.on_gpu),
                                part = both.Part()]() mutable {
    TakeIn(id, std::move(shard), std::move(on_gpu), std::move(part));
  });
}

absl::Status ShardStore::AwaitCommits(const Client& client, const ModelName& name,
                                      std::optional<int64_t> label, const std::stop_token& stop) {
  const Instant called = Clock::now();
  const auto is_awaited = [&](const auto& any) {
    const Entry& entry = any.second;
    return entry.on_outcome && entry.publisher_id == client.id() && entry.published <= called &&
           entry.shard->name == name && label.value_or(entry.shard->label) == entry.shard->label;
  };
  while (true) {
    if (const MutexLock lock(mutex_); std::ranges::none_of(entries_, is_awaited)) break;
    FERRY_RETURN_IF_ERROR(Pause(kPollingPause, stop));
  }
  return absl::OkStatus();
}

absl::Status ShardStore::SetReader(Client& client, v1::Reader reader) {
  v1::ClientReader state;
  state.set_client_id(Raw(client.id()));
  *state.mutable_reader() = std::move(reader);
  absl::Status status;
  bool is_first = false;
  bool is_worth_waiting = false;
  Note([&](Inventory& own) {
    is_first = !own.readers().HasClient(client.id());
    status = own.SetReader(state);
    is_worth_waiting = own.has_news() && !own.is_unanswered();
  });
  if (is_first) {
    client.AddEndHook([this, id = client.id()](const std::string&) {
      Note([&](Inventory& own) { own.OnReaderEnded(id); });
    });
  }
  if (is_worth_waiting) AwaitSent(kPatienceForReport);
  return status;
}

void ShardStore::TakeIn(ShardId id, std::shared_ptr<HeldShard> shard,
                        std::shared_ptr<Storage> on_gpu, Done done) {
  absl::Status copied;
  if (on_gpu != nullptr) {
    copied = RunAndWait(*on_gpu->device,
                        CopyKernel{{{on_gpu->data, {shard->storage->data}, on_gpu->size}}}, {});
  }
  on_gpu = nullptr;
  if (!copied.ok()) {
    Update([&](Inventory& own) { return own.Fail(id, copied); });
    return done(copied);
  }
  // Offer the shard now: only readers need its checksums, and they wait for `ready`.
  Note([&](Inventory& own) { own.Ready(id); });
  ChecksumInParallel(threads_, std::move(shard), std::move(done));
}

void ShardStore::Update(absl::FunctionRef<Actions(Inventory&)> change) {
  const Future<absl::Status> erased;
  Actions actions;
  {
    const WaitGroup erasing(erased.Setter());
    Deferred after;  // Frees the memory, and only then tells the trainer.
    const MutexLock lock(mutex_);
    actions = change(inventory());
    for (const Actions::Release& release : actions.releases) Release(release, erasing, after);
    for (const v1::Drop& drop : actions.drops) Uncache(drop, after);
    for (const Inventory::Part& part : actions.saves) Save(part);
    for (const auto& [id, outcome] : actions.outcomes) Settle(id, outcome, after);
    if (inventory().has_news() && !std::exchange(is_sending_, true)) {
      outbox_.Run([this] { SendNews(); });
    }
  }
  Record(actions);
  if (std::ranges::any_of(actions.releases, &Actions::Release::is_dropped)) {
    has_dropped_files_ |= !erased.Await(stopping_.get_token()).ok();
  }
}

void ShardStore::Note(absl::FunctionRef<void(Inventory&)> change) {
  Update([&](Inventory& own) {
    change(own);
    return Actions();
  });
}

void ShardStore::Record(const Actions& actions) {
  if (actions.must_record_marks) {
    MutexLock lock(mutex_);
    v1::StoredMarks stored = inventory().MarksToRecord();
    lock.unlock();
    has_recorded_marks_ = archive_.RecordMarks(std::move(stored)).ok();
  }
  if (actions.must_record_drops) {
    MutexLock lock(mutex_);
    v1::StoredDrops stored = inventory().DropsToRecord();
    lock.unlock();
    has_recorded_drops_ = archive_.RecordDrops(std::move(stored)).ok();
  }
}

void ShardStore::SendNews() {
  const std::stop_token stop = stopping_.get_token();
  while (!stop.stop_requested()) {
    MutexLock lock(mutex_);
    std::optional<v1::CatalogRequest> request = inventory().NextRequest(Clock::now());
    is_sending_ = request.has_value();
    lock.unlock();
    if (!request) return;
    const bool may_bring_drops = request->has_hello() || request->has_report();
    const auto answer = peers_.AskCoordinator(ForCatalog(*std::move(request)), stop);
    if (stop.stop_requested()) return;
    {
      std::unique_lock dropping(drop_mutex_, std::defer_lock);
      if (may_bring_drops) dropping.lock();
      Update([&](Inventory& own) { return own.OnAnswer(answer); });
    }
    if (!answer.ok()) Pause(kRetryPause, stop).IgnoreError();
  }
}

absl::StatusOr<v1::WeightsResponse> ShardStore::Hear(const v1::CatalogUpdate& update) {
  std::unique_lock dropping(drop_mutex_, std::defer_lock);
  if (!update.drops().empty() || !update.users().empty() || !update.marks().empty()) {
    dropping.lock();
  }
  absl::Status heard;
  Update([&](Inventory& own) {
    absl::StatusOr<Actions> actions = own.Hear(update);
    heard = actions.status();
    return std::move(actions).value_or(Actions());
  });
  FERRY_RETURN_IF_ERROR(heard);
  v1::WeightsResponse response;
  response.set_has_recorded_drops(dropping && has_recorded_drops_);
  response.set_has_recorded_marks(dropping && has_recorded_marks_);
  response.set_has_dropped_files(dropping && has_dropped_files_);
  return response;
}

void ShardStore::Release(const Actions::Release& release, const WaitGroup& erasing,
                         Deferred& after) {
  const VersionId version_id = IdOf(*release.part.manifest);
  std::vector<std::shared_ptr<HeldShard>> shards;
  for (const ShardId id : release.part.ShardIds()) {
    auto entry = entries_.extract(id);
    if (!entry) continue;
    shards.push_back(std::move(entry.mapped().shard));
    if (auto& reply = entry.mapped().on_outcome)
      after.Reply(std::move(reply), release.part.manifest);
  }
  for (auto& [rank, shard] : archive_.Unload(version_id)) shards.push_back(std::move(shard));
  for (std::shared_ptr<HeldShard>& shard : shards) {
    if (release.is_dropped) {
      after.Add([evicted = shard->evicted] { evicted.request_stop(); });
      shard->is_dropped = true;
    }
    Retire(release.part.name, std::move(shard), after);
  }
  if (release.files == Actions::Files::kSetAside) archive_.SetAside(version_id);
  if (release.files != Actions::Files::kErase) return;
  after.Add([this, version_id, part = erasing.Part()]() mutable {
    archive_.Erase(version_id, std::move(part));
  });
}

void ShardStore::Retire(const ModelName& name, std::shared_ptr<HeldShard> shard, Deferred& after) {
  std::erase_if(retired_, [](const auto& entry) { return entry.second.expired(); });
  retired_.emplace_back(name, shard);
  after.Add([freed = std::move(shard)]() mutable { freed = nullptr; });
}

void ShardStore::Uncache(const v1::Drop& drop, Deferred& after) {
  after.Add([this, drop] {
    copies_.Drop(drop);
    bases_.ForgetModel(ModelName::Of(drop),
                       drop.has_version() ? std::optional(drop.version()) : std::nullopt);
  });
  if (!drop.has_version()) FreeSlots(ModelName::Of(drop), after);
}

void ShardStore::FreeSlots(const ModelName& name, Deferred& after) {
  for (auto& [id, publisher] : publishers_) {
    std::erase_if(publisher.slots_by_rank, [&](auto& slots) {
      if (slots.first.first == name) after.Add([freed = slots.second]() mutable { freed = {}; });
      return slots.first.first == name;
    });
  }
}

void ShardStore::Save(const Inventory::Part& part) {
  VersionFolder::Shards shards;
  for (int rank = 0; rank < part.manifest->shards_size(); ++rank) {
    const v1::Manifest::Shard& shard = part.manifest->shards(rank);
    if (shard.holder() != part.holder) continue;
    if (const auto entry = entries_.find(IdOf(shard)); entry != entries_.end()) {
      shards[rank] = entry->second.shard;
      continue;
    }
    return blocking_.Run([this, id = IdOf(*part.manifest)] {
      Note([&](Inventory& own) { own.OnSaved(id, ShardGoneError()); });
    });
  }
  archive_.Save(ToStored(part.name, *part.manifest, part.holder), std::move(shards));
}

void ShardStore::Settle(ShardId shard_id, const absl::StatusOr<ManifestPointer>& outcome,
                        Deferred& after) {
  const auto entry = entries_.find(shard_id);
  if (entry == entries_.end() || !entry->second.on_outcome) return;
  Reply<ManifestPointer> on_outcome = std::exchange(entry->second.on_outcome, nullptr);
  if (!outcome.ok()) {
    const ModelName name = entry->second.shard->name;
    Retire(name, std::move(entry->second.shard), after);
    entries_.erase(entry);
    // A model with no shard left here keeps no memory reserved for its next versions.
    const auto is_its = [&](const auto& other) { return other.second.shard->name == name; };
    if (std::ranges::none_of(entries_, is_its)) FreeSlots(name, after);
  }
  after.Reply(std::move(on_outcome), outcome);
}

absl::Status ShardStore::AnswerRollCall(ShardId shard_id, const v1::RollCall& call) {
  const Coming others = Coming::Of(call, Clock::now());
  MutexLock lock(mutex_);
  const auto entry = entries_.find(shard_id);
  if (entry != entries_.end() && entry->second.published < others.connected) {
    // Only an open connection shows that the publisher is alive. If this daemon was frozen, the
    // disconnect may arrive together with this call, so give it time to be noticed.
    lock.unlock();
    FERRY_RETURN_IF_ERROR(Pause(kPatienceForEnd, stopping_.get_token()));
    lock.lock();
  }
  return inventory().AnswerRollCall(shard_id, others, call.process_set());
}

absl::StatusOr<v1::WeightsResponse> ShardStore::Digest(const v1::DigestRequest& request) {
  if (request.has_roll_call()) {
    FERRY_RETURN_IF_ERROR(AnswerRollCall(ShardId{request.shard_id()}, request.roll_call()));
  }
  MutexLock lock(mutex_);
  const auto entry = entries_.find(ShardId{request.shard_id()});
  if (entry == entries_.end()) return ShardGoneError();
  const std::shared_ptr<HeldShard> shard = entry->second.shard;
  lock.unlock();
  FERRY_ASSIGN_OR_RETURN(const auto digests, TakeDigests(request, *shard->layout, shard->bytes()));
  v1::WeightsResponse response;
  response.mutable_digests()->Add(digests.begin(), digests.end());
  return response;
}

void ShardStore::Rejoin() {
  Note([](Inventory& own) { own.Rejoin(); });
}

void ShardStore::AwaitSent(absl::Duration patience) {
  const Future<absl::Status> sent;
  outbox_.Run([sent] { sent.Set(absl::OkStatus()); });
  sent.AwaitFor(patience).IgnoreError();
}

std::shared_ptr<HeldShard> ShardStore::FindInMemory(ShardId shard_id) {
  const MutexLock lock(mutex_);
  const auto entry = entries_.find(shard_id);
  return entry == entries_.end() ? nullptr : entry->second.shard;
}

absl::Status ShardStore::Pin(const v1::SessionRequest::Pin& request, PinnedShards& pins) {
  for (const v1::SessionRequest::Pin::Shard& wanted : request.shards()) {
    const ShardId id{wanted.id()}, base_id{wanted.base_id()};
    std::shared_ptr<HeldShard> shard = FindInMemory(id);
    if (shard == nullptr) shard = archive_.Load(id);
    if (shard == nullptr) shard = copies_.AsShard(id);
    if (shard == nullptr) return ShardGoneError();
    std::shared_ptr<HeldShard> base = FindInMemory(base_id);
    if (base == nullptr && base_id != ShardId{}) base = bases_.Find(base_id);
    pins.Add(wanted.rank(), std::move(shard), std::move(base));
  }
  return absl::OkStatus();
}

void ShardStore::KeepAsBase(const v1::Member& reader, uint64_t spec_id, const PinnedShards& pins) {
  std::vector<std::shared_ptr<HeldShard>> shards;
  for (auto& [rank, shard] : pins.ByRank()) {
    const MutexLock lock(mutex_);
    // A retired shard has no slots once its model has been dropped.
    const bool is_wanted = entries_.contains(shard->id) || !shard->slots.expired();
    if (is_wanted && !shard->evicted.stop_requested()) shards.push_back(std::move(shard));
  }
  if (shards.empty()) return;
  bases_.Keep({IdOf(reader), spec_id}, shards[0]->name, shards);
  peers_.cluster().liveness().Watch(reader, watcher_id_, [this, id = IdOf(reader)](const auto&) {
    blocking_.Run([this, id] { bases_.ForgetMember(id); });
  });
}

void ShardStore::AddTo(const ModelName& name, VersionSearch::Local& local) {
  const MutexLock lock(mutex_);
  inventory().AddTo(name, local);
}

bool ShardStore::IsCovered(const ModelName& name, const v1::VersionInfo& info) {
  const MutexLock lock(mutex_);
  return inventory().drops().Covers(name, info.version(), info.serial());
}

bool ShardStore::NoteCached(const ModelName& name, const v1::VersionInfo& info) {
  bool is_dropped = false;
  Note([&](Inventory& own) {
    is_dropped = own.drops().Lists(IdOf(info));
    if (!is_dropped) own.OnCached(name, info);
  });
  return !is_dropped;
}

void ShardStore::Drain() {
  Update([](Inventory& own) { return own.Drain(); });
}

void ShardStore::Stop() {
  stopping_.request_stop();
  archive_.Stop();
}

void ShardStore::Describe(v1::NodeStatus::Weights& status) {
  archive_.Describe(status);
  const MutexLock lock(mutex_);
  status.set_shard_count(std::ssize(entries_));
  for (const auto& [id, entry] : entries_) {
    status.set_shard_bytes(status.shard_bytes() + entry.shard->storage->size);
  }
  for (const v1::ClientReader& state : inventory().readers().All()) {
    (*status.add_readers() = state.reader()).set_node(peers_.cluster().self().name());
  }
  for (const auto& [name, text] : inventory().failures()) {
    status.add_publish_failures(Printable(text, 2000));
  }
}

}  // namespace ferry::server
