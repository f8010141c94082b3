#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <string>

#include "core/mutex.h"
#include "server/cluster/directory.h"
#include "server/cluster/liveness.h"
#include "server/cluster/mandate.h"

namespace ferry::server {

// How long a new coordinator waits for members to rejoin: five of their retries.
inline constexpr absl::Duration kSettlingTime = absl::Milliseconds(500);

// The answer to a Join for a term that this daemon does not lead.
v1::PeerResponse TermEndedResponse();

// The coordinator for one term: its members and its directory of groups. It starts empty, and the
// members tell it what they have. Without etcd, a term lasts as long as the daemon. Thread-safe.
class Coordinator : public std::enable_shared_from_this<Coordinator> {
 public:
  using Origin = v1::PeerRequest::Origin;
  struct Options {
    v1::Term term;
    v1::Member self;
    Origin origin;
    absl::Duration peer_timeout;
    v1::Term previous_term;  // Its leader was lost, or has resigned.
  };

  Coordinator(Options options, PeerControl& peers, Liveness& liveness, EventLoop& loop);

  const v1::Term& term() const { return options_.term; }
  bool is_elected() const { return term().number() != 0; }
  int64_t member_count();
  int64_t directory_size() { return directory_->size(); }

  // Serves membership and directory requests.
  void Serve(const v1::PeerRequest& request, PeerReply reply);
  // A member has had another coordinator at this address, so others may be about to rejoin.
  void NoteRestart() { has_predecessor_ = true; }

  // Unavailable once the term has ended, and while another daemon may have taken over.
  absl::Status CheckMandate();
  void UpdateMandate(absl::FunctionRef<void(Mandate&)> change);
  // Wraps a reply, so that no answer gets out while CheckMandate() fails.
  template <typename Response>
  Reply<Response> WithMandate(Reply<Response> reply) {
    return [self = shared_from_this(),
            reply = std::move(reply)](absl::StatusOr<Response> answer) mutable {
      const absl::Status mandate = self->CheckMandate();
      mandate.ok() ? reply(std::move(answer)) : reply(mandate);
    };
  }

  // Tells a few of the daemons at lost members' addresses of this term, and others the next time.
  void InviteLostMembers();

  // Ends the term, and fails every call that waits.
  void Stop();

 private:
  struct Admitted {
    v1::Member member;
    Origin origin;
    uint64_t admission_id = 0;
    PeerReply held_join;
    EventLoop::Timer end_of_hold;
  };
  struct Lost {
    v1::Member member;
    std::string cause;
    EventLoop::Clock::time_point time;
  };

  void Join(const v1::PeerRequest& request, PeerReply reply);
  void ClaimSlot(const v1::PeerRequest& request, PeerReply reply);
  void Admit(const v1::Member& member, const Origin& origin, Done done);
  void Enrol(const v1::Member& member, const Origin& origin);
  void Remove(const v1::Member& member, const Liveness::Loss& loss);
  v1::PeerResponse ListMembers();

  absl::Status CheckNetworks(const v1::Member& member, const Origin& origin)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::PeerResponse AdmissionOf(MemberId member_id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AnswerHeldJoin(MemberId member_id, absl::StatusOr<v1::PeerResponse> answer, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  PeerControl& peers_;
  Liveness& liveness_;
  EventLoop& loop_;
  const uint64_t watcher_id_;
  const std::shared_ptr<Directory> directory_;
  const EventLoop::Clock::time_point started_ = EventLoop::Clock::now();
  std::atomic<bool> has_predecessor_;

  Mutex mutex_;
  Mandate mandate_ ABSL_GUARDED_BY(mutex_);
  std::map<MemberId, Admitted> members_ ABSL_GUARDED_BY(mutex_);  // Without this daemon.
  std::deque<Lost> lost_ ABSL_GUARDED_BY(mutex_);                 // The last few.
  std::deque<std::string> to_invite_ ABSL_GUARDED_BY(mutex_);     // Addresses, in turn.
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
