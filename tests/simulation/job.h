#pragma once

#include "tests/simulation/daemon.h"

namespace ferry::simulation {

// One launch of a trainer. Its ranks publish each step at their own pace, until they are ended,
// their daemons die, or they learn that they have been fenced.
class Job : public std::enable_shared_from_this<Job> {
 public:
  // It resumes from about where `previous` is, and may be its restart under the same launcher.
  static std::shared_ptr<Job> Launch(Cluster& cluster, Job* previous);

  Job(Cluster& cluster, int number) : cluster_(cluster), number_(number) {}

  int64_t step() const { return step_; }
  bool is_whole() const;
  void EndRank(int rank, bool has_died);
  void EndAnyRank();
  void End(bool has_died);

 private:
  struct Rank {
    std::weak_ptr<Daemon> daemon;
    v1::ShardOffer offer;
    Instant next_publish;
  };

  void TakeStep();
  void Publish(int rank, int64_t step);

  Cluster& cluster_;
  const int number_;
  const Instant started_ = cluster_.world.now();
  std::vector<Rank> ranks_;
  int64_t step_ = 1;
  bool has_committed_ = false;
};

}  // namespace ferry::simulation
