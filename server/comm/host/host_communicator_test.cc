// More nodes, and more placements, than real daemons could cover quickly.
#include "server/comm/host/host_communicator.h"

#include <future>

#include "core/limits.h"
#include "server/comm/agreement.h"
#include "server/comm/inline_payload.h"
#include "server/device/cpu/cpu_device.h"
#include "server/device/cpu/cpu_queue.h"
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
  std::vector<std::shared_ptr<Transport>> transports;
  std::vector<std::string> addresses;
  for (int node = 0; node < placement.node_count(); ++node) {
    addresses.push_back(
        transports.emplace_back(Must(factory(node, placement.node_count())))->Addresses()[0]);
  }
  std::vector<std::jthread> threads;
  for (placement.self = 0; placement.self < placement.node_count(); ++placement.self) {
    Must(transports[placement.self]->Connect(addresses));
    threads.emplace_back(work, placement, transports[placement.self]);
  }
}

using enum Collective::Kind;
using Numbers = std::vector<uint32_t>;

// One collective, with what its definition says that each rank is left with.
class Trial {
 public:
  Trial(Collective::Kind kind, int size, int count, std::mt19937& random)
      : collective_{kind, DType::kUInt32, {count}, static_cast<int>(random() % size)},
        size_(size),
        inputs_(size),
        expected_(size) {
    if (!collective_.has_root()) collective_.root = 0;
    const bool uneven = !collective_.has_root() && kind != kAllReduce && random() % 2 == 0;
    std::vector<int> lengths(size, count);
    if (uneven) std::ranges::generate(lengths, [&] { return random() % 3 * count / 2; });
    for (int from = 0; from < size; ++from) {
      for (int to = 0; to < InputCount(from); ++to) {
        const int length = lengths[kind == kReduceScatter ? to : (from + to) % size];
        const bool is_absent = (kind == kGather && to != collective_.root) ||
                               (kind == kScatter && from != collective_.root);
        inputs_[from].push_back(
            ValuesOf<uint32_t>(RandomBytes(is_absent ? 0 : int64_t{4} * length, random())));
      }
    }
    for (int rank = 0; rank < size; ++rank) expected_[rank] = Expect(rank);
  }

  const Collective& collective() const { return collective_; }

  // `start(this node's buffers, done)` runs it.
  template <typename Start>
  void RunOn(const Placement& placement, Start start) const {
    std::vector<std::vector<Numbers>> inputs, outputs;
    std::vector<RankBuffers> buffers;
    for (const int rank : placement.local_ranks()) {
      RankBuffers& local = buffers.emplace_back();
      local.inputs = BlocksOf(inputs.emplace_back(inputs_[rank]));
      for (Numbers& output : outputs.emplace_back(expected_[rank])) std::ranges::fill(output, 7);
      local.outputs = IsInPlace(rank) ? local.inputs : BlocksOf(outputs.back());
    }
    std::promise<absl::Status> promise;
    auto outcome = promise.get_future();
    start(buffers, [promise = std::move(promise)](absl::Status status) mutable {
      promise.set_value(status);
    });
    EXPECT_OK(outcome.get());
    for (size_t i = 0; const int rank : placement.local_ranks()) {
      SCOPED_TRACE(absl::StrFormat("%s on rank %d of %d, over %d nodes", collective_.ToString(),
                                   rank, size_, placement.node_count()));
      EXPECT_TRUE(inputs[i] == (IsInPlace(rank) ? expected_ : inputs_)[rank]);
      EXPECT_TRUE(IsInPlace(rank) || outputs[i] == expected_[rank]);
      ++i;
    }
  }

 private:
  static std::vector<Block> BlocksOf(std::vector<Numbers>& parts) {
    std::vector<Block> blocks;
    for (Numbers& part : parts) {
      blocks.emplace_back(reinterpret_cast<std::byte*>(part.data()), 4 * part.size());
    }
    return blocks;
  }

  bool IsInPlace(int rank) const {
    return collective_.kind == kAllReduce ||
           (collective_.kind == kReduce && rank == collective_.root);
  }

  int InputCount(int rank) const {
    const Collective::Kind kind = collective_.kind;
    if (kind == kBroadcast) return rank == collective_.root ? 1 : 0;
    return kind == kAllGather || kind == kAllReduce || kind == kReduce ? 1 : size_;
  }

