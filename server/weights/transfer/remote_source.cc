#include <algorithm>

#include "core/os/secret.h"
#include "core/wire.h"
#include "kernels/checksum/checksum.h"
#include "server/runtime/log.h"
#include "server/runtime/wait_group.h"
#include "server/weights/transfer/node_source.h"

namespace ferry::server {
namespace {

// A holder that closes the link says why in its answer, which may come a little later.
constexpr absl::Duration kPatienceForReason = absl::Milliseconds(500);

using Answer = Future<absl::StatusOr<v1::WeightsResponse>>;

class RemoteSource : public NodeSource {
 public:
  RemoteSource(const SourceServices& services, const v1::Member& holder,
               const v1::SessionRequest::Pin& pin)
      : services_(services), holder_(holder), timeout_(*FromProto(pin.timeout())) {
    v1::WeightsRequest request;
    request.mutable_session()->set_session_id(id_);
    // The session is closed once the pin has been answered, and this source has gone.
    const WaitGroup closing([&peers = services.peers, holder, request,
                             cached_spec_id = cached_spec_id_](const absl::Status&) mutable {
      request.mutable_session()->mutable_close()->set_cached_spec_id(*cached_spec_id);
      peers.Call(holder, request, peers.cluster().peer_timeout(), [](const auto&) {});
    });
    close_ = closing.Part();
    *request.mutable_session()->mutable_pin() = pin;
    services.peers.Call(holder, std::move(request), cluster().peer_timeout(),
                        [pinned = pinned_, part = closing.Part()](
                            absl::StatusOr<v1::WeightsResponse> answer) mutable {
                          pinned.Set(std::move(answer));
                          part(absl::OkStatus());
                        });
    cluster().liveness().Watch(holder, id_, [lost = lost_](const std::string& cause) {
      lost.Set(absl::UnavailableError("it was lost: " + cause));
    });
  }

  ~RemoteSource() override {
    cluster().liveness().Unwatch(IdOf(holder_), id_);
    close_(absl::OkStatus());
    for (Link& link : links_) {
      if (link.transport != nullptr && are_links_drained_) {
        services_.link_pool.Put(holder_.id(), std::move(link));
      } else {
        services_.link_pool.Close(std::move(link));
      }
    }
  }

  void OnCached(uint64_t spec_id) override { *cached_spec_id_ = spec_id; }

  absl::Status AwaitPinned(const std::stop_token& stop) override {
    return WhileAlive(stop, [](const std::stop_token&) { return absl::OkStatus(); });
  }

  bool ExpectsDeltas(const std::stop_token& stop) override {
    const absl::StatusOr<v1::WeightsResponse> answer = pinned_.Await(stop);
    return answer.ok() && answer->expects_deltas();
  }

  absl::StatusOr<std::vector<float>> Measure(const SourcePlan& source_plan,
                                             const std::stop_token& stop) override {
    std::vector<float> magnitudes;
    FERRY_RETURN_IF_ERROR(WhileAlive(stop, [&](const std::stop_token& ended) -> absl::Status {
      v1::SessionRequest request;
      request.mutable_measure()->set_read_request(source_plan.serialized_request);
      FERRY_ASSIGN_OR_RETURN(const auto response, Start(request, timeout_).Await(ended));
      magnitudes.assign(response.magnitudes().begin(), response.magnitudes().end());
      if (std::ssize(magnitudes) == source_plan.read_request.scale_count &&
          ChecksumOfValues<float>(magnitudes) == response.magnitudes_checksum()) {
        return absl::OkStatus();
      }
      return absl::DataLossError("its scales did not arrive as they were sent; check the network");
    }));
    return magnitudes;
  }

  absl::Status Deliver(const SourcePlan& source_plan, const Delivery& delivery,
                       const std::stop_token& stop) override {
    const absl::Status pulled = WhileAlive(stop, [&](const std::stop_token& ended) -> absl::Status {
      FERRY_ASSIGN_OR_RETURN(
          const auto failed,
          Pull(source_plan, delivery, delivery.only_parcels.value_or(std::vector<uint32_t>()),
               delivery.base != nullptr, ended));
      if (failed.empty()) return absl::OkStatus();
      // The base may have been damaged or incomplete, or the trainer has reused a spilled shard.
      LogInfo("asking node %s for %d parcels again", Quote(holder_.name()), failed.size());
      return Pull(source_plan, delivery, failed, /*takes_deltas=*/false, ended).status();
    });
    are_links_drained_ &= pulled.ok();
    return pulled;
  }

 private:
  Cluster& cluster() const { return services_.peers.cluster(); }

  Answer Start(v1::SessionRequest request, absl::Duration timeout) const {
    request.set_session_id(id_);
    v1::WeightsRequest whole;
    *whole.mutable_session() = std::move(request);
    const Answer answer;
    services_.peers.Call(holder_, std::move(whole), timeout, answer.Setter());
    return answer;
  }

