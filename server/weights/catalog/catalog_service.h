#pragma once

#include "core/mutex.h"
#include "server/runtime/strand.h"
#include "server/weights/catalog/catalog.h"
#include "server/weights/catalog/version_check.h"

namespace ferry::server {

// Runs the Catalog in the daemon: gives it a lock, the time, timers, and calls to the other
// daemons. Any thread may use it, and no method blocks.
class CatalogService {
 public:
  CatalogService(const Peers& peers, LayoutStore& layouts, EventLoop& loop, BlockingPool& blocking)
      : peers_(peers), loop_(loop), blocking_(blocking), checker_(peers, layouts) {}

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
  void Send(const v1::Member& member, const v1::CatalogUpdate& update);
  void Start() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Check(const ModelName& name, const v1::Manifest& manifest)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Peers& peers_;
  EventLoop& loop_;
  BlockingPool& blocking_;
  VersionChecker checker_;
  std::stop_source stopping_;

  Mutex mutex_;
  // Created on first use, when the daemon knows its address.
  std::optional<Catalog> catalog_ ABSL_GUARDED_BY(mutex_);
  Instant alarm_time_ ABSL_GUARDED_BY(mutex_) = kNever;
  EventLoop::Timer alarm_ ABSL_GUARDED_BY(mutex_);
  // One strand per model with checks to run, so that its versions commit in order of completion.
  std::map<ModelName, Checks> checks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
