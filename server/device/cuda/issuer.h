#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <thread>
#include <vector>

#include "core/mutex.h"
#include "kernels/cuda/gpu.h"
#include "server/runtime/thread_pool.h"

namespace ferry::server {

// The one thread that gives a GPU work, and finds out when that has ended. It polls, because a
// blocking wait could hear of neither a deadline nor a collective's error. Any thread may call it.
// It also runs `done`, and so launches an op's next step and replies with no hand-off.
class Issuer {
 public:
  // True once its work has ended. It must not block.
  using Step = absl::AnyInvocable<absl::StatusOr<bool>()>;
  using Enqueue = absl::AnyInvocable<absl::Status(cuda::Stream&)>;

  Issuer(cuda::Gpu& gpu, ThreadPool& threads)
      : gpu_(gpu), threads_(threads), thread_(&Issuer::Work, this) {}
  ~Issuer() { Stop(); }

  // Calls `step` until it gives true or an error.
  void Poll(Step step, Done done);

  // The same, but `done` runs on the thread pool, where it cannot hold up the GPU.
  void PollAndHandOff(Step step, Done done);

  // Lets `enqueue` fill a stream that has no other work, and ends when the stream has drained.
  void Run(Enqueue enqueue, Done done);

  // Finishes the work that it has. Later work fails.
  void Stop();

 private:
  struct Job {
    Step step;
    Done done;
  };

  void Work();
  bool Advance(std::list<Job>& jobs);
  absl::StatusOr<std::unique_ptr<cuda::Stream>> TakeStream();

  cuda::Gpu& gpu_;
  ThreadPool& threads_;
  std::vector<std::unique_ptr<cuda::Stream>> idle_streams_;  // Only the thread uses them.

  Mutex mutex_;
  std::condition_variable wake_;
  std::list<Job> arrived_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ferry::server
