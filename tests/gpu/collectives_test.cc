// Every collective on GPUs. The values are small integers, so that any order of summing is exact.
#include <cmath>
#include <complex>

#include "tests/harness/float_oracle.h"
#include "tests/harness/gpu_job.h"

namespace ferry {
namespace {

using enum DType;
using Row = std::vector<int32_t>;
using testing::Each;
using testing::ElementsAre;

const CollectiveOptions kAsync = {.sync_op = false};

class GpuCollectiveTest : public testing::TestWithParam<std::tuple<std::string, bool>> {
 protected:
  // A daemon's tensor, or an array of the rank's own.
  Operand Put(int rank, const Bytes& bytes, DType dtype) const {
    if (!std::get<bool>(GetParam()) || bytes.empty())
      return Upload(job_.ranks[rank].client, bytes, dtype);
    return job_.ranks[rank].Own(bytes, dtype);
  }
  Operand Put(int rank, const Row& row) const { return Put(rank, BytesOf(row), kInt32); }
  Operand Blank(int rank, int count) const { return Put(rank, Row(count, -1)); }
  Row Get(int rank, const Operand& operand) const {
    return ValuesOf<int32_t>(job_.ranks[rank].Read(operand));
  }
  Row Get(int rank, const std::vector<Operand>& parts) const {
    Row all;
    for (const Operand& part : parts) std::ranges::copy(Get(rank, part), std::back_inserter(all));
    return all;
  }

  // Each rank holds 1, 2, 3 times 10^rank. `call` gives the rank's result.
  std::vector<Row> Run(const std::function<Row(int rank, const Group&, const Operand& own)>& call) {
    return job_.OnEach([&](int rank) {
      const auto unit = static_cast<int32_t>(std::pow(10, rank));
      return call(rank, job_.groups[rank], Put(rank, {unit, 2 * unit, 3 * unit}));
    });
  }

  std::vector<Bytes> AllReduce(DType dtype, Reduction reduction, const std::vector<Bytes>& inputs) {
    return job_.OnEach([&](int rank) {
      const Operand own = Put(rank, inputs[rank], dtype);
      Must(job_.groups[rank].AllReduce(own, reduction));
      return job_.ranks[rank].Read(own);
    });
  }

  const std::string backend_ = std::get<std::string>(GetParam());
  GpuJob job_{SharedCluster(), PlaceRanks({1, 0, 1}, backend_).value(), backend_};
};
INSTANTIATE_TEST_SUITE_P(, GpuCollectiveTest,
                         testing::Combine(testing::ValuesIn(TestBackends()), testing::Bool()),
                         [](const auto& info) {
                           return std::get<0>(info.param) +
                                  (std::get<1>(info.param) ? "_arrays" : "");
                         });

Parts Whole(const Operand& operand) { return {operand, {}}; }

TEST_P(GpuCollectiveTest, EachCollective) {
  const Row all = {1, 2, 3, 10, 20, 30, 100, 200, 300};
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                const Operand out = Blank(rank, 9);
                Must(group.AllGather(Whole(out), own, {.use_calc_stream = true}));
                return Get(rank, out);
              }),
              Each(all));
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                const Tensor stacked = Must(group.AllGatherShared(own)).tensor;
                EXPECT_EQ(stacked.device(), job_.ranks[rank].client.device());
                return Get(rank, stacked);
              }),
              Each(all));
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                Must(Must(group.AllReduce(own, Reduction::kSum, kAsync)).Wait());
                return Get(rank, own);
              }),
              Each(Row{111, 222, 333}));
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                Must(group.Reduce(own, 1));
                return Get(rank, own);
              }),
              ElementsAre(Row{1, 2, 3}, Row{111, 222, 333}, Row{100, 200, 300}));
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                const Operand out = Blank(rank, 1);
                Must(group.ReduceScatter(out, Whole(own)));
                return Get(rank, out);
              }),
              ElementsAre(Row{111}, Row{222}, Row{333}));
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                Must(group.Broadcast(own, 2));
                return Get(rank, own);
              }),
              Each(Row{100, 200, 300}));
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                const Operand out = Blank(rank, 9);
                Must(group.Gather(Whole(out), own, 2));
                return Get(rank, out);
              }),
              ElementsAre(Row(9, -1), Row(9, -1), all));
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                const Operand out = Blank(rank, 1);
                Must(group.Scatter(out, Whole(own), 1));
                return Get(rank, out);
              }),
              ElementsAre(Row{10}, Row{20}, Row{30}));
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                const Operand out = Blank(rank, 3);
                Must(group.AllToAll(Whole(out), Whole(own)));
                return Get(rank, out);
              }),
              ElementsAre(Row{1, 10, 100}, Row{2, 20, 200}, Row{3, 30, 300}));
  for (const bool any_source : {false, true}) {
    EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                  const Operand out = Blank(rank, 3);
                  const Task sending = Must(group.Send(own, (rank + 1) % 3, /*tag=*/7, kAsync));
                  const std::optional<int> source = (rank + 2) % 3;
                  Must(group.Recv(out, any_source ? std::nullopt : source, /*tag=*/7));
                  Must(sending.Wait());
                  return Get(rank, out);
                }),
                ElementsAre(Row{100, 200, 300}, Row{1, 2, 3}, Row{10, 20, 30}));
  }
}

