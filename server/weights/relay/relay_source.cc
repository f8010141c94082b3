#include "server/weights/relay/relay_source.h"

#include "absl/cleanup/cleanup.h"
#include "core/os/secret.h"
#include "server/weights/relay/block_message.h"
#include "server/weights/relay/lag_watch.h"

namespace ferry::server {
namespace {

using Clock = EventLoop::Clock;

class RelaySession {
 public:
  explicit RelaySession(const RelayPull& pull)
      : pull_(pull), copy_(pull.copy), cluster_(pull.services.peers.cluster()) {}

  absl::Status Run(const std::stop_token& stop) {
    // A peer that dies in the middle of a message wakes none of Gloo's waiters.
    const std::stop_source lost;
    const std::stop_callback pass_on(stop, [&] { lost.request_stop(); });
    const v1::Member& relay = pull_.relay.member();
    cluster_.liveness().Watch(relay, id_, [lost](const std::string&) { lost.request_stop(); });
    const absl::Cleanup unwatch = [&] { cluster_.liveness().Unwatch(IdOf(relay), id_); };

    std::vector<std::string> lanes = DealMissingBlocks();
    std::atomic<size_t> running_count = lanes.size();
    const std::stop_source finished;
    const auto run = [&](size_t lane, const std::stop_token& ended) {
      if (lane == lanes.size()) return WatchForLag(finished.get_token());
      const absl::Status taken = TakeLane(lanes[lane], ended);
      if (--running_count == 0 || !taken.ok()) finished.request_stop();
      return taken;
    };
    if (lanes.empty()) return absl::OkStatus();
    const absl::Status outcome = RunTogether(
        pull_.services.blocking, static_cast<int>(lanes.size()) + 1, lost.get_token(), run);
    if (copy_.missing_bytes() == 0) return absl::OkStatus();
    return lost.stop_requested() ? absl::UnavailableError("it was lost") : outcome;
  }

 private:
  absl::Duration patience() const { return cluster_.peer_timeout() / 2; }

  // Each lane's RelayRequest.wanted.
  std::vector<std::string> DealMissingBlocks() const {
    std::vector<std::string> lanes;
    size_t dealt = 0;
    for (int block = 0; block < copy_.block_count(); ++block) {
      if (copy_.Has(block)) continue;
      if (lanes.size() < kMaxLanes) lanes.emplace_back(copy_.block_count(), 0);
      lanes[dealt++ % kMaxLanes][block] = 1;
    }
    return lanes;
  }

  absl::StatusOr<Link> Dial(const v1::Member& member, v1::RelayRequest request,
                            const std::stop_token& stop) const {
    *request.mutable_reader() = cluster_.self();
    request.set_session_id(RandomId());
    const auto ask = [&](v1::SessionRequest::Link link) {
      v1::WeightsRequest whole;
      *whole.mutable_relay() = request;
      *whole.mutable_relay()->mutable_link() = std::move(link);
      return pull_.services.peers.Ask(member, std::move(whole), stop, patience());
    };
    return pull_.services.link_pool.Dial(IdOf(member), request.session_id(), patience(), stop, ask);
  }

  absl::Status TakeLane(std::string& wanted, const std::stop_token& stop) const {
    v1::RelayRequest request;
    request.set_copy_id(Raw(copy_.identity().copy_id));
    request.set_fill_id(pull_.relay.fill_id());
    request.set_base_id(Raw(pull_.base_id));
    request.set_wanted(wanted);
    FERRY_ASSIGN_OR_RETURN(Link link, Dial(pull_.relay.member(), std::move(request), stop));
    FERRY_RETURN_IF_ERROR(Receive(*link.transport, wanted, stop));
    pull_.services.link_pool.Put(pull_.relay.member().id(), std::move(link));
    return absl::OkStatus();
  }

  absl::Status Receive(Transport& link, std::string& wanted, const std::stop_token& stop) const {
    const std::stop_callback abort(stop, [&] { link.Abort(); });
    BlockMessage message(copy_);
    for (auto left = std::ranges::count(wanted, 1); left > 0;) {
      FERRY_RETURN_IF_ERROR(
          link.Transfer(kParcelTag, {}, {ReceiveFromHolder(message.inbox())}, patience()));
      FERRY_ASSIGN_OR_RETURN(const auto decoded, message.Decode(wanted, pull_.base));
      pull_.received_bytes += decoded.size;
      copy_.hops_from_backlog = decoded.hops;
      left -= decoded.block_count;
    }
    return absl::OkStatus();
  }

