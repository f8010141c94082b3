#include "server/weights/catalog/catalog_service.h"

#include "absl/time/clock.h"

namespace ferry::server {

void CatalogService::Start() {
  const Cluster& cluster = peers_.cluster();
  // Serials start at the wall-clock time, but order never depends on the clock. This only makes it
  // unlikely that we reuse a serial which an unreachable daemon has seen.
  Catalog::Options options = {IdOf(cluster.self()), static_cast<uint64_t>(std::max<int64_t>(
                                                        absl::ToUnixMicros(absl::Now()), 0))};
  if (!cluster.self().address().empty()) {
    options.settling = absl::ToChronoNanoseconds(kSettlingTime);
    options.rebuilding = absl::ToChronoNanoseconds(cluster.peer_timeout());
  }
  catalog_.emplace(options, Catalog::Hooks{std::bind_front(&CatalogService::Watch, this),
                                           std::bind_front(&CatalogService::Send, this),
                                           std::bind_front(&CatalogService::Check, this)});
}

void CatalogService::Update(absl::FunctionRef<void(Catalog&, Catalog::Step)> change) {
  Deferred after;
  const MutexLock lock(mutex_);
  if (!catalog_) Start();
  const Instant now = EventLoop::Clock::now();
  change(*catalog_, {now, after});

  const Instant next = catalog_->next_tick();
  if (std::exchange(alarm_time_, next) == next) return;
  loop_.Cancel(alarm_);
  if (next == kNever) return;
  alarm_ = loop_.After(absl::FromChrono(next - now), [this] {
    Update([this](Catalog& catalog, Catalog::Step step) {
      mutex_.AssertHeld();
      alarm_time_ = kNever;
      catalog.Tick(step);
    });
  });
}

void CatalogService::Serve(const v1::CatalogRequest& request, WeightsReply reply) {
  Update([&](Catalog& catalog, Catalog::Step step) {
    catalog.Serve(request, std::move(reply), step);
  });
}

void CatalogService::Watch(const v1::Member& member) {
  if (peers_.IsSelf(member)) return;
  peers_.cluster().liveness().WatchClosely(member, reinterpret_cast<uintptr_t>(this),
                                           [this, id = IdOf(member)](const Liveness::Loss& loss) {
                                             Update([&](Catalog& catalog, Catalog::Step step) {
                                               catalog.OnMemberLost(id, loss.cause,
                                                                    loss.fell_silent, step);
                                             });
                                           });
}

void CatalogService::Send(const v1::Member& member, const v1::CatalogUpdate& update) {
  v1::WeightsRequest request;
  *request.mutable_update() = update;
  peers_.Call(member, std::move(request), peers_.cluster().peer_timeout(),
              [this, member, update](const absl::StatusOr<v1::WeightsResponse>& answer) {
                Update([&](Catalog& catalog, Catalog::Step step) {
                  if (!absl::IsUnavailable(answer.status())) {
                    catalog.OnDelivered(IdOf(member), update.sequence(), answer, step);
                  } else if (catalog.IsDue(IdOf(member), update.sequence())) {
                    loop_.After(kRetryPause, [this, member, update] { Send(member, update); });
                  }
                });
              });
}

void CatalogService::Check(const ModelName& name, const v1::Manifest& manifest) {
  Checks& checks = checks_.try_emplace(name, Strand(blocking_)).first->second;
  ++checks.count;
  checks.strand.Run([this, name, manifest, completed = EventLoop::Clock::now()] {
    const absl::StatusOr<ModelVersions::Contents> contents =
        checker_.Check(manifest, completed, stopping_.get_token());
    Update([&](Catalog& catalog, Catalog::Step step) {
      mutex_.AssertHeld();
      catalog.OnChecked(name, IdOf(manifest), contents, step);
      if (--checks_.at(name).count == 0) checks_.erase(name);
    });
  });
}

void CatalogService::Describe(google::protobuf::RepeatedPtrField<v1::ModelStatus>& models) {
  const MutexLock lock(mutex_);
  if (catalog_) catalog_->Describe(models);
}

int64_t CatalogService::size() {
  const MutexLock lock(mutex_);
  return catalog_ ? catalog_->size() : 0;
}

bool CatalogService::IsBusy() {
  const MutexLock lock(mutex_);
  return !checks_.empty() || (catalog_ && catalog_->has_undelivered());
}

void CatalogService::Stop() {
  Update([](Catalog& catalog, Catalog::Step step) { catalog.Stop(step); });
  stopping_.request_stop();
}

}  // namespace ferry::server