TEST_P(GpuCollectiveTest, PartsThatAreUnevenOrApart) {
  // One rank's list beside the others' single tensors.
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                std::vector<Operand> out = {Blank(rank, 9)};
                if (rank == 1) out = {Blank(rank, 3), Blank(rank, 3), Blank(rank, 3)};
                Must(group.AllGather(rank == 1 ? Parts(out) : Whole(out[0]), own));
                return Get(rank, out);
              }),
              Each(Row{1, 2, 3, 10, 20, 30, 100, 200, 300}));
  EXPECT_THAT(Run([&](int rank, auto& group, auto&) {
                const std::vector<Operand> out = {Blank(rank, 0), Blank(rank, 1), Blank(rank, 2)};
                Must(group.AllGather(out, Put(rank, Row(rank, rank))));
                return Get(rank, out);
              }),
              Each(Row{1, 2, 2}));
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                const Operand out = Blank(rank, rank);
                Must(group.ReduceScatter(out, Parts(own, {0, 1, 2})));
                return Get(rank, out);
              }),
              ElementsAre(Row{}, Row{111}, Row{222, 333}));
  EXPECT_THAT(Run([&](int rank, auto& group, auto& own) {
                const Operand out = Blank(rank, 3 * rank);
                Must(group.AllToAll(Whole(out), Parts(own, {0, 1, 2})));
                return Get(rank, out);
              }),
              ElementsAre(Row{}, Row{1, 10, 100}, Row{2, 3, 20, 30, 200, 300}));
}

Bytes Encode(DType dtype, const std::vector<double>& values) {
  if (dtype == kFloat64) return BytesOf(values);
  if (dtype == kComplex64)
    return BytesOf(std::vector<std::complex<float>>(values.begin(), values.end()));
  if (dtype == kComplex128)
    return BytesOf(std::vector<std::complex<double>>(values.begin(), values.end()));
  Bytes bytes;
  for (const double value : values) {
    const uint64_t code =
        IsIntegral(dtype) ? static_cast<uint64_t>(value) : OracleEncode(dtype, value);
    const auto* first = reinterpret_cast<const std::byte*>(&code);
    bytes.insert(bytes.end(), first, first + SizeOf(dtype));
  }
  return bytes;
}

// Those that NCCL lacks included.
TEST_P(GpuCollectiveTest, EveryReductionOfEveryDType) {
  using enum Reduction;
  const std::map<Reduction, std::vector<double>> expected = {
      {kSum, {6, 3}},    {kProd, {6, 0}},  {kMin, {1, 0}},   {kMax, {3, 2}},
      {kBitAnd, {0, 0}}, {kBitOr, {3, 3}}, {kBitXor, {0, 3}}};
  for (const DType dtype : AllDTypes()) {
    for (const auto& [reduction, result] : expected) {
      if (dtype == kBool || !CheckReduction(reduction, dtype).ok()) continue;
      EXPECT_THAT(AllReduce(dtype, reduction,
                            {Encode(dtype, {1, 2}), Encode(dtype, {3, 0}), Encode(dtype, {2, 1})}),
                  Each(Encode(dtype, result)))
          << NameOf(reduction) << " of " << NameOf(dtype);
    }
    if (!CheckReduction(kAvg, dtype).ok()) continue;
    // NCCL takes a third of each input first. That is exact for these.
    EXPECT_THAT(AllReduce(dtype, kAvg,
                          {Encode(dtype, {3, 0}), Encode(dtype, {6, 3}), Encode(dtype, {3, 6})}),
                Each(Encode(dtype, {4, 3})))
        << "avg of " << NameOf(dtype);
  }
  const std::vector<Bytes> flags = {Encode(kBool, {1, 1, 0}), Encode(kBool, {1, 0, 0}),
                                    Encode(kBool, {1, 1, 0})};
  EXPECT_THAT(AllReduce(kBool, kSum, flags), Each(Encode(kBool, {1, 1, 0})));
  EXPECT_THAT(AllReduce(kBool, kProd, flags), Each(Encode(kBool, {1, 0, 0})));

  const Bytes one = BytesOf<float>({1});
  for (const Bytes& largest : AllReduce(kFloat32, kMax, {one, BytesOf<float>({NAN}), one})) {
    EXPECT_TRUE(std::isnan(ValuesOf<float>(largest)[0]));
  }
}