  absl::Status WatchForLag(const std::stop_token& finished) const {
    const absl::Duration window = cluster_.peer_timeout() / 4;
    LagWatch watch;
    while (true) {
      const int64_t filled = pull_.copies.filled_bytes(), was_missing = copy_.missing_bytes();
      if (!Pause(window, finished).ok()) return absl::OkStatus();
      const int64_t missing = copy_.missing_bytes();
      const LagWatch::Probe probe =
          watch.WantedProbe({pull_.copies.filled_bytes() - filled, was_missing - missing, missing,
                             copy_.hops_from_backlog});
      if (probe == LagWatch::Probe::kNone) continue;
      const std::optional<v1::Member> parent = FindRelaysParent(window / 4, finished);
      const bool is_of_parent = parent && probe == LagWatch::Probe::kUpstream;
      const std::optional<v1::Member>& upstream = is_of_parent ? parent : pull_.holder;
      if (!upstream) continue;
      const double probed = Probe(*upstream, window / 4, finished) * absl::ToDoubleSeconds(window);
      const int64_t filled_by_then = pull_.copies.filled_bytes();
      if (!Pause(window / 2, finished).ok()) return absl::OkStatus();
      if (watch.IsWorthLeaving(probed, 2 * (pull_.copies.filled_bytes() - filled_by_then))) {
        return {is_of_parent ? absl::StatusCode::kUnavailable : absl::StatusCode::kAborted,
                "it is slower than node " + Quote(upstream->name())};
      }
    }
  }

  // Nullopt for the shards. Asked for each probe, since the relay may have changed its parent.
  std::optional<v1::Member> FindRelaysParent(absl::Duration timeout,
                                             const std::stop_token& stop) const {
    v1::CatalogRequest request;
    request.mutable_look_up_parent()->set_copy_id(Raw(copy_.identity().copy_id));
    request.mutable_look_up_parent()->set_fill_id(pull_.relay.fill_id());
    const absl::StatusOr<v1::WeightsResponse> answer =
        pull_.services.peers.AskCoordinator(ForCatalog(std::move(request)), stop, timeout);
    if (answer.ok() && answer->parent().has_relay()) return answer->parent().relay().member();
    return std::nullopt;
  }

  // The bytes a second that this node receives while it also takes filler from upstream.
  double Probe(const v1::Member& upstream, absl::Duration length,
               const std::stop_token& stop) const {
    v1::RelayRequest request;
    request.set_filler_bytes(static_cast<int>(copy_.block_bytes()));
    std::atomic<int64_t> filler_bytes = 0, filled_bytes = 0;
    const auto take = [&](int lane, const std::stop_token& ended) -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(const Link link, Dial(upstream, request, ended));
      const std::stop_callback abort(ended, [&] { link.transport->Abort(); });
      std::vector<std::byte> room(request.filler_bytes());
      const int64_t filled_before = pull_.copies.filled_bytes();
      const Instant end = Clock::now() + absl::ToChronoNanoseconds(length);
      while (Clock::now() < end &&
             link.transport
                 ->Transfer(kParcelTag, {}, {ReceiveFromHolder(absl::MakeSpan(room))},
                            absl::FromChrono(end - Clock::now()))
                 .ok()) {
        filler_bytes += std::ssize(room);
      }
      if (lane == 0) filled_bytes = pull_.copies.filled_bytes() - filled_before;
      return absl::OkStatus();
    };
    if (!RunTogether(pull_.services.blocking, kMaxLanes, stop, take).ok()) return 0;
    return static_cast<double>(filler_bytes + filled_bytes) / absl::ToDoubleSeconds(length);
  }

  const RelayPull& pull_;
  RelayedCopy& copy_;
  Cluster& cluster_;
  const uint64_t id_ = RandomId();
};

}  // namespace

absl::Status TakeFromRelay(const RelayPull& pull, const std::stop_token& stop) {
  pull.copy.NoteFeed({pull.relay.member().name()}, /*is_from_relay=*/true);
  const absl::Status taken = RelaySession(pull).Run(stop);
  if (!absl::IsDataLoss(taken) || pull.base == nullptr) return taken;
  // The two bases may differ, or one may be damaged.
  RelayPull in_full = pull;
  in_full.base_id = {};
  in_full.base = nullptr;
  return RelaySession(in_full).Run(stop);
}

}  // namespace ferry::server
