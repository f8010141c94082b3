#include "server/comm/host_communicator.h"

#include <algorithm>
#include <cstring>
#include <future>

#include "core/limits.h"

namespace ferry::server {
namespace {

// Up to this size of result, the number of messages matters more than an extra copy.
constexpr int64_t kLargestLogStepResult = 256 * kKiB;

// One all_gather on one node.
struct Gather {
  // Copies rank `rank`'s block to each local output that is not where it already lies.
  CopyKernel::Source Spread(int rank, const std::byte* from) const {
    CopyKernel::Source source = {.from = from};
    for (const RankBuffers& local : buffers) {
      if (local.outputs[rank] != from) source.to.push_back(local.outputs[rank]);
    }
    return source;
  }

  CopyKernel SpreadLocalInputs() const {
    CopyKernel kernel = {.size = block_size};
    for (size_t i = 0; i < buffers.size(); ++i) {
      kernel.sources.push_back(Spread(placement.local_ranks()[i], buffers[i].input));
    }
    return kernel;
  }

  const Placement& placement;
  std::vector<RankBuffers> buffers;
  int64_t block_size;
  uint64_t tag;
  std::stop_token stop;
};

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
    if (collective.bytes() == 0) return done(absl::OkStatus());
    const Gather gather = {placement_, std::move(buffers), collective.bytes(), sequence, stop};
    if (placement_.node_count() == 1) {
      return queue_->Launch(gather.SpreadLocalInputs(), stop, std::move(done));
    }
    const bool small = gather.block_size <= kLargestLogStepResult / placement_.size;
    done(small ? GatherInLogSteps(gather) : GatherRoundTheRing(gather));
  }

 private:
  std::future<absl::Status> Launch(CopyKernel kernel, const std::stop_token& stop) {
    std::promise<absl::Status> promise;
    std::future<absl::Status> outcome = promise.get_future();
    queue_->Launch(std::move(kernel), stop,
                   [promise = std::move(promise)](absl::Status status) mutable {
                     promise.set_value(std::move(status));
                   });
    return outcome;
  }

  // Bruck's algorithm, in a buffer that holds the nodes' blocks in ring order from this node on.
  // Each step doubles how many of them are filled.
  absl::Status GatherInLogSteps(const Gather& gather) {
    const int node_count = placement_.node_count();
    std::vector<std::byte> packed(gather.block_size * placement_.size);
    CopyKernel unpack = {.size = gather.block_size};
    std::vector<int64_t> starts = {0};
    for (int distance = 0; distance < node_count; ++distance) {
      for (const int rank : placement_.ranks[placement_.Neighbour(distance)]) {
        unpack.sources.push_back(
            gather.Spread(rank, &packed[unpack.sources.size() * gather.block_size]));
      }
      starts.push_back(std::ssize(unpack.sources) * gather.block_size);
    }
    for (size_t i = 0; i < gather.buffers.size(); ++i) {
      std::memcpy(&packed[i * gather.block_size], gather.buffers[i].input, gather.block_size);
    }
    for (int filled = 1; filled < node_count; filled *= 2) {
      const int count = std::min(filled, node_count - filled);
      FERRY_RETURN_IF_ERROR(transport_->Transfer(
          gather.tag, {{placement_.Neighbour(-filled), packed.data(), starts[count]}},
          {{placement_.Neighbour(filled), &packed[starts[filled]],
            starts[filled + count] - starts[filled]}},
          kNoTimeout));
    }
    return Launch(std::move(unpack), gather.stop).get();
  }

  // Blocks land in the first local rank's outputs, and are passed on from there, while the kernel
  // threads copy them to the other local ranks.
  absl::Status GatherRoundTheRing(const Gather& gather) {
    const std::vector<std::byte*>& landing = gather.buffers[0].outputs;
    std::vector<std::future<absl::Status>> copies;
    copies.push_back(Launch(gather.SpreadLocalInputs(), gather.stop));
    std::vector<Transport::Send> sends;
    for (const RankBuffers& local : gather.buffers) {
      sends.push_back({placement_.Neighbour(1), local.input, gather.block_size});
    }

    absl::Status status;
    for (int step = 1; step < placement_.node_count() && status.ok(); ++step) {
      std::vector<Transport::Receive> receives;
      std::vector<Transport::Send> forwards;
      CopyKernel spread = {.size = gather.block_size};
      for (const int rank : placement_.ranks[placement_.Neighbour(-step)]) {
        receives.push_back({placement_.Neighbour(-1), landing[rank], gather.block_size});
        forwards.push_back({placement_.Neighbour(1), landing[rank], gather.block_size});
        spread.sources.push_back(gather.Spread(rank, landing[rank]));
      }
      status = transport_->Transfer(gather.tag, sends, receives, kNoTimeout);
      if (status.ok() && gather.buffers.size() > 1) {
        copies.push_back(Launch(std::move(spread), gather.stop));
      }
      sends = std::move(forwards);
    }
    // After an error too: nothing may write once it has been reported.
    for (std::future<absl::Status>& copy : copies) status.Update(copy.get());
    return status;
  }

  const Placement placement_;
  const std::unique_ptr<Queue> queue_;
  const std::shared_ptr<Transport> transport_;
};

}  // namespace

std::unique_ptr<Communicator> NewHostCommunicator(Placement placement, std::unique_ptr<Queue> queue,
                                                  std::shared_ptr<Transport> transport) {
  return std::make_unique<HostCommunicator>(std::move(placement), std::move(queue),
                                            std::move(transport));
}

}  // namespace ferry::server