  // Runs `work` once the shards are pinned, and stops it if the holder is lost. A peer that dies in
  // the middle of a message wakes none of Gloo's waiters.
  absl::Status WhileAlive(const std::stop_token& stop,
                          absl::FunctionRef<absl::Status(const std::stop_token&)> work) const {
    std::stop_source finished;
    const absl::Status status =
        RunTogether(services_.blocking, 2, stop, [&](int part, const std::stop_token& ended) {
          if (part == 1) {
            const absl::Status loss = lost_.Await(finished.get_token());
            return absl::IsCancelled(loss) ? absl::OkStatus() : loss;
          }
          absl::Status worked = pinned_.Await(ended).status();
          if (worked.ok()) worked = work(ended);
          finished.request_stop();
          return worked;
        });
    // The transport's errors blame an end of the link, which is no rank.
    return Annotate(WithReason({status.code(), status.message()}, ReasonOf(status)),
                    "node " + Quote(holder_.name()));
  }

  absl::Status EnsureLink(int lane, const std::stop_token& stop) {
    if (links_[lane].transport != nullptr) return absl::OkStatus();
    const auto ask = [&](v1::SessionRequest::Link link) {
      link.set_lane(lane);
      v1::SessionRequest request;
      *request.mutable_link() = std::move(link);
      return Start(request, timeout_).Await(stop);  // Answered once this reader's turn has come.
    };
    FERRY_ASSIGN_OR_RETURN(
        links_[lane],
        services_.link_pool.Dial(IdOf(holder_), id_, cluster().peer_timeout(), stop, ask));
    return absl::OkStatus();
  }

  // Pulls the parcels in `only`, or else all. Returns those that must be sent again.
  absl::StatusOr<std::vector<uint32_t>> Pull(const SourcePlan& source_plan,
                                             const Delivery& delivery,
                                             const std::vector<uint32_t>& only, bool takes_deltas,
                                             const std::stop_token& stop) {
    const std::vector<ReadRequest::Parcel>& parcels = source_plan.read_request.parcels;
    const size_t count = only.empty() ? parcels.size() : only.size();
    const int lane_count = static_cast<int>(std::min<size_t>(kMaxLanes, count));
    v1::SessionRequest request;
    v1::SessionRequest::Pull& pull = *request.mutable_pull();
    pull.set_read_request(source_plan.serialized_request);
    pull.set_lane_count(lane_count);
    pull.set_has_base(takes_deltas);
    pull.mutable_scales()->Add(delivery.scales.own.begin(), delivery.scales.own.end());
    pull.mutable_base_scales()->Add(delivery.scales.base.begin(), delivery.scales.base.end());
    pull.mutable_only_parcels()->Add(only.begin(), only.end());
    const Encoding encoding = Encoding::Of(pull);
    const Answer sent = Start(std::move(request), timeout_);

    Mutex mutex;
    std::vector<uint32_t> failed;
    const auto receive = [&](int lane, const std::stop_token& ended) -> absl::Status {
      if (lane == lane_count) return sent.Await(ended).status();
      FERRY_RETURN_IF_ERROR(EnsureLink(lane, ended));
      Transport& link = *links_[lane].transport;
      const std::stop_callback abort(ended, [&] { link.Abort(); });
      Unpacker unpacker(source_plan, delivery.copy, delivery.base, delivery.hint);
      for (size_t i = lane; i < count; i += lane_count) {
        const size_t index = only.empty() ? i : only[i];
        std::vector receives = {ReceiveFromHolder(unpacker.inbox())};
        if (const auto body = unpacker.BodyOf(parcels[index], encoding)) {
          receives.push_back(ReceiveFromHolder(*body));
        }
        const absl::Status arrived = link.Transfer(kParcelTag, {}, receives, kNoTimeout);
        if (absl::IsUnavailable(arrived)) Pause(kPatienceForReason, ended).IgnoreError();
        FERRY_RETURN_IF_ERROR(arrived);
        FERRY_ASSIGN_OR_RETURN(const auto decoded, unpacker.Decode(parcels[index], encoding));
        delivery.received_bytes += decoded.received_bytes;
        if (decoded.must_resend) {
          const MutexLock lock(mutex);
          failed.push_back(index);
        } else {
          delivery.on_delivered(parcels[index]);
        }
      }
      return absl::OkStatus();
    };
    FERRY_RETURN_IF_ERROR(RunTogether(services_.blocking, lane_count + 1, stop, receive));
    return failed;
  }

  const SourceServices& services_;
  const v1::Member holder_;
  const absl::Duration timeout_;
  const uint64_t id_ = RandomId();
  const Future<absl::Status> lost_;
  const Answer pinned_;
  Done close_;
  const std::shared_ptr<uint64_t> cached_spec_id_ = std::make_shared<uint64_t>();
  std::array<Link, kMaxLanes> links_;
  bool are_links_drained_ = true;
};

}  // namespace

std::unique_ptr<NodeSource> NewRemoteSource(const SourceServices& services,
                                            const v1::Member& holder,
                                            const v1::SessionRequest::Pin& pin) {
  return std::make_unique<RemoteSource>(services, holder, pin);
}

}  // namespace ferry::server
