// How groups form, disagree and end. One thread plays all ranks, by asynchronous calls, so that
// each test fixes who arrives when.
#include <future>

#include "tests/conformance/conformance.h"
#include "tests/harness/trainer.h"

namespace ferry {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

const CollectiveOptions kAsync = {.sync_op = false};

struct Setting {
  Access access;
  std::vector<int> nodes;  // By rank.
  std::string backend;
};

std::vector<Setting> AllSettings() {
  std::vector<Setting> settings;
  for (const std::string& backend : TestBackends()) {
    settings.push_back({Access::kLocal, {0, 0, 0}, backend});
    settings.push_back({Access::kRemote, {2, 1, 2}, backend});
    if (OnGpus()) continue;  // Whose places for these would be nearly the same.
    settings.push_back({Access::kRemote, {0, 0, 0}, backend});
    settings.push_back({Access::kLocal, {1, 2, 0}, backend});
  }
  return settings;
}

class GroupTest : public testing::TestWithParam<Setting> {
 protected:
  GroupTest() {
    for (const Place& place : places_) {
      clients_.push_back(Connect(SharedCluster(), place, GetParam().access));
    }
    JoinAll();
  }

  std::future<absl::StatusOr<Group>> StartJoining(int client, const std::string& name, int rank,
                                                  int size,
                                                  absl::Duration timeout = absl::Seconds(60)) {
    return std::async(std::launch::async, [=, this] {
      return clients_[client].JoinGroup(name, rank, size, {GetParam().backend, timeout});
    });
  }

  void JoinAll() {
    groups_.clear();
    std::vector<std::future<absl::StatusOr<Group>>> joining;
    for (int rank = 0; rank < 3; ++rank) joining.push_back(StartJoining(rank, name_, rank, 3));
    for (auto& group : joining) groups_.push_back(Must(group.get()));
  }

  Tensor Number(int rank, int32_t value) {
    return Upload<int32_t>(clients_[rank], {value}, DType::kInt32);
  }

  // Starts a gather of zeros into a guarded output, which it keeps in `outputs_`.
  Task StartGather(int rank, const Shape& shape, DType dtype = DType::kFloat32) {
    outputs_.push_back(Guarded(clients_[rank], {3 * ElementCount(shape)}, dtype));
    return Must(
        groups_[rank].AllGather(outputs_.back(), Must(clients_[rank].Zeros(shape, dtype)), kAsync));
  }

  void ExpectUntouchedAndUsable() {
    for (const Tensor& output : std::exchange(outputs_, {})) EXPECT_TRUE(IsUntouched(output));
    std::vector<Tensor> outputs;
    std::vector<Task> tasks;
    for (int rank = 0; rank < 3; ++rank) {
      outputs.push_back(Guarded(clients_[rank], {3}, DType::kInt32));
      tasks.push_back(
          Must(groups_[rank].AllGather(outputs.back(), Number(rank, 10 + rank), kAsync)));
    }
    for (const Task& task : tasks) EXPECT_OK(task.Wait());
    for (const Tensor& output : outputs) {
      EXPECT_THAT(Values<int32_t>(output), ElementsAre(10, 11, 12));
    }
  }

