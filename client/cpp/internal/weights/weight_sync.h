// Internal: the work behind a Client's Publish(), Fetch() and Prefetch().
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "client/cpp/client.h"
#include "client/cpp/internal/staging/stager.h"
#include "client/cpp/internal/weights/fetch_spec.h"
#include "client/cpp/internal/weights/packing.h"
#include "client/cpp/internal/weights/state_dict.h"
#include "plan/read_request.h"

namespace ferry::internal {

// The last thing made for each model, which in a training loop is also the next. Safe to use from
// several threads.
template <typename T>
class LastMade {
 public:
  absl::StatusOr<std::shared_ptr<const T>> Get(const std::string& model, const std::string& key,
                                               absl::FunctionRef<absl::StatusOr<T>()> make) {
    constexpr size_t kMostModels = 16;
    const std::lock_guard lock(mutex_);
    if (entries_.size() > kMostModels) entries_.clear();
    auto& [made_for, made] = entries_[model];
    if (made != nullptr && made_for == key) return made;
    FERRY_ASSIGN_OR_RETURN(T value, make());
    made_for = key;
    return made = std::make_shared<const T>(std::move(value));
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::pair<std::string, std::shared_ptr<const T>>> entries_;
};

// With an empty `reader`, it has this process's default name.
v1::Call ReportAppliedCall(const std::string& model, const v1::VersionInfo& version,
                           const std::string& reader);

// Safe to use from several threads.
class WeightSync {
 public:
  explicit WeightSync(std::shared_ptr<Stager> stager) : stager_(std::move(stager)) {}

  // publish.cc
  absl::StatusOr<Task> Publish(const Client& client, const std::string& model,
                               const StateDict& state, const PublishOptions& options);

  // fetch.cc
  absl::StatusOr<Fetched> Fetch(const Client& client, const std::string& model,
                                const FetchOptions& options);
  PendingFetch StartFetch(const Client& client, const std::string& model,
                          const FetchOptions& options);
  absl::StatusOr<Task> Prefetch(const std::string& model, const FetchOptions& options);

 private:
  class Fetching;

  class BackgroundFetch;

  // Ends with the call. `publish_id` is PublishWatch's, or 0. `keep` is given a good result first.
  using Keep = absl::AnyInvocable<void(v1::Result)>;
  Task StartTask(v1::Call call, uint64_t publish_id = 0, Keep keep = nullptr) const;

  const std::shared_ptr<Stager> stager_;
  LastMade<Packing> packings_;
  LastMade<FetchSpec> fetch_specs_;
  LastMade<Contents> contents_;
  LastMade<ReadPlan> read_plans_;
};

}  // namespace ferry::internal
