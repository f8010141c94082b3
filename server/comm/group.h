#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/mutex.h"
#include "proto/node.pb.h"
#include "server/comm/agreement.h"
#include "server/comm/communicator.h"
#include "server/comm/epoch_peers.h"
#include "server/comm/group_services.h"
#include "server/comm/p2p_matcher.h"
#include "server/comm/placement.h"
#include "server/comm/shared_results.h"
#include "server/runtime/deferred.h"
#include "server/runtime/ids.h"

namespace ferry::server {

// One epoch of a group, on one node. `index` is a rank's position in Placement::local_ranks(). Each
// rank numbers its calls; the calls that share a number are a *round*. Rounds run one at a time, in
// order: once all local ranks have arrived, the nodes agree, and the communicator moves the bytes.
//
// An epoch ends in one of two ways. An abort closes the links at once. When a rank merely leaves,
// the rounds that it finished still finish elsewhere, and one last agreement releases any node that
// has started another. The links then stay for the other ranks' sends, until all have left and the
// nodes have said farewell: closing sooner could discard bytes that a slower node has yet to read.
//
// Any thread may call any method. None blocks, and callbacks run outside the lock.
class Group : public std::enable_shared_from_this<Group> {
 public:
  // `on_closed` runs when the epoch has ended and its links have gone.
  Group(const GroupServices& services, v1::Epoch epoch, Placement placement,
        absl::AnyInvocable<void()> on_closed);

  // Connects to the epoch's other nodes.
  void Start(absl::Duration timeout, Done on_ready);

  const v1::Epoch& epoch() const { return peers_.epoch(); }
  EpochId epoch_id() const { return EpochId{epoch().id()}; }
  const Placement& placement() const { return placement_; }
  const std::string& name() const { return name_; }
  P2pMatcher& matcher() { return *matcher_; }
  AddressExchange& addresses() { return addresses_; }
  SharedResults& shared_results() { return shared_results_; }
  v1::NodeStatus::Group Describe();
  bool has_ended();

  // Numbers a rank's next call, or gives the error that ended the epoch. Each number must be
  // followed by Arrive() or by Interrupt().
  absl::StatusOr<uint64_t> NextSequence(int index);
  // Whether another local rank has already made the call that this rank will make next.
  bool IsAwaited(int index);

  // `done` is null for a refusal, since its rank does not wait for the others.
  void Arrive(int index, uint64_t sequence, CallSignature signature, RankBuffers buffers,
              Done done);

  // A call was cancelled or missed its deadline. Unless its round has finished, the epoch is
  // aborted.
  void Interrupt(int index, uint64_t sequence, const absl::Status& reason);

  // `cause` completes "rank 3 has left: ". Only a rank's first call counts.
  void Leave(int index, absl::string_view cause);

  // Ends the epoch for a reason that arose here, and tells the other nodes.
  void End(const Ending& ending);

  // Ends the epoch because another node announced its end.
  void HearEnd(const Ending& ending);
  // HearEnd() for each, and passes them on. Returns false if the epoch has closed on this node.
  bool HearLeaves(const LeaveRelay::Leaves& leaves);
  // If the epoch has ended, reports that again, for a coordinator that has lost its state.
  void RepeatEnd();

  // The local ranks that have not arrived at a round.
  std::vector<int> LateRanks(uint64_t sequence);

 private:
  // The first call of a round.
  struct Opening {
    std::optional<Collective::Kind> kind;  // Unless it was refused.
    EventLoop::Clock::time_point time;
  };
  struct Round {
    Opening opening;
    std::vector<CallSignature> signatures;
    std::vector<RankBuffers> buffers;
    std::vector<Done> callers;
    std::vector<bool> arrived;
    size_t arrived_count = 0;
  };
  struct RankProgress {
    uint64_t next_sequence = 0;
    int64_t unfinished = 0;
    bool has_left = false;
  };

  std::function<void(absl::Status)> Aborter();
  absl::StatusOr<std::shared_ptr<Transport>> OpenBackends();
  void Link(Done on_ready);
  std::shared_ptr<Transport> links();
  void Advance();
  void Run(uint64_t sequence, Round round);
  void RunInline(uint64_t sequence, Round round, absl::Span<const absl::string_view> payloads,
                 Done done);
  void Finish(std::vector<Done> callers, const absl::Status& outcome);
  void EndRounds(std::vector<Done> callers, const absl::Status& symptom);
  void CloseIfUnused();
  void Close();
  absl::Status AwaitCause(const absl::Status& symptom);
  void BlameLateRanks(const absl::Status& reason);

  bool Adopt(Ending ending, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Answer(std::vector<Done>& callers, const absl::Status& outcome, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartClosingWatchdog() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool HasEnded(uint64_t sequence) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return ending_ && ending_->Covers(sequence);
  }
  bool IsAborted() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return ending_ && !ending_->from_sequence;
  }

  const GroupServices& services_;
  const Placement placement_;
  EpochPeers peers_;
  AddressExchange addresses_;
  const std::string name_;
  const std::shared_ptr<P2pMatcher> matcher_;
  SharedResults shared_results_;
  std::stop_source abort_;
  absl::AnyInvocable<void()> on_closed_;
  // Used only by whoever set `busy_`.
  std::map<Backend, std::unique_ptr<Communicator>> communicators_;
  std::unique_ptr<Communicator> for_inline_;
  AgreementBuffers agreement_buffers_;

  Mutex mutex_;
  std::condition_variable ended_;
  std::shared_ptr<Transport> transport_ ABSL_GUARDED_BY(mutex_);
  std::vector<RankProgress> progress_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Round> rounds_ ABSL_GUARDED_BY(mutex_);  // Not yet started.
  uint64_t current_ ABSL_GUARDED_BY(mutex_) = 0;  // The first round that has not finished.
  // Linking, running `current_`, or past the last round.
  bool busy_ ABSL_GUARDED_BY(mutex_) = true;
  // The opening of `current_`, once all local ranks have arrived.
  std::optional<Opening> running_ ABSL_GUARDED_BY(mutex_);
  bool ready_ ABSL_GUARDED_BY(mutex_) = false;
  bool advancing_ ABSL_GUARDED_BY(mutex_) = false;
  bool rounds_over_ ABSL_GUARDED_BY(mutex_) = false;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  size_t left_count_ ABSL_GUARDED_BY(mutex_) = 0;  // Local ranks that have left.
  std::optional<Ending> ending_ ABSL_GUARDED_BY(mutex_);
  absl::Status own_cause_ ABSL_GUARDED_BY(mutex_);  // The first local cause of an end.
  // The last round with a call that has missed its deadline.
  std::optional<uint64_t> expired_ ABSL_GUARDED_BY(mutex_);
  // Bounds linking and closing, which no task's deadline covers.
  EventLoop::Timer watchdog_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
