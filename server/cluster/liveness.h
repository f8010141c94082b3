#pragma once

#include <functional>
#include <map>
#include <string>

#include "core/mutex.h"
#include "server/cluster/peer_control.h"
#include "server/runtime/event_loop.h"
#include "server/runtime/ids.h"

namespace ferry::server {

// Notices lost daemons, by keeping a call open to each one that matters. A killed daemon's
// connection resets, which fails the call at once; a frozen one misses `peer_timeout`. A daemon
// that is merely busy still answers, since no kernel runs on the threads involved. Any thread may
// use it.
class Liveness {
 public:
  using OnLost = absl::AnyInvocable<void(const std::string& cause)>;

  // The coordinator's calls to its members double as heartbeats; see mandate.h.
  struct Heartbeats {
    // Another daemon is calling. Returns the term to promise it, or 0.
    std::function<uint64_t(MemberId asker_id)> on_asked;
    // A call that was sent at `asked` has brought a promise.
    std::function<void(const v1::Member&, uint64_t term, EventLoop::Clock::time_point asked)>
        on_promised;
  };

  Liveness(MemberId own_id, absl::Duration peer_timeout, PeerControl& peers, EventLoop& loop,
           Heartbeats heartbeats)
      : own_id_(own_id),
        peer_timeout_(peer_timeout),
        peers_(peers),
        loop_(loop),
        heartbeats_(std::move(heartbeats)) {}

  // Calls `on_lost` at most once, perhaps before it returns, and perhaps just after Unwatch().
  // `watcher` is any number that is the caller's alone.
  void Watch(const v1::Member& member, uint64_t watcher, OnLost on_lost);
  // Like Watch(), but also tells a dead member from one that may return with its memory intact.
  struct Loss {
    std::string cause;
    bool fell_silent = false;  // Timed out, so the member may only be frozen or cut off.
  };
  using OnLoss = absl::AnyInvocable<void(const Loss&)>;
  void WatchClosely(const v1::Member& member, uint64_t watcher, OnLoss on_loss);
  void Unwatch(MemberId member_id, uint64_t watcher);

  // Whether `member` answers at its address right now.
  void Probe(const v1::Member& member, Done done) {
    Ask(member, absl::ZeroDuration(), std::move(done));
  }

  // Serves another daemon's Watch() or Probe().
  void Answer(const v1::PeerRequest::Watch& request, PeerReply reply);

  // Stops watching, and tells those who watch us that we have gone.
  void Stop();

 private:
  void Ask(const v1::Member& member, absl::Duration hold, Done done);
  void Poll(const v1::Member& member);

  const MemberId own_id_;
  const absl::Duration peer_timeout_;
  PeerControl& peers_;
  EventLoop& loop_;
  const Heartbeats heartbeats_;

  Mutex mutex_;
  // By member, then by watcher. A member is here for as long as a call to it is open.
  std::map<MemberId, std::map<uint64_t, OnLoss>> watched_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, PeerReply> held_ ABSL_GUARDED_BY(mutex_);
  uint64_t held_count_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
