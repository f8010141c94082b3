#include "server/weights/catalog/catalog_service.h"

#include "absl/time/clock.h"
#include "core/os/secret.h"
#include "server/runtime/log.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kPauseAfterFailedSave = absl::Seconds(1);

// Serials start at the wall-clock time, but order never depends on the clock. This only makes it
// unlikely that we reuse a serial which an unreachable daemon has seen.
uint64_t SerialOfNow() { return std::max<int64_t>(absl::ToUnixMicros(absl::Now()), 0); }

Catalog::Options OptionsOf(const Cluster& cluster, MemberId id) {
  Catalog::Options options = {id, SerialOfNow()};
  options.has_ledger = cluster.etcd() != nullptr;
  if (!cluster.self().address().empty()) {
    options.settling = absl::ToChronoNanoseconds(kSettlingTime);
    options.rebuilding = absl::ToChronoNanoseconds(cluster.peer_timeout());
  }
  return options;
}

}  // namespace

CatalogService::CatalogService(std::shared_ptr<Coordinator> coordinator, const Peers& peers,
                               LayoutStore& layouts, EventLoop& loop, BlockingPool& blocking)
    : coordinator_(std::move(coordinator)),
      peers_(peers),
      loop_(loop),
      blocking_(blocking),
      id_(coordinator_->is_elected() ? MemberId{RandomId()} : IdOf(peers.cluster().self())),
      watcher_id_(RandomId()),
      checker_(peers, layouts),
      ledger_work_(blocking),
      catalog_(OptionsOf(peers.cluster(), id_), {std::bind_front(&CatalogService::Watch, this),
                                                 std::bind_front(&CatalogService::Send, this),
                                                 std::bind_front(&CatalogService::Check, this)}) {}

void CatalogService::Start() {
  if (coordinator_->is_elected())
    ledger_work_.Run([self = shared_from_this()] { self->OpenLedger(); });
}

void CatalogService::OpenLedger() {
  LedgerStore& store = ledger_store_.emplace(*peers_.cluster().etcd(), coordinator_->term());
  while (true) {
    const absl::StatusOr<std::vector<v1::LedgerEntry>> stored = store.Load();
    const absl::Status outcome = stored.ok()
                                     ? store.Save(ledger_.emplace(*stored, SerialOfNow()).Entries())
                                     : stored.status();
    if (outcome.ok()) break;
    const absl::Status error = absl::UnavailableError(
        absl::StrCat("the coordinator cannot open its ledger in etcd: ", outcome.message()));
    if (const MutexLock lock(mutex_); std::exchange(ledger_error_, error).ok())
      LogWarning("%s", error.message());
    if (!Pause(kRetryPause, stopping_.get_token()).ok()) return ledger_.reset();
  }
  Update([&](Catalog& catalog, Catalog::Step step) {
    mutex_.AssertHeld();
    ledger_error_ = absl::OkStatus();
    catalog.Serve(ledger_.value().Hello(id_), [](const auto&) {}, step);
  });
}

bool CatalogService::SaveLedger() {
  const absl::Status saved = ledger_store_.value().Save(ledger_.value().Entries());
  if (saved.ok() || stopping_.stop_requested() || std::exchange(is_save_due_, true))
    return saved.ok();
  loop_.After(kPauseAfterFailedSave, [this, weak = weak_from_this()] {
    const std::shared_ptr<CatalogService> self = weak.lock();
    if (self == nullptr) return;
    ledger_work_.Run([self] {
      self->is_save_due_ = false;
      self->SaveLedger();
    });
  });
  return false;
}

void CatalogService::Update(absl::FunctionRef<void(Catalog&, Catalog::Step)> change) {
  Deferred after;
  const MutexLock lock(mutex_);
  const Instant now = EventLoop::Clock::now();
  change(catalog_, {now, after});

  const uint64_t serial = catalog_.last_serial();
  if (coordinator_->is_elected() && std::exchange(noted_serial_, serial) != serial) {
    ledger_work_.Run([this, self = shared_from_this(), serial] {
      if (ledger_ && ledger_->NoteSerial(serial)) SaveLedger();
    });
  }
  const Instant next = stopping_.stop_requested() ? kNever : catalog_.next_tick();
  if (std::exchange(alarm_time_, next) == next) return;
  loop_.Cancel(alarm_);
  if (next == kNever) return;
  alarm_ = loop_.After(absl::FromChrono(next - now), [this, self = shared_from_this()] {
    Update([this](Catalog& catalog, Catalog::Step step) {
      mutex_.AssertHeld();
      alarm_time_ = kNever;
      catalog.Tick(step);
    });
  });
}