  std::vector<Numbers> Expect(int rank) const {
    const Collective::Kind kind = collective_.kind;
    if (kind == kBroadcast && rank != collective_.root) return inputs_[collective_.root];
    if (kind == kBroadcast || (kind == kReduce && !IsInPlace(rank))) return {};
    std::vector<Numbers> parts;
    for (const auto& input : inputs_) parts.push_back(input[input.size() == 1 ? 0 : rank]);
    if (!collective_.reduces()) return parts;
    Numbers sum(parts[0].size());
    for (const Numbers& part : parts) std::ranges::transform(sum, part, sum.begin(), std::plus());
    return {sum};
  }

  Collective collective_;
  int size_;
  std::vector<std::vector<Numbers>> inputs_;  // By rank.
  std::vector<std::vector<Numbers>> expected_;
};

TEST(HostCommunicatorTest, RunsEveryCollectiveOverAnyPlacement) {
  ThreadPool threads(2);
  const auto device = NewCpuDevice(threads);
  std::mt19937 random(13);
  for (int round = 0; round < 27; ++round) {
    const Placement everywhere = RandomPlacement(1 + round / 3, random);
    std::vector<Trial> trials;
    for (const Collective::Kind kind : {kAllGather, kAllReduce, kAllToAll, kBroadcast, kGather,
                                        kReduce, kReduceScatter, kScatter}) {
      // The last takes several steps, whatever the algorithm.
      const int longest = everywhere.size <= 4 ? 1'700'001 : 70'001;
      for (const int count : {0, 3, round % 3 == 0 ? longest : 20'001}) {
        trials.emplace_back(kind, everywhere.size, count, random);
      }
    }
    OnEveryNode(everywhere, [&](const Placement& placement,
                                const std::shared_ptr<Transport>& transport) {
      const auto communicator = NewHostCommunicator(placement, Must(device->NewQueue()), transport);
      for (size_t i = 0; i < trials.size(); ++i) {
        trials[i].RunOn(placement, [&](const std::vector<RankBuffers>& buffers, Done done) {
          communicator->Start(trials[i].collective(), i, buffers, {}, std::move(done));
        });
      }
    });
  }
}

TEST(HostCommunicatorTest, AnAbortEndsTheWaitForAnInputThatIsNeverStaged) {
  ThreadPool threads(1);
  const auto device = NewCpuDevice(threads);
  const auto alone =
      NewHostCommunicator(Placement::OnOneNode(1), Must(device->NewQueue()), nullptr);
  std::array<std::byte, 8> own = {};
  int64_t staged_bytes = 7;
  const RankBuffers buffers = {{absl::MakeSpan(own)}, {absl::MakeSpan(own)}, &staged_bytes};
  absl::Status outcome;
  std::jthread caller([&](const std::stop_token& stop) {
    alone->Start({kAllReduce, DType::kInt8, {8}}, 0, {buffers}, stop,
                 [&](absl::Status status) { outcome = std::move(status); });
  });
  caller.request_stop();
  caller.join();
  EXPECT_EQ(outcome.code(), absl::StatusCode::kCancelled);
}

TEST(HostCommunicatorTest, AReductionGoesAsFarAsItsInputsAreStaged) {
  ThreadPool threads(1);
  const auto device = NewCpuDevice(threads);
  const std::stop_source stopped;  // It ends the op at its first wait for more.
  stopped.request_stop();
  OnEveryNode({.ranks = {{0}, {1}}, .size = 2}, [&](const Placement& placement,
                                                    const std::shared_ptr<Transport>& transport) {
    std::vector<std::byte> own(16 * kMiB, std::byte{1});
    int64_t staged_bytes = 12 * kMiB;
    NewHostCommunicator(placement, WithShortKernelsInline(Must(device->NewQueue())), transport)
        ->Start({kAllReduce, DType::kInt8, {std::ssize(own)}}, 0,
                {{{absl::MakeSpan(own)}, {absl::MakeSpan(own)}, &staged_bytes}},
                stopped.get_token(),
                [](const absl::Status& outcome) { EXPECT_TRUE(absl::IsCancelled(outcome)); });
    EXPECT_EQ(own[0], std::byte{2});
    EXPECT_EQ(own[staged_bytes], std::byte{1});
  });
}

TEST(InlinePayloadTest, TwoNodesNeedNoSecondRoundUpToHalfAMebibyte) {
  const Placement placement = {.ranks = {{0}, {1}}, .size = 2};
  for (const int64_t size : {64 * kKiB, 512 * kKiB, 512 * kKiB + 1}) {
    std::vector<std::byte> own(size);
    const RankBuffers buffers = {{absl::MakeSpan(own)}};
    EXPECT_EQ(InlinePayloadOf(placement, {Collective{kAllGather}}, {buffers}).has_value(),
              size <= 512 * kKiB);
  }
}

TEST(InlinePayloadTest, SmallInputsReachEveryNodeDuringAgreement) {
  ThreadPool threads(2);
  const auto device = NewCpuDevice(threads);
  std::mt19937 random(15);
  for (int round = 0; round < 24; ++round) {
    const Placement everywhere = RandomPlacement(2 + round / 3, random);
    std::vector<Trial> trials;
    for (const Collective::Kind kind : {kAllGather, kAllReduce, kBroadcast, kReduce}) {
      for (const int count : {0, 1, 200}) trials.emplace_back(kind, everywhere.size, count, random);
    }
    OnEveryNode(everywhere, [&](const Placement& placement,
                                const std::shared_ptr<Transport>& transport) {
      const auto alone = NewHostCommunicator(Placement::OnOneNode(placement.size),
                                             Must(device->NewQueue()), nullptr);
      AgreementBuffers room;
      for (size_t i = 0; i < trials.size(); ++i) {
        const Collective& collective = trials[i].collective();
        const std::vector<CallSignature> signatures(placement.local_ranks().size(), collective);
        AgreementResult result;
        trials[i].RunOn(placement, [&](const std::vector<RankBuffers>& buffers, Done done) {
          result = Must(Agree(placement, transport.get(), i, signatures, room,
                              InlinePayloadOf(placement, signatures, buffers)));
          ASSERT_EQ(result.payloads.size(), placement.node_count());
          alone->Start(collective, i,
                       Must(UnpackInlinePayloads(placement, collective, buffers, result.payloads)),
                       {}, std::move(done));
        });
      }
      // One node's is too large, so no node may go on from the others'.
      const std::vector<CallSignature> signatures(placement.local_ranks().size(),
                                                  Collective{kAllGather});
      const std::string largest(LargestInlinePayload(placement), 'x');
      const auto payload = placement.self == round % placement.node_count()
                               ? std::nullopt
                               : std::optional(InlinePayload{largest});
      EXPECT_TRUE(
          Must(Agree(placement, transport.get(), 99, signatures, room, payload)).payloads.empty());
    });
  }
}

TEST(InlinePayloadTest, RefusesAPeersInputsOfAnotherLength) {
  const Placement placement = {.ranks = {{0}, {1, 2}}, .size = 3};
  std::array<std::byte, 4> own = {};
  const RankBuffers buffers = {{absl::MakeSpan(own)}, {absl::MakeSpan(own)}};
  for (const int size : {0, 7, 8, 9}) {
    const std::string payload(size, 'x');
    const std::vector<absl::string_view> payloads = {"", payload};
    EXPECT_EQ(UnpackInlinePayloads(placement, {kAllReduce}, {buffers}, payloads).status().code(),
              size == 8 ? absl::StatusCode::kOk : absl::StatusCode::kDataLoss);
  }
}

TEST(AgreementTest, EveryNodeHearsOfOneDissenterWhereverItIs) {
  const Collective usual = {Collective::Kind::kAllGather, DType::kInt8, Shape(16, 1)};
  Collective odd = usual;
  odd.shape.back() = 2;
  std::mt19937 random(14);
  for (int node_count = 3; node_count <= 9; ++node_count) {
    OnEveryNode(
        RandomPlacement(node_count, random),
        [&](const Placement& placement, const std::shared_ptr<Transport>& transport) {
          AgreementBuffers room;
          for (int dissenter = 0; dissenter <= placement.size; ++dissenter) {
            std::vector<CallSignature> signatures;
            for (const int rank : placement.local_ranks()) {
              signatures.emplace_back(rank == dissenter ? odd : usual);
            }
            const AgreementResult result =
                Must(Agree(placement, transport.get(), dissenter, signatures, room));
            EXPECT_FALSE(result.closing);
            if (dissenter == placement.size) {
              EXPECT_OK(result.mismatch);
            } else {
              EXPECT_THAT(result.mismatch, IsMismatch({dissenter}, "1,2])"));
            }
          }
          const std::vector<CallSignature> signatures(
              placement.self == 1 ? 0 : placement.local_ranks().size(), usual);
          EXPECT_TRUE(Must(Agree(placement, transport.get(), 99, signatures, room)).closing);
        });
  }
}

}  // namespace
}  // namespace ferry::server
