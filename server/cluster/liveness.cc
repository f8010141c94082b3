#include "server/cluster/liveness.h"

#include "core/wire.h"
#include "server/runtime/deferred.h"

namespace ferry::server {
namespace {

absl::Status StoppedError() { return absl::UnavailableError("it shut down"); }

}  // namespace

void Liveness::Watch(const v1::Member& member, uint64_t watcher, OnLost on_lost) {
  WatchClosely(member, watcher,
               [on_lost = std::move(on_lost)](const Loss& loss) mutable { on_lost(loss.cause); });
}

void Liveness::WatchClosely(const v1::Member& member, uint64_t watcher, OnLoss on_loss) {
  Deferred after;
  const MutexLock lock(mutex_);
  if (stopped_) return;
  if (!watched_.contains(IdOf(member))) after.Add([&] { Poll(member); });
  watched_[IdOf(member)][watcher] = std::move(on_loss);
}

void Liveness::Unwatch(MemberId member_id, uint64_t watcher) {
  const MutexLock lock(mutex_);
  if (const auto found = watched_.find(member_id); found != watched_.end()) {
    found->second.erase(watcher);
  }
}

void Liveness::Ask(const v1::Member& member, absl::Duration hold, Done done) {
  v1::PeerRequest request;
  request.mutable_watch()->set_member_id(member.id());
  request.mutable_watch()->set_asker_id(Raw(own_id_));
  *request.mutable_watch()->mutable_hold() = ToProto(hold);
  peers_.Call(member.address(), std::move(request), peer_timeout_,
              [this, member, asked = EventLoop::Clock::now(),
               done = std::move(done)](const absl::StatusOr<v1::PeerResponse>& response) mutable {
                if (response.ok() && response->promised_term() != 0) {
                  heartbeats_.on_promised(member, response->promised_term(), asked);
                }
                done(response.status());
              });
}

void Liveness::Poll(const v1::Member& member) {
  Ask(member, peer_timeout_ / 4,
      [this, member, start = EventLoop::Clock::now()](const absl::Status& status) {
        const absl::Duration took = absl::FromChrono(EventLoop::Clock::now() - start);
        // A call that ends long after its deadline means that this process was frozen, not the
        // peer.
        const bool may_live = status.ok() || took > peer_timeout_ * 1.25;
        Deferred after;
        const MutexLock lock(mutex_);
        if (stopped_) return;
        auto& watchers = watched_.at(IdOf(member));
        if (may_live && !watchers.empty()) return after.Add([this, member] { Poll(member); });
        const Loss loss = {std::string(status.message()), took > peer_timeout_ * 0.75};
        for (auto& [watcher, on_loss] : watchers) after.Reply(std::move(on_loss), loss);
        watched_.erase(IdOf(member));
      });
}

void Liveness::Answer(const v1::PeerRequest::Watch& request, PeerReply reply) {
  const absl::StatusOr<absl::Duration> hold = FromProto(request.hold());
  if (!hold.ok()) return reply(hold.status());
  if (MemberId{request.member_id()} != own_id_) {
    return reply(absl::NotFoundError("another daemon now listens at that address"));
  }
  v1::PeerResponse response;
  response.set_promised_term(heartbeats_.on_asked(MemberId{request.asker_id()}));

  Deferred after;
  const MutexLock lock(mutex_);
  if (stopped_) return after.Reply(std::move(reply), StoppedError());
  held_[++held_count_] = std::move(reply);
  loop_.After(*hold, [this, id = held_count_, response = std::move(response)] {
    MutexLock relock(mutex_);
    const auto held = held_.extract(id);
    relock.unlock();
    if (held) held.mapped()(response);
  });
}

void Liveness::Stop() {
  Deferred after;
  const MutexLock lock(mutex_);
  stopped_ = true;
  watched_.clear();
  for (auto& [id, reply] : held_) after.Reply(std::move(reply), StoppedError());
  held_.clear();
}

}  // namespace ferry::server
