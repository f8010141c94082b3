#include "tests/simulation/world.h"

#include "kernels/checksum/checksum.h"

namespace ferry::simulation {

void World::After(Period delay, absl::AnyInvocable<void()> event) {
  events_.emplace(std::pair(now_ + delay, ++event_count_), std::move(event));
}

void World::RunFor(Period period) {
  const Instant end = now_ + period;
  while (violation_.empty() && !events_.empty() && events_.begin()->first.first <= end) {
    auto event = events_.extract(events_.begin());
    now_ = event.key().first;
    event.mapped()();
  }
  now_ = end;
}

void World::Record(const std::string& line) {
  fingerprint_ = ChecksumOfText(line, fingerprint_ + now_.time_since_epoch().count());
  if (!is_verbose_) return;
  const std::chrono::duration<double> time = now_ - Instant() - std::chrono::hours(1);
  absl::PrintF("%9.3f  %s\n", time.count(), line);
}

void World::Carry(int from, int to, absl::AnyInvocable<void()> arrive) {
  const bool may_fail = is_flaky && from != to;
  if (!CanReach(from, to) || (may_fail && Chance(8))) return;
  After(may_fail && Chance(15) ? UpTo(2500) : UpTo(4), std::move(arrive));
}

void World::Call(int from, int to, absl::AnyInvocable<void(server::WeightsReply)> serve,
                 server::WeightsReply reply) {
  const auto once = [waiting = std::make_shared<server::WeightsReply>(std::move(reply))](
                        absl::StatusOr<v1::WeightsResponse> answer) {
    if (*waiting) std::exchange(*waiting, nullptr)(std::move(answer));
  };
  if (from != to) After(kPeerTimeout, [once] { once(absl::UnavailableError("no answer")); });
  Carry(from, to, [this, from, to, once, serve = std::move(serve)]() mutable {
    serve([this, from, to, once](absl::StatusOr<v1::WeightsResponse> answer) {
      Carry(to, from, [once, answer = std::move(answer)]() mutable { once(std::move(answer)); });
    });
  });
}

}  // namespace ferry::simulation
