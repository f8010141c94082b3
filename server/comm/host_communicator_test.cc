// More nodes, and more placements, than real daemons could cover quickly.
#include "server/comm/host_communicator.h"

#include <future>

#include "server/comm/agreement.h"
#include "server/device/cpu/cpu_device.h"
#include "server/transport/memory_transport.h"
#include "tests/harness/bytes.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

Placement RandomPlacement(int node_count, std::mt19937& random) {
  Placement placement = {.ranks = std::vector<std::vector<int>>(node_count),
                         .size = node_count + static_cast<int>(random() % 6)};
  std::vector<int> node_of(placement.size);
  for (int i = 0; i < placement.size; ++i) {
    node_of[i] = i < node_count ? i : static_cast<int>(random() % node_count);
  }
  std::shuffle(node_of.begin(), node_of.end(), random);
  for (int rank = 0; rank < placement.size; ++rank) placement.ranks[node_of[rank]].push_back(rank);
  return placement;
}

template <typename Work>
void OnEveryNode(Placement placement, Work work) {
  const TransportFactory factory = MemoryTransportFactory();
  std::vector<std::jthread> threads;
  for (placement.self = 0; placement.self < placement.node_count(); ++placement.self) {
    threads.emplace_back(work, placement, Must(factory(placement.self, placement.node_count())));
  }
}

TEST(HostCommunicatorTest, GathersOverAnyPlacementByBothAlgorithms) {
  ThreadPool threads(2);
  const auto device = NewCpuDevice(threads);
  std::mt19937 random(13);
  for (int trial = 0; trial < 54; ++trial) {
    const Placement everywhere = RandomPlacement(1 + trial / 6, random);
    const int64_t size = trial % 2 == 0 ? 13 : 270'001;
    const Bytes all = RandomBytes(size * everywhere.size, trial);
    OnEveryNode(everywhere, [&](const Placement& placement,
                                const std::shared_ptr<Transport>& transport) {
      std::vector<Bytes> results(placement.local_ranks().size(), Bytes(all.size()));
      std::vector<RankBuffers> buffers;
      for (const int rank : placement.local_ranks()) {
        RankBuffers local = {.input = &all[rank * size]};
        for (int from = 0; from < placement.size; ++from) {
          local.outputs.push_back(&results[buffers.size()][from * size]);
        }
        buffers.push_back(local);
      }
      std::promise<absl::Status> promise;
      auto outcome = promise.get_future();
      const auto communicator = NewHostCommunicator(placement, Must(device->NewQueue()), transport);
      communicator->Start({Collective::Kind::kAllGather, DType::kUInt8, {size}}, 0, buffers, {},
                          [promise = std::move(promise)](absl::Status status) mutable {
                            promise.set_value(status);
                          });
      EXPECT_OK(outcome.get());
      for (const Bytes& result : results) EXPECT_TRUE(SameBytes(result, all)) << "trial " << trial;
    });
  }
}

TEST(AgreementTest, EveryNodeHearsOfOneDissenterWhereverItIs) {
  const Collective usual = {Collective::Kind::kAllGather, DType::kInt8, Shape(16, 1)};
  Collective odd = usual;
  odd.shape.back() = 2;
  std::mt19937 random(14);
  for (int node_count = 3; node_count <= 9; ++node_count) {
    OnEveryNode(RandomPlacement(node_count, random),
                [&](const Placement& placement, const std::shared_ptr<Transport>& transport) {
                  for (int dissenter = 0; dissenter <= placement.size; ++dissenter) {
                    std::vector<Vote> votes;
                    for (const int rank : placement.local_ranks()) {
                      votes.emplace_back(rank == dissenter ? odd : usual);
                    }
                    const Verdict verdict =
                        Must(Agree(placement, transport.get(), dissenter, votes));
                    EXPECT_FALSE(verdict.closing);
                    if (dissenter == placement.size) {
                      EXPECT_OK(verdict.mismatch);
                    } else {
                      EXPECT_THAT(verdict.mismatch, IsMismatch({dissenter}, "1,2])"));
                    }
                  }
                  const std::vector<Vote> votes(
                      placement.self == 1 ? 0 : placement.local_ranks().size(), usual);
                  EXPECT_TRUE(Must(Agree(placement, transport.get(), 99, votes)).closing);
                });
  }
}

}  // namespace
}  // namespace ferry::server