// Each group has clients of its own, so that nothing but the daemons orders the two.
TEST_P(GpuCollectiveTest, GroupsOnTheSameGpusMayCallInAnyOrder) {
  const GpuJob other(SharedCluster(), PlaceRanks({0, 1, 1}, backend_).value(), backend_);
  const std::vector<Group> second = job_.Join(backend_);
  const auto elsewhere = std::async(std::launch::async, [&] {
    for (int i = 0; i < 20; ++i) other.ExpectUsable(other.groups);
  });
  for (int i = 0; i < 10; ++i) {
    EXPECT_THAT(
        Run([&](int rank, auto& first, auto& own) {
          const std::array groups = {first, second[rank]};
          const std::vector<Operand> values = {own, Put(rank, Row{rank})};
          std::vector<Task> tasks;
          for (const int which : {(rank + i) % 2, (rank + i + 1) % 2}) {
            tasks.push_back(Must(groups[which].AllReduce(values[which], Reduction::kSum, kAsync)));
          }
          for (const Task& task : tasks) Must(task.Wait());
          return Get(rank, values);
        }),
        Each(Row{111, 222, 333, 3}));
  }
}

TEST_P(GpuCollectiveTest, OnlyGlooMixesTheHostAndGpus) {
  const auto outcomes = job_.OnEach([&](int rank) -> absl::StatusOr<Row> {
    const DeviceClient host(job_.ranks[rank].client, "cpu");
    const Operand own = rank == 0 ? Upload(host, Row{0}, kInt32) : Put(rank, Row{rank});
    FERRY_ASSIGN_OR_RETURN(const Group::Shared shared, job_.groups[rank].AllGatherShared(own));
    return Get(rank, shared.tensor);
  });
  for (const absl::StatusOr<Row>& outcome : outcomes) {
    if (backend_ == "gloo") {
      EXPECT_EQ(Must(outcome), (Row{0, 1, 2}));
    } else {
      EXPECT_THAT(
          outcome,
          IsMismatch({0}, "ranks 1-2 called all_gather_shared(int32[1]) on a GPU by " + backend_));
    }
  }
  const auto refusals = job_.OnEach([&](int rank) {
    const Tensor on_host = Guarded(Client(job_.ranks[rank].client), {3}, kInt32);
    return job_.groups[rank].AllGather(on_host, Put(rank, Row{rank})).status();
  });
  EXPECT_THAT(refusals, Each(IsInvalid("is on cpu", "put all on one device")));
  job_.ExpectUsable(job_.groups);
}

TEST(NcclTest, TwoRanksOnOneGpuAreToldOfGloo) {
  const GpuJob job(SharedCluster(), {Place::FirstOn(0), Place::FirstOn(0)}, "auto");
  EXPECT_THAT(job.OnEach([&](int rank) {
    const Tensor tensor = Guarded(job.ranks[rank].client, {4}, kInt32);
    const absl::Status status = job.groups[rank].AllReduce(tensor).status();
    EXPECT_TRUE(IsUntouched(tensor));
    Must(job.groups[rank].Barrier());
    return status;
  }),
              Each(IsMismatch({0, 1}, "ranks 0-1 share GPU-", "backend gloo")));
  job.ExpectUsable(job.Join("gloo"));
}

TEST(NcclTest, TwoRanksOfOneDaemonOrOfTwo) {
  for (const std::vector<int>& nodes : {std::vector{0, 0}, {0, 1}, {1}}) {
    const GpuJob job(SharedCluster(), PlaceRanks(nodes, "nccl").value(), "nccl");
    job.ExpectUsable(job.groups);
  }
}

TEST(NcclTest, AGroupThatIsClosedRightAfterItsWaitStillFinishes) {
  GpuJob job(SharedCluster(), PlaceRanks({0, 1}, "nccl").value(), "nccl");
  const Bytes sent = RandomBytes(8'000'000, 1);
  const std::vector<Bytes> results = job.OnEach([&](int rank) {
    const Array own = job.ranks[rank].Own(rank == 0 ? sent : Bytes(sent.size()), kUInt8);
    Must(job.groups[rank].Broadcast(own, 0));
    Must(job.groups[rank].Close());
    return job.ranks[rank].Read(own);
  });
  for (const Bytes& result : results) EXPECT_TRUE(SameBytes(result, sent));
}

}  // namespace
}  // namespace ferry