  const std::string name_ = NewGroupName();
  const std::vector<Place> places_ = PlaceRanks(GetParam().nodes, GetParam().backend).value();
  std::vector<DeviceClient> clients_;
  std::vector<Group> groups_;
  std::vector<Tensor> outputs_;
};

INSTANTIATE_TEST_SUITE_P(, GroupTest, testing::ValuesIn(AllSettings()), [](const auto& info) {
  return AccessName({info.param.access, 0}) + "OnNodes" + absl::StrJoin(info.param.nodes, "") +
         "_" + info.param.backend;
});

TEST_P(GroupTest, ABarrierWaitsForTheLastRank) {
  const Task first = Must(groups_[0].Barrier(kAsync)), second = Must(groups_[1].Barrier(kAsync));
  EXPECT_THAT(first.Wait(absl::Milliseconds(50)),
              Fails(StatusCode::kDeadlineExceeded, "still running"));
  EXPECT_FALSE(second.done());
  EXPECT_OK(groups_[2].Barrier());
  EXPECT_OK(first.Wait());
  EXPECT_OK(second.Wait());
}

// tests/python and tests/gpu have the many shapes and dtypes. Here each rank holds 1, 2, 3 times
// 10^rank, on the host whatever the backend.
TEST_P(GroupTest, EachCollectiveTakesTensorsAndArrays) {
  using Row = std::vector<int32_t>;
  using Call = std::function<absl::StatusOr<Task>(const Group&, const Tensor&, const Array&)>;
  const auto run = [&](const Call& call) {
    std::vector<Row> rows = {{1, 2, 3}, {10, 20, 30}, {100, 200, 300}};
    std::vector<Task> tasks;
    for (int rank = 0; rank < 3; ++rank) {
      const Tensor copy = Upload(Client(clients_[rank]), rows[rank], DType::kInt32);
      tasks.push_back(Must(call(groups_[rank], copy, {rows[rank].data(), DType::kInt32, {3}})));
    }
    for (const Task& task : tasks) EXPECT_OK(task.Wait());
    return rows;
  };
  const auto first = [](const Array& row) { return Array{row.data, row.dtype, {1}}; };

  EXPECT_THAT(run([](auto& group, auto&, auto& row) {
                return group.AllReduce(row, Reduction::kSum, kAsync);
              }),
              testing::Each(Row{111, 222, 333}));
  EXPECT_THAT(run([](auto& group, auto&, auto& row) {
                return group.Reduce(row, 1, Reduction::kMax, kAsync);
              }),
              ElementsAre(Row{1, 2, 3}, Row{100, 200, 300}, Row{100, 200, 300}));
  EXPECT_THAT(run([&](auto& group, auto& copy, auto& row) {
                return group.ReduceScatter(first(row), copy, Reduction::kSum, kAsync);
              }),
              ElementsAre(Row{111, 2, 3}, Row{222, 20, 30}, Row{333, 200, 300}));
  EXPECT_THAT(run([](auto& group, auto&, auto& row) { return group.Broadcast(row, 1, kAsync); }),
              testing::Each(Row{10, 20, 30}));
  EXPECT_THAT(
      run([&](auto& group, auto&, auto& row) { return group.Gather(row, first(row), 2, kAsync); }),
      ElementsAre(Row{1, 2, 3}, Row{10, 20, 30}, Row{1, 10, 100}));
  EXPECT_THAT(run([&](auto& group, auto& copy, auto& row) {
                return group.Scatter(first(row), copy, 1, kAsync);
              }),
              ElementsAre(Row{10, 2, 3}, Row{20, 20, 30}, Row{30, 200, 300}));
  EXPECT_THAT(
      run([](auto& group, auto& copy, auto& row) { return group.AllToAll(row, copy, kAsync); }),
      ElementsAre(Row{1, 10, 100}, Row{2, 20, 200}, Row{3, 30, 300}));
  EXPECT_THAT(run([](auto& group, auto& copy, auto& row) {
                Must(group.Send(copy, (group.rank() + 1) % 3, /*tag=*/7, kAsync));
                return group.Recv(row, (group.rank() + 2) % 3, /*tag=*/7, kAsync);
              }),
              ElementsAre(Row{100, 200, 300}, Row{1, 2, 3}, Row{10, 20, 30}));
}

TEST_P(GroupTest, DifferentShapesFailOnAllRanksAndNameEachCall) {
  for (const Task& task :
       {StartGather(0, {2, 3}), StartGather(1, {3, 2}), StartGather(2, {2, 3})}) {
    EXPECT_THAT(task.Wait(),
                IsMismatch({1}, "collective 0", name_, "ranks 0, 2 called all_gather(float32[2,3])",
                           "rank 1 called all_gather(float32[3,2])"));
  }
  ExpectUntouchedAndUsable();
  for (const Task& task :
       {StartGather(0, {0}), StartGather(1, {400'000}), StartGather(2, {400'000})}) {
    EXPECT_THAT(task.Wait(), IsMismatch({0}, "collective 2", "float32[0]", "float32[400000]"));
  }
  ExpectUntouchedAndUsable();
}

TEST_P(GroupTest, DifferentDTypesAndOpsFailOnAllRanks) {
  for (const Task& task :
       {StartGather(0, {4}, DType::kFloat16), StartGather(1, {4}, DType::kBFloat16),
        Must(groups_[2].Barrier(kAsync))}) {
    EXPECT_THAT(task.Wait(),
                IsMismatch({0, 1, 2}, "rank 0 called all_gather(float16[4])",
                           "rank 1 called all_gather(bfloat16[4])", "rank 2 called barrier()"));
  }
  ExpectUntouchedAndUsable();
}

TEST_P(GroupTest, OneRanksRefusalReachesTheOthers) {
  const DeviceClient& client = clients_[1];
  const Group& group = groups_[1];
  const Tensor input = Guarded(client, {2}, DType::kFloat32),
               out = Guarded(client, {6}, DType::kFloat32);
  const Tensor freed = Guarded(client, {2}, DType::kFloat32), part = Must(out.View(0, {2}));
  Must(freed.Free());
  const auto into = [&](std::vector<Tensor> list) { return group.AllGather(list, input); };
  const std::vector<std::pair<std::string, std::function<absl::StatusOr<Task>()>>> cases = {
      {"use_calc_stream", [&] { return group.AllGather(out, input, {false, true}); }},
      {"the output is float32[5]", [&] { return group.AllGather(Must(out.View(0, {5})), input); }},
      {"the output is int32[6]",
       [&] { return group.AllGather(Guarded(client, {6}, DType::kInt32), input); }},
      {"list has 1 tensors", [&] { return into({part}); }},
      {"output 1 is float32[6]", [&] { return into({part, out, input}); }},
      {"rank 0's output overlaps rank 2's", [&] { return into({part, input, part}); }},
      {"the input overlaps rank 0's", [&] { return group.AllGather(out, part); }},
      {"freed", [&] { return group.AllGather(out, freed); }},
      {"another client", [&] { return group.AllGather(out, Number(0, 1)); }},
      {"negative", [&] { return group.AllGather(out, input, {.timeout = absl::Seconds(-1)}); }},
  };
  for (const auto& [reason, call] : cases) {
    const Task early = StartGather(0, {2});
    EXPECT_THAT(call().status().message(), testing::HasSubstr(reason));
    for (const Task& task : {early, StartGather(2, {2})}) {
      EXPECT_THAT(task.Wait(), IsMismatch({1}, "ranks 0, 2 called all_gather(float32[2])",
                                          "rank 1 had a call refused", reason));
    }
    outputs_.push_back(out);
    ExpectUntouchedAndUsable();
  }
}

TEST_P(GroupTest, AFailedGatherTakesBackTheListThatItMade) {
  std::vector<Tensor> made;
  const Task task = Must(groups_[0].AllGather(made, Number(0, 1), kAsync));
  ASSERT_EQ(made.size(), 3);
  // A gather that is queued to pass on one of them must fail too, even once its handle has gone.
  const Task chained =
      Must(groups_[0].AllGather(Guarded(clients_[0], {3}, DType::kInt32), made[1], kAsync));
  made.erase(made.begin() + 1);
  Must(groups_[1].Barrier(kAsync));
  Must(groups_[2].Barrier(kAsync));
  EXPECT_THAT(task.Wait(), IsMismatch({0}));
  EXPECT_THAT(chained.Wait(absl::Seconds(60)), Fails(StatusCode::kCancelled, "was to fill"));
  int32_t value = 0;
  EXPECT_THAT(made[0].Read(&value, 4), Fails(StatusCode::kNotFound));
}

TEST_P(GroupTest, GathersInPlace) {
  for (const int64_t count : {1, 100'000}) {
    std::vector<Tensor> outputs;
    std::vector<int32_t> expected;
    for (int rank = 0; rank < 3; ++rank) {
      expected.insert(expected.end(), count, rank);
      outputs.push_back(
          Upload(clients_[rank], std::vector<int32_t>(3 * count, rank), DType::kInt32));
      Must(groups_[rank].AllGather(outputs[rank], Must(outputs[rank].View(rank * count, {count})),
                                   kAsync));
    }
    for (const Tensor& output : outputs) {
      EXPECT_TRUE(SameBytes(Download(output), BytesOf(expected)));
    }
  }
}

TEST_P(GroupTest, ManyGathersInFlightKeepTheirOrder) {
  constexpr int kCount = 200;
  std::vector<Tensor> outputs;
  std::vector<int32_t> expected(3 * kCount);
  for (int rank = 0; rank < 3; ++rank) {
    outputs.push_back(Guarded(clients_[rank], {kCount, 3}, DType::kInt32));
    for (int i = 0; i < kCount; ++i) {
      expected[3 * i + rank] = 1000 * rank + i;
      // The input's handle is dropped at once; the task keeps its bytes.
      Must(groups_[rank].AllGather(Must(outputs[rank].View(3 * i, {3})),
                                   Number(rank, 1000 * rank + i), kAsync));
    }
  }
  for (const Tensor& output : outputs) EXPECT_EQ(Values<int32_t>(output), expected);
}

TEST_P(GroupTest, OnlyOpsOnTheSameBytesWaitForAGather) {
  const DeviceClient& client = clients_[0];
  const Tensor out = Guarded(client, {3}, DType::kInt32),
               copy = Guarded(client, {3}, DType::kInt64);
  const Task gather = Must(groups_[0].AllGather(out, Number(0, 5), kAsync));
  EXPECT_OK(client.Move(Number(0, 1), Number(0, 2)));
  EXPECT_FALSE(gather.done());

  auto move = std::async(std::launch::async, [&] { return client.Move(out, copy); });
  EXPECT_TRUE(StatusBecomes(client, [](auto& status) { return status.open_task_count() == 2; }));
  for (const int rank : {1, 2}) {
    Must(groups_[rank].AllGather(Guarded(clients_[rank], {3}, DType::kInt32),
                                 Number(rank, 5 + rank), kAsync));
  }
  EXPECT_OK(move.get());
  EXPECT_THAT(Values<int64_t>(copy), ElementsAre(5, 6, 7));
}

TEST_P(GroupTest, ACollectiveOnTheComputeStreamHoldsBackOtherOps) {
  const DeviceClient& client = clients_[0];
  const Tensor from = Number(0, 1), to = Number(0, 2);
  auto barrier =
      std::async(std::launch::async, [&] { return groups_[0].Barrier({.use_calc_stream = true}); });
  EXPECT_TRUE(StatusBecomes(client, [](auto& status) { return status.open_task_count() == 1; }));
  auto move = std::async(std::launch::async, [&] { return client.Move(from, to); });
  EXPECT_EQ(move.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  for (const int rank : {1, 2}) Must(groups_[rank].Barrier(kAsync));
  EXPECT_OK(barrier.get());
  EXPECT_OK(move.get());
}

TEST_P(GroupTest, ATimeoutNamesTheLateRankAndEndsTheGroup) {
  const Task patient = Must(groups_[0].Barrier(kAsync));
  EXPECT_THAT(groups_[2].Barrier({.timeout = absl::Milliseconds(200)}),
              IsTimeout({1}, "200ms", "rank 1 had not arrived"));
  EXPECT_THAT(patient.Wait(), IsTimeout({1}));
  EXPECT_THAT(groups_[1].Barrier(), IsTimeout({1}));
  JoinAll();
  ExpectUntouchedAndUsable();
}

TEST_P(GroupTest, CancellingEndsTheGroup) {
  const Task cancelled = StartGather(1, {2}), other = StartGather(0, {2});
  cancelled.Cancel();
  EXPECT_THAT(cancelled.Wait(), Fails(StatusCode::kCancelled));
  EXPECT_THAT(other.Wait(), IsPeerLost({1}, "cancelled"));
}

TEST_P(GroupTest, ARankThatLeavesLetsTheOthersFinish) {
  for (int trial = 0; trial < 5; ++trial) {
    const Task first = StartGather(0, {1'000'000}), second = StartGather(2, {1'000'000});
    const Task next = Must(groups_[0].Barrier(kAsync));
    EXPECT_OK(StartGather(1, {1'000'000}).Wait());
    EXPECT_OK(groups_[1].Close());
    EXPECT_OK(first.Wait());
    EXPECT_OK(second.Wait());
    EXPECT_THAT(next.Wait(), IsPeerLost({1}, "closed the group"));
    EXPECT_THAT(groups_[2].Barrier(), IsPeerLost({1}));
    EXPECT_THAT(groups_[1].Barrier(), Fails(StatusCode::kNotFound, "closed"));
    JoinAll();
  }
}

TEST_P(GroupTest, ALiveSeatCannotBeTakenExceptInAnotherNamespace) {
  EXPECT_THAT(clients_[1].JoinGroup(name_, 0, 3),
              Fails(StatusCode::kAlreadyExists, "rank 0", name_));
  ConnectOptions options = OptionsFor(SharedCluster(), places_[0].node, GetParam().access);
  options.name_space = "another job";
  EXPECT_OK(Must(Must(Client::Connect(options)).JoinGroup(name_, 0, 1)).Barrier());
  ExpectUntouchedAndUsable();
}

TEST_P(GroupTest, JoiningNamesWhatIsWrong) {
  const std::string name = NewGroupName();
  EXPECT_THAT(StartJoining(1, name, 1, 4, absl::Milliseconds(100)).get(),
              IsTimeout({0, 2, 3}, "ranks 0, 2-3"));
  auto two = StartJoining(0, name, 0, 2), three = StartJoining(1, name, 1, 3);
  for (auto* joining : {&two, &three}) {
    EXPECT_THAT(joining->get(),
                Fails(StatusCode::kFailedPrecondition, "rank 0 gave 2", "rank 1 gave 3"));
  }
  const DeviceClient& client = clients_[0];
  EXPECT_THAT(client.JoinGroup(name, 2, 2), IsInvalid("rank 2", "0 to 1"));
  EXPECT_THAT(client.JoinGroup(name, 0, 65537), IsInvalid("65537", "65536"));
  EXPECT_THAT(client.JoinGroup("", 0, 1), IsInvalid("empty"));
  EXPECT_THAT(client.JoinGroup("\xFF", 0, 1), IsInvalid("UTF-8"));
  EXPECT_THAT(client.JoinGroup(name, 0, 1, {.backend = "mpi"}), IsInvalid("'mpi'", "gloo"));
}

}  // namespace
}  // namespace ferry
