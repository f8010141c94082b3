#pragma once

#include <memory>
#include <stop_token>

#include "server/weights/assembly.h"
#include "server/weights/copy_cache.h"
#include "server/weights/layout_store.h"

namespace ferry::server {

// The reader's side of weight sync. Its methods block, and any thread may call them.
class Fetcher {
 public:
  Fetcher(SupplierServices services, LayoutStore& layouts, CopyCache& copies, int64_t parcel_bytes)
      : services_(std::move(services)),
        layouts_(layouts),
        copies_(copies),
        parcel_bytes_(parcel_bytes) {}

  // While the coordinator is down, it goes by the versions that this node knows of.
  absl::StatusOr<v1::Manifest> Find(const ModelName& name, const v1::VersionSelector& selector,
                                    const std::stop_token& stop);

  struct Fetched {
    CopyCache::Pointer copy;
    int64_t received_bytes = 0;
  };
  // If the version is retired or lost meanwhile, it takes the next that the selector allows. Pins
  // on other nodes last no longer than `timeout`.
  absl::StatusOr<Fetched> Fetch(const ModelName& name, v1::VersionSelector selector,
                                const v1::Want& want, absl::Duration timeout,
                                const std::stop_token& stop);

  // Not while it only waits for a version.
  bool is_busy() const { return activity_.use_count() > 1; }

 private:
  struct Job {
    const ModelName& name;
    const v1::Manifest& manifest;
    absl::Duration timeout;
    uint64_t plan_key = 0;
    std::shared_ptr<const CopyPlan> plan;
    CopyCache::Pointer base;
  };

  std::optional<v1::Manifest> FindHere(const ModelName& name, const v1::VersionSelector& selector);
  absl::StatusOr<Fetched> FetchVersion(Job job, const v1::Want& want, const std::stop_token& stop);
  absl::StatusOr<Fetched> Fill(Job& job, const std::stop_token& stop);
  Suppliers PinSources(const Job& job, const std::function<void()>& on_evicted);
  absl::StatusOr<std::shared_ptr<Storage>> Allocate(Job& job, const std::stop_token& stop);

  const SupplierServices services_;
  LayoutStore& layouts_;
  CopyCache& copies_;
  const int64_t parcel_bytes_;
  const std::shared_ptr<void> activity_ = std::make_shared<char>();
  Memo<CopyPlan> plans_{16};
  Memo<std::vector<Leg>> routes_{32};
};

}  // namespace ferry::server
