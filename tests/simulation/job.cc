#include "tests/simulation/job.h"

#include <algorithm>

namespace ferry::simulation {

std::shared_ptr<Job> Job::Launch(Cluster& cluster, Job* previous) {
  World& world = cluster.world;
  const auto job = std::make_shared<Job>(cluster, previous == nullptr ? 1 : previous->number_ + 1);
  if (previous != nullptr) job->step_ = std::max<int64_t>(previous->step_ - world.Below(4), 1);

  v1::ShardOffer offer;
  offer.set_rank_count(1 + world.Below(4));
  offer.set_keep(cluster.keep);
  *offer.mutable_timeout() = server::ToDurationProto(3 * kPeerTimeout);
  const std::string name = absl::StrCat(job->number_);
  const v1::ShardOffer* const earlier = previous != nullptr ? &previous->ranks_[0].offer : nullptr;
  // Ranks that have committed nothing are stopped before a restart, though not their shards.
  if (earlier != nullptr && earlier->process_id() != 0 && world.Chance(70)) {
    if (!previous->has_committed_) previous->End(/*has_died=*/world.Chance(50));
    offer = *earlier;
  } else if (const int kind = world.Below(4); kind == 0) {
    offer.set_run(name);
  } else if (kind == 1) {
    offer.set_rank_count(1);
  } else {
    offer.set_launch(name);
    offer.set_process_id(kind == 2 ? 1 : 0);
  }
  world.Trace("launch %d from step %d: %d ranks, run '%s', launch '%s'", job->number_, job->step_,
              offer.rank_count(), offer.run(), offer.launch());

  const int layout_count = 1 + world.Below(offer.rank_count());
  for (int rank = 0; rank < offer.rank_count(); ++rank) {
    offer.set_rank(rank);
    offer.set_layout_id(rank % layout_count);
    offer.set_publisher_id(world.NewId());
    if (offer.process_id() != 0) offer.set_process_id(offer.publisher_id());
    int node = world.Below(kNodeCount);
    for (int i = 0; i < kNodeCount && cluster.daemons[node] == nullptr; ++i) {
      node = (node + 1) % kNodeCount;
    }
    job->ranks_.push_back({cluster.daemons[node], offer});
  }
  job->TakeStep();
  return job;
}

bool Job::is_whole() const {
  return std::ranges::none_of(ranks_, [](const Rank& rank) { return rank.daemon.expired(); });
}

void Job::TakeStep() {
  World& world = cluster_.world;
  if (std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.daemon.expired(); })) return;
  for (int index = 0; Rank & rank : ranks_) {
    rank.next_publish =
        std::max(rank.next_publish, world.now()) + world.UpTo(world.Chance(5) ? 500 : 30);
    world.After(rank.next_publish - world.now(),
                [self = shared_from_this(), index, step = step_] { self->Publish(index, step); });
    ++index;
  }
  world.After(milliseconds(50) + world.UpTo(400), [self = shared_from_this()] {
    ++self->step_;
    self->TakeStep();
  });
}

void Job::Publish(int rank, int64_t step) {
  const std::shared_ptr<Daemon> daemon = ranks_[rank].daemon.lock();
  if (daemon == nullptr) return;
  World& world = cluster_.world;
  v1::ShardOffer offer = ranks_[rank].offer;
  offer.set_shard_id(world.NewId());
  offer.set_version(step);
  *offer.mutable_process_age() = server::ToDurationProto(world.now() - started_);
  *offer.mutable_publisher_age() = offer.process_age();
  cluster_.oracle.OnPublished(IdOf(offer), number_, step);
  daemon->Publish(offer, [self = shared_from_this(), rank, step](const absl::Status& outcome) {
    self->has_committed_ |= outcome.ok();
    if (outcome.ok()) return;
    World& world = self->cluster_.world;
    world.Trace("launch %d, rank %d, step %d: %s", self->number_, rank, step, outcome.message());
    if (!absl::IsFailedPrecondition(outcome) || world.Chance(70)) return;
    world.After({}, [self, rank] { self->EndRank(rank, /*has_died=*/true); });
  });
}

void Job::EndRank(int rank, bool has_died) {
  if (const std::shared_ptr<Daemon> daemon = std::exchange(ranks_[rank].daemon, {}).lock()) {
    cluster_.world.Trace("rank %d of launch %d %s", rank, number_, has_died ? "dies" : "exits");
    daemon->EndPublisher(PublisherOf(ranks_[rank].offer), has_died);
  }
}

void Job::EndAnyRank() {
  EndRank(cluster_.world.Below(static_cast<int>(ranks_.size())), /*has_died=*/true);
}

void Job::End(bool has_died) {
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) EndRank(rank, has_died);
}

}  // namespace ferry::simulation
