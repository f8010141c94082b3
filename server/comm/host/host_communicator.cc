#include "server/comm/host/host_communicator.h"

#include "server/comm/host/algorithms.h"

namespace ferry::server {
namespace {

const HostAlgorithm& AlgorithmFor(Collective::Kind kind) {
  using enum Collective::Kind;
  if (kind == kAllGather || kind == kAllGatherShared) return host::kAllGather;
  if (kind == kAllReduce || kind == kReduce) return host::kReduce;
  if (kind == kReduceScatter) return host::kReduceScatter;
  return kind == kBroadcast ? host::kBroadcast : host::kExchange;
}

class HostCommunicator : public Communicator {
 public:
  HostCommunicator(Placement placement, std::unique_ptr<Queue> queue,
                   std::shared_ptr<Transport> transport)
      : placement_(std::move(placement)),
        queue_(std::move(queue)),
        transport_(std::move(transport)) {}

  void Start(const Collective& collective, uint64_t sequence, std::vector<RankBuffers> buffers,
             std::stop_token stop, Done done) override {
    // The agreement was itself a barrier.
    if (collective.kind == Collective::Kind::kBarrier) return done(absl::OkStatus());
    const HostAlgorithm& algorithm = AlgorithmFor(collective.kind);
    const HostRound round = {collective,      placement_,       std::move(buffers),
                             *queue_,         transport_.get(), scratch_,
                             window_scratch_, sequence,         stop};
    if (placement_.node_count() == 1) {
      if (absl::Status staged = round.AwaitStaged(); !staged.ok()) return done(std::move(staged));
      return queue_->Launch(algorithm.on_one_node(round), stop, std::move(done));
    }
    scratch_.Recycle();
    done(algorithm.across_nodes(round));
  }

 private:
  const Placement placement_;
  const std::unique_ptr<Queue> queue_;
  const std::shared_ptr<Transport> transport_;
  Scratch scratch_;
  std::array<Scratch, 4> window_scratch_;
};

}  // namespace

std::unique_ptr<Communicator> NewHostCommunicator(Placement placement, std::unique_ptr<Queue> queue,
                                                  std::shared_ptr<Transport> transport) {
  return std::make_unique<HostCommunicator>(std::move(placement), std::move(queue),
                                            std::move(transport));
}

}  // namespace ferry::server
