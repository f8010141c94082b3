#include "server/weights/shard_store.h"

#include "absl/time/clock.h"
#include "core/secret.h"
#include "core/wire.h"
#include "server/runtime/join.h"

namespace ferry::server {
namespace {

// For others to let go of memory, once they have been asked to.
constexpr absl::Duration kPatienceForRoom = absl::Seconds(2);

absl::Status CopyToHost(const Storage& from, const Storage& to) {
  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<Queue> queue, from.device->NewQueue());
  const Outcome<absl::Status> copied;
  queue->Launch(CopyKernel{{{from.data, {to.data}, from.size}}}, {}, copied.Setter());
  return copied.Await({});
}

void ChecksumInParallel(ThreadPool& threads, std::shared_ptr<HeldShard> shard, Done done) {
  constexpr int64_t kPerChunk = kMiB / kCheckedBytes;
  const int64_t count = (shard->storage->size + kCheckedBytes - 1) / kCheckedBytes;
  shard->checksums.resize(count);
  HeldShard& held = *shard;
  threads.ParallelFor((count + kPerChunk - 1) / kPerChunk,
                      [&held, count](int64_t chunk) {
                        TakeChecksums(held.bytes(), chunk * kPerChunk,
                                      std::min(count, (chunk + 1) * kPerChunk),
                                      held.checksums.data());
                      },
                      [shard = std::move(shard), done = std::move(done)]() mutable {
                        std::exchange(shard, nullptr)->ready.Set(absl::OkStatus());
                        done(absl::OkStatus());
                      });
}

}  // namespace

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
  for (const std::weak_ptr<HeldShard>& retired : models_[name].retired) {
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
  entries_[id] = {shard, name, std::move(offer), client.connected(), deadline, both.Part()};
  publisher->second.intake.Run([this, id, shard = std::move(shard),
                                on_gpu = std::move(publication.on_gpu),
                                part = both.Part()]() mutable {
    TakeIn(id, std::move(shard), std::move(on_gpu), std::move(part));
  });
}

void ShardStore::TakeIn(uint64_t id, std::shared_ptr<HeldShard> shard,
                        std::shared_ptr<Storage> on_gpu, Done done) {
  const absl::Status copied = on_gpu ? CopyToHost(*on_gpu, *shard->storage) : absl::OkStatus();
  on_gpu = nullptr;
  if (!copied.ok()) {
    v1::Verdict verdict;
    verdict.add_failed_shard_ids(id);
    *verdict.mutable_error() = ToProto(copied);
    Hear(verdict);
    return done(copied);
  }
  // The version need not wait for the checksums. Its readers do.
  SendOffer(id);
  ChecksumInParallel(threads_, std::move(shard), std::move(done));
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
    if (sent.ok()) return;
    v1::Verdict verdict;
    verdict.add_failed_shard_ids(id);
    *verdict.mutable_error() = ToProto(sent);
    Hear(verdict);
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
  Deferred after;  // Frees the memory, and only then tells the trainer.
  const std::lock_guard lock(mutex_);
  Model& model = models_[name];
  std::erase_if(model.retired, [](const auto& shard) { return shard.expired(); });
  for (const uint64_t id : verdict.retired_version_ids()) {
    const auto manifest = model.manifests.extract(id);
    if (!manifest) continue;
    for (const auto& shard : manifest.mapped().shards()) Retire(model, shard.id(), after);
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
    for (const auto& [id, manifest] : model.manifests) {
      v1::CatalogRequest request;
      *request.mutable_restore()->mutable_manifest() = manifest;
      request.mutable_restore()->set_holder_id(peers_.cluster().self().id());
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

void ShardStore::Describe(v1::NodeStatus::Weights& status) {
  const std::lock_guard lock(mutex_);
  status.set_shard_count(std::ssize(entries_));
  for (const auto& [id, entry] : entries_) {
    status.set_shard_bytes(status.shard_bytes() + entry.shard->storage->size);
  }
}

}  // namespace ferry::server