void CatalogService::Serve(const v1::CatalogRequest& request, WeightsReply reply) {
  if (const absl::Status mandate = coordinator_->CheckMandate(); !mandate.ok())
    return reply(mandate);
  Update([&](Catalog& catalog, Catalog::Step step) {
    mutex_.AssertHeld();
    if (!ledger_error_.ok()) return step.after.Reply(std::move(reply), ledger_error_);
    catalog.Serve(request, coordinator_->WithMandate(std::move(reply)), step);
  });
}

void CatalogService::Watch(const v1::Member& member) {
  if (IdOf(member) == id_ || peers_.IsSelf(member)) return;
  {
    const MutexLock lock(mutex_);
    watched_ids_.insert(IdOf(member));
  }
  peers_.cluster().liveness().WatchClosely(
      member, watcher_id_,
      [this, weak = weak_from_this(), id = IdOf(member)](const Liveness::Loss& loss) {
        const std::shared_ptr<CatalogService> alive = weak.lock();
        if (alive == nullptr) return;
        Update([&](Catalog& catalog, Catalog::Step step) {
          mutex_.AssertHeld();
          watched_ids_.erase(id);
          catalog.OnMemberLost(id, loss.cause, loss.fell_silent, step);
        });
      });
}

void CatalogService::Send(const v1::Member& member, v1::CatalogUpdate update) {
  update.set_term(coordinator_->term().number());
  if (const absl::Status mandate = coordinator_->CheckMandate(); !mandate.ok()) {
    return OnSent(member, update, mandate);
  }
  if (coordinator_->is_elected() && IdOf(member) == id_) {
    return ledger_work_.Run([this, self = shared_from_this(), member, update = std::move(update)] {
      ledger_.value().Hear(update);
      // While etcd is down, a try for each update would hold every first fetch up.
      const bool is_saved = !is_save_due_ && SaveLedger();
      v1::WeightsResponse answer;
      answer.set_has_recorded_drops(is_saved);
      answer.set_has_recorded_marks(is_saved);
      OnSent(member, update, answer);
    });
  }
  v1::WeightsRequest request;
  *request.mutable_update() = update;
  peers_.Call(
      member, std::move(request), peers_.cluster().peer_timeout(),
      std::bind_front(&CatalogService::OnSent, shared_from_this(), member, std::move(update)));
}

void CatalogService::OnSent(const v1::Member& member, const v1::CatalogUpdate& update,
                            const absl::StatusOr<v1::WeightsResponse>& answer) {
  Update([&](Catalog& catalog, Catalog::Step step) {
    if (!absl::IsUnavailable(answer.status())) {
      catalog.OnDelivered(IdOf(member), update.sequence(), answer, step);
    } else if (catalog.IsDue(IdOf(member), update.sequence())) {
      loop_.After(kRetryPause,
                  [self = shared_from_this(), member, update] { self->Send(member, update); });
    }
  });
}

void CatalogService::Check(const ModelName& name, const v1::Manifest& manifest) {
  Checks& checks = checks_.try_emplace(name, Strand(blocking_)).first->second;
  ++checks.count;
  checks.strand.Run(
      [this, self = shared_from_this(), name, manifest, completed = EventLoop::Clock::now()] {
        const std::stop_token stop = stopping_.get_token();
        const absl::StatusOr<ModelVersions::Contents> contents =
            checker_.Check(manifest, completed, stop);
        while (!coordinator_->CheckMandate().ok() && Pause(kRetryPause, stop).ok()) {
          // If the term ends meanwhile, the holders offer their shards to the next coordinator.
        }
        Update([&](Catalog& catalog, Catalog::Step step) {
          mutex_.AssertHeld();
          if (!stop.stop_requested()) catalog.OnChecked(name, IdOf(manifest), contents, step);
          if (--checks_.at(name).count == 0) checks_.erase(name);
        });
      });
}

void CatalogService::Describe(google::protobuf::RepeatedPtrField<v1::ModelStatus>& models) {
  const MutexLock lock(mutex_);
  catalog_.Describe(models);
}

int64_t CatalogService::size() {
  const MutexLock lock(mutex_);
  return catalog_.size();
}

bool CatalogService::IsBusy() {
  const MutexLock lock(mutex_);
  return !checks_.empty() || catalog_.has_undelivered();
}

void CatalogService::Stop() {
  stopping_.request_stop();
  Update([&](Catalog& catalog, Catalog::Step step) {
    mutex_.AssertHeld();
    catalog.Stop(step);
    for (const MemberId id : std::exchange(watched_ids_, {})) {
      step.after.Add([this, id] { peers_.cluster().liveness().Unwatch(id, watcher_id_); });
    }
  });
}

}  // namespace ferry::server
