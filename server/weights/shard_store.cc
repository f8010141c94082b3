#include "server/weights/shard_store.h"

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "core/rounding.h"
#include "core/secret.h"
#include "core/wire.h"
#include "server/runtime/join.h"
#include "server/runtime/log.h"
#include "server/weights/pages.h"
#include "server/weights/stored_manifest.h"

namespace ferry::server {
namespace {

// For others to let go of memory, once they have been asked to.
constexpr absl::Duration kPatienceForRoom = absl::Seconds(2);

// Which of the manifest's holders this daemon is.
int IndexOf(const v1::Member& self, const v1::Manifest& manifest) {
  const auto& holders = manifest.holders();
  return static_cast<int>(std::ranges::find(holders, self.id(), &v1::Member::id) - holders.begin());
}

void ChecksumInParallel(ThreadPool& threads, std::shared_ptr<HeldShard> shard, Done done) {
  constexpr int64_t kPerChunk = kMiB / kCheckedBytes;
  const int64_t count = DivideRoundingUp(shard->storage->size, kCheckedBytes);
  shard->checksums.resize(count);
  HeldShard& held = *shard;
  threads.ParallelFor(
      DivideRoundingUp(count, kPerChunk),
      [&held, count](int64_t chunk) {
        TakeChecksums(held.bytes(), chunk * kPerChunk, std::min(count, (chunk + 1) * kPerChunk),
                      held.checksums.data());
      },
      [shard = std::move(shard), done = std::move(done)]() mutable {
        std::exchange(shard, nullptr)->ready.Set(absl::OkStatus());
        done(absl::OkStatus());
      });
}

}  // namespace

ShardStore::ShardStore(const Peers& peers, LayoutStore& layouts, MemoryManager& memory,
                       ThreadPool& threads, BlockingPool& blocking)
    : peers_(peers),
      memory_(memory),
      threads_(threads),
      blocking_(blocking),
      outbox_(blocking),
      archive_(layouts, memory, blocking, std::bind_front(&ShardStore::OnDiskNews, this)) {}

absl::Status ShardStore::OpenStateDir(const std::string& state_dir) {
  const std::lock_guard lock(mutex_);  // So that no news of a version comes before the version.
  FERRY_ASSIGN_OR_RETURN(const std::vector<v1::StoredVersion> found, archive_.Open(state_dir));
  for (const v1::StoredVersion& stored : found) {
    Model& model = models_[ModelName::Of(stored)];
    v1::Manifest& manifest = model.manifests[stored.id()] = FromStored(stored);
    *manifest.mutable_holders(stored.holder()) = peers_.cluster().self();
    model.last_serial = std::max(model.last_serial, stored.serial());
  }
  if (!found.empty()) LogInfo("found %d versions in %s", found.size(), Quote(state_dir));
  return absl::OkStatus();
}

std::shared_ptr<Berth> ShardStore::BerthOf(Client& client, const ModelName& name, int rank) {
  Deferred after;
  const std::lock_guard lock(mutex_);
  const auto [publisher, is_new] = publishers_.try_emplace(client.id(), Strand(blocking_));
  if (is_new) {
    after.Add([this, &client] {
      client.AddEndHook([this, id = client.id()](const std::string& cause) {
        OnPublisherEnded(id, cause == kDisconnected ? "" : cause);
      });
    });
  }
  if (const auto own = publisher->second.berths.find({name, rank});
      own != publisher->second.berths.end()) {
    return own->second;
  }
  // A publisher that is being replaced may linger.
  for (auto& [id, other] : publishers_) {
    if (auto berth = other.berths.extract({name, rank})) after.Add([freed = std::move(berth)] {});
  }
  // A berth only saves time, so one can go when a client asks for too many.
  if (auto& berths = publisher->second.berths; berths.size() >= kMaxSeats) {
    after.Add([freed = berths.extract(berths.begin())] {});
  }
  return publisher->second.berths[{name, rank}] = std::make_shared<Berth>(memory_.host_budget());
}

void ShardStore::OnPublisherEnded(uint64_t id, const std::string& cause_of_death) {
  const std::lock_guard lock(mutex_);
  auto ended = publishers_.extract(id);
  const Strand intake = ended.mapped().intake;
  intake.Run([this, ended = std::move(ended), cause_of_death] {
    v1::CatalogRequest request;
    request.mutable_publisher_ended()->set_publisher_id(ended.key());
    request.mutable_publisher_ended()->set_cause_of_death(cause_of_death);
    for (const ModelName& name : ended.mapped().models) Send(name, request);
  });
}

absl::StatusOr<Berth::Taken> ShardStore::Reserve(Client& client, const std::string& model, int rank,
                                                 int64_t bytes, int keep,
                                                 const std::stop_token& stop) {
  const ModelName name = {client.options().name_space, model};
  const std::shared_ptr<Berth> berth = BerthOf(client, name, rank);
  absl::StatusOr<Berth::Taken> taken = berth->Take(client.tensors(), bytes, keep);
  if (absl::IsResourceExhausted(taken.status()) && bytes <= memory_.host_budget().limit() &&
      MakeRoom(name, rank)) {
    const absl::Time deadline = absl::Now() + kPatienceForRoom;
    while (absl::IsResourceExhausted(taken.status()) && absl::Now() < deadline) {
      FERRY_RETURN_IF_ERROR(Pause(absl::Milliseconds(5), stop));
      taken = berth->Take(client.tensors(), bytes, keep);
    }
  }
  FERRY_RETURN_IF_ERROR(Annotate(taken.status(), "cannot publish " + name.ToString()));
  return taken;
}

// Returns whether some may come free.
bool ShardStore::MakeRoom(const ModelName& name, int rank) {
  Deferred after;
  const std::lock_guard lock(mutex_);
  bool may_come = false;
  Model& model = models_[name];
  for (const auto& [id, manifest] : model.manifests) {
    for (auto& [own, shard] : archive_.Unload(id)) {  // It can be read again.
      after.Add([freed = std::move(shard)]() mutable { freed = nullptr; });
      may_come = true;
    }
  }
  for (const std::weak_ptr<HeldShard>& retired : model.retired) {
    if (std::shared_ptr<HeldShard> shard = retired.lock()) {
      after.Add([shard = std::move(shard)] { shard->evicted.request_stop(); });
      may_come = true;
    }
  }
  for (const auto& [id, entry] : entries_) {
    if (entry.name != name || !entry.on_verdict) continue;
    may_come = true;  // Its commit would retire another.
    if (entry.offer.rank() != rank || publishers_.contains(entry.offer.publisher_id())) continue;
    v1::CatalogRequest request;
    request.mutable_withdraw()->set_shard_id(id);
    Send(name, request);
  }
  return may_come;
}

absl::Status ShardStore::CheckNotFenced(const Client& client, const Publication& publication) {
  const std::lock_guard lock(mutex_);
  const auto publisher = publishers_.find(client.id());
  if (publisher == publishers_.end()) return absl::OkStatus();
  const auto fenced =
      publisher->second.fenced.find({{client.options().name_space, publication.model},
                                     publication.offer.rank(),
                                     publication.offer.run()});
  return fenced == publisher->second.fenced.end() ? absl::OkStatus() : fenced->second;
}

void ShardStore::Publish(Client& client, Publication publication, Done done) {
  const ModelName name = {client.options().name_space, publication.model};
  v1::ShardOffer& offer = publication.offer;
  const uint64_t id = RandomId();
  offer.set_shard_id(id);
  offer.set_layout_id(publication.layout->id);
  offer.set_publisher_id(client.id());
  offer.set_has_state_dir(archive_.is_open());
  *offer.mutable_holder() = peers_.cluster().self();
  auto shard = std::make_shared<HeldShard>(
      HeldShard{publication.layout,
                BerthOf(client, name, offer.rank())->Lend(std::move(publication.storage))});
  const Clock::time_point deadline =
      Clock::now() + absl::ToChronoNanoseconds(*FromProto(offer.timeout()));

  const Join both(std::move(done));
  const std::lock_guard lock(mutex_);
  const auto publisher = publishers_.find(client.id());
  if (publisher == publishers_.end())
    return both.Add(ClientEndedError("it did so as it published"));
  publisher->second.models.insert(name);
  entries_[id] = {shard,
                  name,
                  std::move(offer),
                  client.connected(),
                  deadline,
                  both.Part(),
                  std::move(publication.charge)};
  publisher->second.intake.Run([this, id, shard = std::move(shard),
                                on_gpu = std::move(publication.on_gpu),
                                part = both.Part()]() mutable {
    TakeIn(id, std::move(shard), std::move(on_gpu), std::move(part));
  });
}

void ShardStore::TakeIn(uint64_t id, std::shared_ptr<HeldShard> shard,
                        std::shared_ptr<Storage> on_gpu, Done done) {
  absl::Status copied;
  if (on_gpu != nullptr) {
    copied = RunAndWait(*on_gpu->device,
                        CopyKernel{{{on_gpu->data, {shard->storage->data}, on_gpu->size}}}, {});
  }
  on_gpu = nullptr;
  if (!copied.ok()) {
    Fail(id, copied);
    return done(copied);
  }
  // The version need not wait for the checksums. Its readers do.
  SendOffer(id);
  ChecksumInParallel(threads_, std::move(shard), std::move(done));
}

void ShardStore::Fail(uint64_t id, const absl::Status& error) {
  v1::Verdict verdict;
  verdict.add_failed_shard_ids(id);
  *verdict.mutable_error() = ToProto(error);
  Hear(verdict);
}

void ShardStore::SendOffer(uint64_t id) {
  outbox_.Run([this, id] {
    absl::Status sent;
    do {
      v1::CatalogRequest request;
      {
        const std::lock_guard lock(mutex_);
        const auto found = entries_.find(id);
        if (found == entries_.end() || !found->second.on_verdict) return;
        Entry& entry = found->second;
        entry.is_offered = true;
        v1::ShardOffer& offer = *entry.name.WriteTo(request).mutable_offer() = entry.offer;
        const Clock::time_point now = Clock::now();
        *offer.mutable_publisher_age() = ToProto(absl::FromChrono(now - entry.connected));
        *offer.mutable_timeout() = ToProto(absl::FromChrono(std::max(entry.deadline, now) - now));
        offer.set_last_serial(models_[entry.name].last_serial);
      }
      sent = peers_.AskCoordinator(std::move(request), stopping_.get_token()).status();
    } while (absl::IsUnavailable(sent) && Pause(kRetryPause, stopping_.get_token()).ok());
    if (!sent.ok()) Fail(id, sent);
  });
}

void ShardStore::Send(const ModelName& name, v1::CatalogRequest request) {
  outbox_.Run([this, request = name.WriteTo(request), stop = stopping_.get_token()] {
    while (absl::IsUnavailable(peers_.AskCoordinator(request, stop).status())) {
      if (!Pause(kRetryPause, stop).ok()) return;
    }
  });
}

void ShardStore::Hear(const v1::Verdict& verdict) {
  const ModelName name = ModelName::Of(verdict);
  const Outcome<absl::Status> erased;
  const absl::Cleanup await_disk = [&] {
    if (verdict.dropped()) erased.Await(stopping_.get_token()).IgnoreError();
  };
  const Join erasing(erased.Setter());
  Deferred after;  // Frees the memory, and only then tells the trainer.
  const std::lock_guard lock(mutex_);
  for (auto& [other, model] : models_) {
    std::erase_if(model.retired, [](const auto& shard) { return shard.expired(); });
  }
  std::erase_if(models_, [](const auto& entry) {
    return entry.second.manifests.empty() && entry.second.retired.empty();
  });
  Model& model = models_[name];
  std::vector<uint64_t> retired(verdict.retired_version_ids().begin(),
                                verdict.retired_version_ids().end());
  if (verdict.dropped_model()) {  // With any that the coordinator has yet to hear of again.
    for (const auto& [id, manifest] : model.manifests) retired.push_back(id);
  }
  for (const uint64_t id : retired) {
    const auto manifest = model.manifests.extract(id);
    if (!manifest) continue;
    FreeMemory(model, manifest.mapped(), after);
    after.Add([this, id, part = erasing.Part()]() mutable { archive_.Erase(id, std::move(part)); });
  }
  if (verdict.save_version_id() != 0 && !verdict.has_committed()) {
    Save(name, verdict.save_version_id());
  }
  for (const uint64_t id : verdict.shelved_version_ids()) {
    if (!model.manifests.contains(id)) continue;
    FreeMemory(model, model.manifests[id], after);
    if (archive_.HasOrIsWriting(id)) continue;
    ReportDisk(name, id, absl::UnavailableError("it could not be saved"));
  }
  if (verdict.dropped_model()) {
    for (auto& [id, publisher] : publishers_) {
      std::erase_if(publisher.fenced,
                    [&](const auto& entry) { return std::get<0>(entry.first) == name; });
      std::erase_if(publisher.berths, [&](auto& berth) {
        if (berth.first.first == name) after.Add([freed = berth.second]() mutable { freed = {}; });
        return berth.first.first == name;
      });
    }
  }
  for (const uint64_t id : verdict.failed_shard_ids()) {
    const auto entry = entries_.find(id);
    if (entry == entries_.end() || !entry->second.on_verdict) continue;
    const v1::ShardOffer& offer = entry->second.offer;
    if (const auto its = publishers_.find(offer.publisher_id());
        verdict.fenced() && its != publishers_.end()) {
      its->second.fenced[{name, offer.rank(), offer.run()}] = FromProto(verdict.error());
    }
    Done on_verdict = std::move(entry->second.on_verdict);
    Retire(model, id, after);
    after.Reply(std::move(on_verdict), FromProto(verdict.error()));
  }
  const v1::VersionInfo& info = verdict.committed().info();
  model.last_serial = std::max(model.last_serial, info.serial());
  for (const v1::Manifest::Shard& shard : verdict.committed().shards()) {
    const auto entry = entries_.find(shard.id());
    if (entry == entries_.end() || !entry->second.on_verdict) continue;
    model.manifests.try_emplace(info.id(), verdict.committed());
    after.Reply(std::exchange(entry->second.on_verdict, nullptr), absl::OkStatus());
  }
  if (verdict.save_version_id() != 0 && verdict.has_committed()) {
    Save(name, verdict.save_version_id());
  }
}

void ShardStore::FreeMemory(Model& model, const v1::Manifest& manifest, Deferred& after) {
  for (const v1::Manifest::Shard& shard : manifest.shards()) Retire(model, shard.id(), after);
  for (auto& [rank, shard] : archive_.Unload(manifest.info().id())) {
    model.retired.push_back(shard);
    after.Add([freed = std::move(shard)]() mutable { freed = nullptr; });
  }
}

VersionFolder::Shards ShardStore::InMemory(const v1::Manifest& manifest) {
  const int self = IndexOf(peers_.cluster().self(), manifest);
  VersionFolder::Shards shards;
  for (int rank = 0; rank < manifest.shards_size(); ++rank) {
    if (manifest.shards(rank).holder() != self) continue;
    const auto entry = entries_.find(manifest.shards(rank).id());
    if (entry == entries_.end()) return {};
    shards[rank] = entry->second.shard;
  }
  return shards;
}

void ShardStore::Save(const ModelName& name, uint64_t version_id) {
  const auto manifest = models_[name].manifests.find(version_id);
  VersionFolder::Shards shards;
  if (manifest != models_[name].manifests.end()) shards = InMemory(manifest->second);
  if (!archive_.is_open()) {
    ReportDisk(name, version_id, absl::FailedPreconditionError("it has no --state_dir"));
  } else if (manifest == models_[name].manifests.end() ||
             (shards.empty() && !archive_.HasOrIsWriting(version_id))) {
    ReportDisk(name, version_id, ShardGoneError());
  } else {
    const int self = IndexOf(peers_.cluster().self(), manifest->second);
    archive_.Save(ToStored(name, manifest->second, self), std::move(shards));
  }
}

void ShardStore::OnDiskNews(const ModelName& name, uint64_t version_id,
                            const absl::Status& outcome) {
  {
    const std::lock_guard lock(mutex_);
    ReportDisk(name, version_id, outcome);
  }
  if (!outcome.ok()) AwaitSent(absl::Seconds(2));
}

void ShardStore::ReportDisk(const ModelName& name, uint64_t version_id,
                            const absl::Status& outcome) {
  v1::CatalogRequest request;
  v1::CatalogRequest::DiskReport& report = *request.mutable_disk_report();
  report.set_version_id(version_id);
  report.set_holder_id(peers_.cluster().self().id());
  if (!outcome.ok()) {
    *report.mutable_error() = ToProto(outcome);
    auto& manifests = models_[name].manifests;
    report.set_is_lost(!manifests.contains(version_id) || InMemory(manifests[version_id]).empty());
    if (report.is_lost()) manifests.erase(version_id);
  }
  Send(name, std::move(request));
}

void ShardStore::AwaitSent(absl::Duration patience) {
  const Outcome<absl::Status> sent;
  outbox_.Run([sent] { sent.Set(absl::OkStatus()); });
  sent.AwaitFor(patience).IgnoreError();
}

void ShardStore::Retire(Model& model, uint64_t shard_id, Deferred& after) {
  auto entry = entries_.extract(shard_id);
  if (!entry) return;
  model.retired.push_back(entry.mapped().shard);
  after.Add([entry = std::move(entry)]() mutable { entry = {}; });
}

void ShardStore::Reannounce() {
  const std::lock_guard lock(mutex_);
  for (const auto& [name, model] : models_) {
    // The newest first, or a reader could be given an older one in between.
    std::map<uint64_t, const v1::Manifest*, std::greater<>> by_serial;
    for (const auto& [id, manifest] : model.manifests)
      by_serial[manifest.info().serial()] = &manifest;
    for (const auto& [serial, manifest] : by_serial) {
      v1::CatalogRequest request;
      *request.mutable_restore()->mutable_manifest() = *manifest;
      request.mutable_restore()->set_holder_id(peers_.cluster().self().id());
      request.mutable_restore()->set_on_disk(archive_.HasWritten(manifest->info().id()));
      Send(name, request);
    }
  }
  std::multimap<Clock::time_point, uint64_t> pending;
  for (const auto& [id, entry] : entries_) {
    if (entry.on_verdict && entry.is_offered) pending.emplace(entry.deadline, id);
  }
  for (const auto& [deadline, id] : pending) SendOffer(id);
}

absl::Status ShardStore::Pin(const v1::SessionRequest::Pin& request, PinnedShards& pins) {
  const std::lock_guard lock(mutex_);
  const auto find = [this](uint64_t id) {
    const auto entry = entries_.find(id);
    return entry == entries_.end() ? nullptr : entry->second.shard;
  };
  for (const v1::SessionRequest::Pin::Shard& wanted : request.shards()) {
    std::shared_ptr<HeldShard> shard = find(wanted.id());
    if (shard == nullptr) shard = archive_.Load(wanted.id());
    if (shard == nullptr) return ShardGoneError();
    pins.Add(wanted.rank(), std::move(shard), find(wanted.base_id()));
  }
  return absl::OkStatus();
}

std::vector<v1::Manifest> ShardStore::ManifestsOf(const ModelName& name) {
  std::vector<v1::Manifest> manifests;
  const std::lock_guard lock(mutex_);
  if (const auto model = models_.find(name); model != models_.end()) {
    for (const auto& [id, manifest] : model->second.manifests) manifests.push_back(manifest);
  }
  return manifests;
}

void ShardStore::Stop() {
  stopping_.request_stop();
  archive_.Stop();
}

void ShardStore::Describe(v1::NodeStatus::Weights& status) {
  archive_.Describe(status);
  const std::lock_guard lock(mutex_);
  status.set_shard_count(std::ssize(entries_));
  for (const auto& [id, entry] : entries_) {
    status.set_shard_bytes(status.shard_bytes() + entry.shard->storage->size);
  }
}

}  // namespace ferry::server
