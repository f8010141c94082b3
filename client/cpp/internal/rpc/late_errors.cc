#include "client/cpp/internal/rpc/late_errors.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace ferry::internal {
namespace {

// Running collectives of all clients. Exit waits for them, or their peers would lose the group.
std::atomic<int> running_count = 0;

void AwaitAllAtExit() {
  static const pid_t kProcess = getpid();
  [[maybe_unused]] static const int kRegistered = std::atexit([] {
    if (getpid() != kProcess) return;  // A forked child has no thread that could settle them.
    for (int count = running_count; count > 0; count = running_count) running_count.wait(count);
  });
}

}  // namespace

void LateErrors::Expect(uint64_t group_id) {
  AwaitAllAtExit();
  ++running_count;
  const MutexLock lock(mutex_);
  running_.insert(group_id);
}

void LateErrors::Settle(uint64_t group_id, const absl::Status& outcome) {
  const absl::Status error = Annotate(
      outcome,
      "an earlier collective failed on the GPU after its wait had returned, so its outputs and all "
      "that was computed from them are wrong");
  // Print it now, since the program may never make another call.
  if (!error.ok()) absl::FPrintF(stderr, "tensorferry: %s\n", error.message());
  const MutexLock lock(mutex_);
  running_.erase(running_.find(group_id));
  error_.Update(error);
  settled_.notify_all();
  --running_count;
  running_count.notify_all();
}

void LateErrors::Await(std::optional<uint64_t> group_id) {
  MutexLock lock(mutex_);
  while (group_id ? running_.contains(*group_id) : !running_.empty()) settled_.wait(lock);
}

absl::Status LateErrors::Take() {
  const MutexLock lock(mutex_);
  return std::exchange(error_, absl::OkStatus());
}

absl::Status LateErrors::Explain(uint64_t group_id, const absl::Status& error) {
  const bool may_have_ended = absl::IsAborted(error) || absl::IsDeadlineExceeded(error) ||
                              absl::IsCancelled(error) || absl::IsUnavailable(error);
  if (!may_have_ended) return error;
  Await(group_id);
  absl::Status late = Take();
  late.Update(error);
  return late;
}

}  // namespace ferry::internal
