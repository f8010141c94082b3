#pragma once

#include <memory>

#include "core/mutex.h"
#include "server/runtime/strand.h"
#include "server/weights/catalog/catalog.h"
#include "server/weights/catalog/ledger.h"
#include "server/weights/catalog/ledger_store.h"
#include "server/weights/catalog/version_check.h"

namespace ferry::server {

// Runs one term's Catalog in the daemon: gives it a lock, the time, timers, and calls to the other
// daemons and to etcd. Without the coordinator's mandate, it commits nothing and lets no answer or
// update out. Any thread may use it, and no method blocks.
class CatalogService : public std::enable_shared_from_this<CatalogService> {
 public:
  CatalogService(std::shared_ptr<Coordinator> coordinator, const Peers& peers, LayoutStore& layouts,
                 EventLoop& loop, BlockingPool& blocking);

  void Start();
  void Serve(const v1::CatalogRequest& request, WeightsReply reply);

  void Describe(google::protobuf::RepeatedPtrField<v1::ModelStatus>& models);
  // The number of models that have any state in the catalog.
  int64_t size();
  // Whether a version is being checked, or a daemon has yet to acknowledge an update.
  bool IsBusy();

  // Fails all waiting requests, and all later ones.
  void Stop();

 private:
  struct Checks {
    Strand strand;
    int count = 0;
  };

  void Update(absl::FunctionRef<void(Catalog&, Catalog::Step)> change);
  void Watch(const v1::Member& member);
  void Send(const v1::Member& member, v1::CatalogUpdate update);
  void OnSent(const v1::Member& member, const v1::CatalogUpdate& update,
              const absl::StatusOr<v1::WeightsResponse>& answer);
  void Check(const ModelName& name, const v1::Manifest& manifest)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // These run on `ledger_work_`.
  void OpenLedger();
  bool SaveLedger();

  const std::shared_ptr<Coordinator> coordinator_;
  const Peers& peers_;
  EventLoop& loop_;
  BlockingPool& blocking_;
  const MemberId id_;  // This daemon's or, with etcd, the ledger's.
  const uint64_t watcher_id_;
  VersionChecker checker_;
  std::stop_source stopping_;

  // With etcd. Only `ledger_work_` uses the others.
  const Strand ledger_work_;
  std::optional<LedgerStore> ledger_store_;
  std::optional<Ledger> ledger_;
  bool is_save_due_ = false;

  Mutex mutex_;
  Catalog catalog_ ABSL_GUARDED_BY(mutex_);
  absl::Status ledger_error_ ABSL_GUARDED_BY(mutex_);  // Until the ledger has been opened.
  uint64_t noted_serial_ ABSL_GUARDED_BY(mutex_) = 0;  // The last that the ledger was told of.
  Instant alarm_time_ ABSL_GUARDED_BY(mutex_) = kNever;
  EventLoop::Timer alarm_ ABSL_GUARDED_BY(mutex_);
  // One strand per model with checks to run, so that its versions commit in order of completion.
  std::map<ModelName, Checks> checks_ ABSL_GUARDED_BY(mutex_);
  std::set<MemberId> watched_ids_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
