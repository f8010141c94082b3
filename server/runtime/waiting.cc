#include "server/runtime/waiting.h"

#include "server/runtime/wait_group.h"

namespace ferry::server {

absl::Status Pause(absl::Duration time, const std::stop_token& stop) {
  Mutex mutex;
  MutexLock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, absl::ToChronoMicroseconds(time),
                                         [] { return false; });
  return stop.stop_requested() ? StoppedWaitingError() : absl::OkStatus();
}

absl::Status RunTogether(BlockingPool& threads, int count, const std::stop_token& stop,
                         absl::FunctionRef<absl::Status(int, const std::stop_token&)> work) {
  std::stop_source failed;
  const std::stop_callback pass_on(stop, [&] { failed.request_stop(); });
  const auto run = [&](int index, const WaitGroup& parts) {
    const absl::Status status = work(index, failed.get_token());
    parts.Add(status);
    if (!status.ok()) failed.request_stop();
  };
  const Future<absl::Status> all;
  {
    const WaitGroup parts(all.Setter());
    for (int i = 1; i < count; ++i) threads.Run([&run, i, parts] { run(i, parts); });
    if (count > 0) run(0, parts);
  }
  return all.Await({});
}

}  // namespace ferry::server
