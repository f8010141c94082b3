#include "server/comm/ccl/ccl_team.h"

#include <algorithm>
#include <future>
#include <thread>

#include "core/mutex.h"

namespace ferry::server {
namespace {

using Ranks = std::vector<std::shared_ptr<CclRank>>;

// An issuing thread that ignores a stop for this long is stuck in the library until an abort.
constexpr std::chrono::seconds kStopDelay(1);

// Releases all ranks in parallel, since one may wait for another. A stuck thread is abandoned.
void Release(const Ranks& ranks, bool in_good_order, absl::Duration limit) {
  const auto deadline = std::chrono::steady_clock::now() + absl::ToChronoMilliseconds(limit);
  std::vector<std::future<void>> releases;
  for (const std::shared_ptr<CclRank>& rank : ranks) {
    std::packaged_task<void()> release([rank, in_good_order] { rank->Release(in_good_order); });
    releases.push_back(release.get_future());
    std::thread(std::move(release)).detach();
  }
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (releases[i].wait_until(deadline) == std::future_status::ready) continue;
    ranks[i]->device().gpu().Fail("a communicator did not stop within " +
                                  absl::FormatDuration(limit));
  }
}

// Shared with the ranks' callbacks, which may run after Run() has stopped waiting.
struct Progress {
  explicit Progress(size_t rank_count) : running(rank_count) {}

  Mutex mutex;
  std::condition_variable_any changed;
  size_t running ABSL_GUARDED_BY(mutex);
  absl::Status status ABSL_GUARDED_BY(mutex);
  std::stop_source stop;
};

}  // namespace

CclTeam::CclTeam(CclBackends& backends, const std::shared_ptr<const CclLibrary>& library,
                 const std::vector<CudaDevice*>& devices)
    : backends_(backends) {
  for (CudaDevice* device : devices) ranks_.push_back(std::make_shared<CclRank>(library, *device));
}

CclTeam::~CclTeam() {
  if (ranks_.empty()) return;
  backends_.blocking.Run([&backends = backends_, ranks = std::move(ranks_)] {
    GpuTurns::Gpus gpus;
    for (const std::shared_ptr<CclRank>& rank : ranks) gpus.insert(rank->device().id());
    const GpuTurns::Turn turn = backends.turns.Take(gpus, {});
    Release(ranks, /*in_good_order=*/true, backends.options.abort_limit);
  });
}

bool CclTeam::Has(const std::vector<CudaDevice*>& devices) const {
  return std::ranges::equal(ranks_, devices, {}, [](const auto& rank) { return &rank->device(); });
}

absl::Status CclTeam::Run(Step step, const std::stop_token& stop) {
  const auto progress = std::make_shared<Progress>(ranks_.size());

  for (size_t i = 0; i < ranks_.size(); ++i) {
    step(*ranks_[i], i, progress->stop.get_token(), [progress](const absl::Status& outcome) {
      const MutexLock lock(progress->mutex);
      --progress->running;
      progress->status.Update(outcome);
      progress->changed.notify_all();
    });
  }

  MutexLock lock(progress->mutex);
  const auto all_ended = [&] {
    progress->mutex.AssertHeld();
    return progress->running == 0;
  };
  progress->changed.wait(lock, stop, [&] {
    progress->mutex.AssertHeld();
    return all_ended() || !progress->status.ok();
  });
  if (all_ended() && progress->status.ok()) return absl::OkStatus();

  // An abort is safe only while no other thread is in the library.
  progress->status.Update(absl::CancelledError("stopped"));
  const absl::Status error = progress->status;
  progress->stop.request_stop();
  progress->changed.wait_for(lock, kStopDelay, all_ended);
  lock.unlock();
  Release(std::exchange(ranks_, {}), /*in_good_order=*/false, backends_.options.abort_limit);
  return error;
}

}  // namespace ferry::server
