// Internal: the publishes whose outcome has not yet been reported to the program.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "core/mutex.h"
#include "core/status.h"

namespace ferry::internal {

// A program need not wait for a publish, but each failure must reach it once: through a wait, a
// later publish, Close(), or finally standard error. Safe to use from several threads.
//
// A publish that reports an earlier failure skips its own version. Ranks learn of a failure at
// different steps, so rank 0 may skip version 6, which then fails on rank 1, which skips 7, which
// fails on rank 0, and so on for ever. So after a report, a model's next few publishes do not
// report versions that only lacked a rank, and a commit makes up for those.
class PublishWatch {
 public:
  static constexpr int kPublishesToCatchUp = 8;

  ~PublishWatch();

  // Returns an id for the methods below. Each Add() is followed by a Settle().
  uint64_t Add(const std::string& model, int64_t version, int rank, int rank_count);
  void Settle(uint64_t id, const absl::Status& outcome);

  // The publish's failure, past or future, is never reported.
  void Ignore(uint64_t id);

  bool HasCommitted(const std::string& model);

  // Call around a wait for the task. In between, only that wait may report the outcome.
  void BeginWait(uint64_t id);
  void EndWait(uint64_t id, bool has_heard);

  // The error, if any, that a new publish must return instead of publishing.
  absl::Status CheckBeforePublish(const std::string& model, int64_t version);

  // Waits for recent publishes' outcomes: until 5 s after a publish with one rank, and 0.5 s after
  // one with several, since the other ranks may never publish.
  void AwaitPromptOutcomes();

  // The client is ending, which interrupts its tasks. Their shards stay, and may yet commit.
  void OnClosing();

  // Returns all unreported failures as one error, and forgets them.
  absl::Status Take();

  // Like Take(), and writes the error to standard error.
  absl::Status Print();

 private:
  using Clock = std::chrono::steady_clock;

  struct Entry {
    std::string model;
    int64_t version = 0;
    int rank = 0;
    int rank_count = 1;
    Clock::time_point prompt_until;
    bool is_catching_up = false;  // Another rank may have skipped it to report a failure.
    bool is_overtaken = false;    // A later version of the model has committed.
    bool is_ignored = false;
    int wait_count = 0;
    std::optional<absl::Status> failure;

    bool IsUnheard() const { return failure && wait_count == 0; }
    bool MayHaveBeenSkipped() const;
  };

  absl::Status TakeLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::condition_variable settled_;
  std::map<uint64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);         // By id, which rises.
  std::map<std::string, int> catch_up_left_ ABSL_GUARDED_BY(mutex_);  // By model.
  std::set<std::string> committed_models_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_closing_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::internal
