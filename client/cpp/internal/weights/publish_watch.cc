#include "client/cpp/internal/weights/publish_watch.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "core/text.h"

namespace ferry::internal {
namespace {

constexpr std::chrono::milliseconds kPromptForOneRank(5000);
constexpr std::chrono::milliseconds kPromptForSeveralRanks(500);

// The watches that have seen a publish, for a program that exits without destroying its clients.
class LiveWatches {
 public:
  static LiveWatches& Get() {
    static LiveWatches* const kAll = [] {
      std::atexit([] { Get().PrintAll(); });
      return new LiveWatches();
    }();
    return *kAll;
  }

  void Add(PublishWatch* watch) {
    const MutexLock lock(mutex_);
    owners_[watch] = getpid();
    last_process_ = getpid();
  }

  void Remove(PublishWatch* watch) {
    const MutexLock lock(mutex_);
    owners_.erase(watch);
  }

 private:
  void PrintAll() {
    if (last_process_ != getpid()) return;  // A forked child may have inherited a held lock.
    const MutexLock lock(mutex_);
    for (const auto& [watch, process] : owners_) {
      if (process != getpid()) continue;
      watch->AwaitPromptOutcomes();
      watch->Print().IgnoreError();
    }
  }

  Mutex mutex_;
  std::map<PublishWatch*, pid_t> owners_ ABSL_GUARDED_BY(mutex_);
  std::atomic<pid_t> last_process_ = 0;
};

}  // namespace

bool PublishWatch::Entry::MayHaveBeenSkipped() const {
  return is_catching_up && rank_count > 1 && failure &&
         (absl::IsAborted(*failure) || absl::IsDeadlineExceeded(*failure));
}

PublishWatch::~PublishWatch() {
  if (last_id_ > 0) LiveWatches::Get().Remove(this);
}

uint64_t PublishWatch::Add(const std::string& model, int64_t version, int rank, int rank_count) {
  MutexLock lock(mutex_);
  const uint64_t id = ++last_id_;
  const auto left = catch_up_left_.find(model);
  entries_[id] = {model,
                  version,
                  rank,
                  rank_count,
                  Clock::now() + (rank_count == 1 ? kPromptForOneRank : kPromptForSeveralRanks),
                  /*is_catching_up=*/left != catch_up_left_.end()};
  if (left != catch_up_left_.end() && --left->second == 0) catch_up_left_.erase(left);
  lock.unlock();
  if (id == 1) LiveWatches::Get().Add(this);
  return id;
}

void PublishWatch::Settle(uint64_t id, const absl::Status& outcome) {
  const MutexLock lock(mutex_);
  settled_.notify_all();
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  if (outcome.ok()) {
    committed_models_.insert(entry.model);
    for (auto& [earlier_id, earlier] : entries_) {
      earlier.is_overtaken |= earlier_id < id && earlier.model == entry.model;
    }
  }
  if (outcome.ok() || entry.is_ignored || absl::IsCancelled(outcome) ||
      (is_closing_ && absl::IsUnavailable(outcome))) {
    entries_.erase(found);
  } else {
    entry.failure = outcome;
  }
  std::erase_if(entries_, [](const auto& other) {
    return other.second.is_overtaken && other.second.MayHaveBeenSkipped();
  });
}

void PublishWatch::Ignore(uint64_t id) {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  found->second.is_ignored = true;
  if (found->second.failure) entries_.erase(found);
}

bool PublishWatch::HasCommitted(const std::string& model) {
  const MutexLock lock(mutex_);
  return committed_models_.contains(model);
}

void PublishWatch::BeginWait(uint64_t id) {
  const MutexLock lock(mutex_);
  if (const auto found = entries_.find(id); found != entries_.end()) ++found->second.wait_count;
}

void PublishWatch::EndWait(uint64_t id, bool has_heard) {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  --found->second.wait_count;
  if (!has_heard) return;
  // A client that publishes for several ranks hears the version's error from any one of them.
  const Entry heard = std::move(entries_.extract(found).mapped());
  std::erase_if(entries_, [&](const auto& any) {
    const Entry& other = any.second;
    return other.model == heard.model && other.version == heard.version && other.rank != heard.rank;
  });
}

absl::Status PublishWatch::CheckBeforePublish(const std::string& model, int64_t version) {
  const MutexLock lock(mutex_);
  const bool is_due = std::ranges::any_of(entries_, [this](const auto& any) {
    mutex_.AssertHeld();
    const Entry& entry = any.second;
    return entry.IsUnheard() &&
           !(entry.MayHaveBeenSkipped() && catch_up_left_.contains(entry.model));
  });
  if (!is_due) return absl::OkStatus();
  catch_up_left_[model] = kPublishesToCatchUp;
  for (auto& [id, entry] : entries_) {
    entry.is_catching_up = true;
    catch_up_left_[entry.model] = kPublishesToCatchUp;
  }
  return Annotate(TakeLocked(), absl::StrFormat("version %d of %s was not published (call publish "
                                                "again to go on), because of an earlier error",
                                                version, Quote(model)));
}

void PublishWatch::AwaitPromptOutcomes() {
  MutexLock lock(mutex_);
  while (true) {
    Clock::time_point deadline;
    for (const auto& [id, entry] : entries_) {
      if (!entry.failure) deadline = std::max(deadline, entry.prompt_until);
    }
    if (deadline <= Clock::now()) return;
    settled_.wait_until(lock, deadline);
  }
}

void PublishWatch::OnClosing() {
  const MutexLock lock(mutex_);
  is_closing_ = true;
}

absl::Status PublishWatch::Take() {
  const MutexLock lock(mutex_);
  return TakeLocked();
}

absl::Status PublishWatch::Print() {
  absl::Status failure = Take();
  if (!failure.ok()) absl::FPrintF(stderr, "tensorferry: %s\n", failure.message());
  return failure;
}

absl::Status PublishWatch::TakeLocked() {
  const auto is_unheard = [](const auto& any) { return any.second.IsUnheard(); };
  const auto found = std::ranges::find_if(entries_, is_unheard);
  if (found == entries_.end()) return absl::OkStatus();
  const Entry first = found->second;
  const size_t later_count = std::erase_if(entries_, is_unheard) - 1;
  return Annotate(
      first.failure.value_or(absl::OkStatus()),
      absl::StrFormat("the publish of version %d of %s%s failed", first.version, Quote(first.model),
                      later_count == 0 ? "" : absl::StrCat(" (and ", later_count, " more)")));
}

}  // namespace ferry::internal
