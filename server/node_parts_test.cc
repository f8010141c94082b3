// Whole daemons in one process, so that ThreadSanitizer sees groups and weight sync under faults.
#include "absl/strings/escaping.h"
#include "absl/strings/substitute.h"
#include "absl/time/clock.h"
#include "server/in_process_cluster.h"
#include "tests/harness/matchers.h"
#include "tests/harness/program.h"

namespace ferry::server {
namespace {

using absl::Substitute;

constexpr int kBytes = 300'000;  // Enough for the algorithms of large payloads.

class Rank : public InProcessClient {
 public:
  using InProcessClient::InProcessClient;

  uint64_t Filled(int size, char value) {
    const uint64_t id = Must(Call(Substitute("allocate {dtype: DTYPE_UINT8 shape: $0}", size)))
                            .allocate()
                            .tensor()
                            .id();
    v1::Call call;
    call.mutable_write()->mutable_tensor()->set_id(id);
    call.mutable_write()->set_data(std::string(size, value));
    EXPECT_TRUE(Start(call).get().has_write());
    return id;
  }

  std::string Read(uint64_t id) {
    return Must(Call(Substitute("read {tensor {id: $0}}", id))).read().data();
  }

  void Join(int rank, int size) {
    group_ = Must(Call(Substitute("join_group {name: 'g' rank: $0 size: $1}", rank, size)))
                 .join_group()
                 .group_id();
  }

  absl::StatusOr<v1::Result> OnGroup(const std::string& verb) {
    return Call(Substitute("$0 {group_id: $1}", verb, group_));
  }

  // The sum, which all bytes must agree on.
  absl::StatusOr<int> Sum(char own) {
    const uint64_t id = Filled(kBytes, own);
    FERRY_RETURN_IF_ERROR(
        Call(Substitute("all_reduce {collective {group_id: $0} tensor {id: $1}}", group_, id))
            .status());
    const std::string sum = Read(id);
    EXPECT_TRUE(sum == std::string(kBytes, sum[0]));
    return sum[0];
  }

  // Its half of a tensor, with each byte the version's number.
  absl::Status Publish(int rank, int version) {
    const auto layout = FromText<v1::PackedLayout>(Substitute(
        R"(layout {tensors {name: 'w' dtype: DTYPE_UINT8 shape: $0}
                   ranks {buffers {name: 'w' dtype: DTYPE_UINT8 shape: $1}
                          pieces {box {offset: $2 shape: $1} position: 0}}}
           offsets_bytes: 0)",
        2 * kBytes, kBytes, rank * kBytes));
    FERRY_ASSIGN_OR_RETURN(
        const v1::Result published,
        Call(Substitute("publish {model: 'm' version: $0 rank: $1 rank_count: 2 tensor_id: $2 "
                        "run: 'job' packed_layout: '$3'}",
                        version, rank, Filled(kBytes, static_cast<char>(version)),
                        absl::CEscape(layout.SerializeAsString()))));
    return Call(Substitute("wait_task {task_id: $0}", published.publish().commit_task_id()))
        .status();
  }

  v1::VersionInfo FetchAndCheck(uint64_t newer_than) {
    const v1::FetchResponse got =
        Must(Call(Substitute("fetch {model: 'm' selector {newer_than: $0 wait {seconds: 50}}}",
                             newer_than)))
            .fetch();
    const std::string expected(2 * kBytes, static_cast<char>(got.version().version()));
    EXPECT_TRUE(Read(got.tensor().id()).starts_with(expected));
    Must(Call(Substitute("free {tensor_id: $0}", got.tensor().id())));
    return got.version();
  }

 private:
  uint64_t group_ = 0;
};

void InThreads(int count, const std::function<void(int)>& work) {
  std::vector<std::future<void>> running;
  for (int i = 0; i < count; ++i) running.push_back(std::async(std::launch::async, work, i));
  for (std::future<void>& one : running) one.get();
}

ServerOptions Options(const std::string& state_dir = "") {
  return {.peer_timeout = absl::Seconds(2),
          .state_dir = state_dir,
          .memory_limit = kGiB,
          .threads = 2,
          .parcel_size = 64 * kKiB};
}

TEST(InProcessTest, RanksRecoverFromDeathsAtAnyMoment) {
  InProcessCluster cluster(3, Options());
  InThreads(4, [&](int index) {
    auto rank = std::make_unique<Rank>(cluster[index % 3]);
    rank->Join(index, 4);
    for (int round = 0; round < 12; ++round) {
      ASSERT_EQ(Must(rank->Sum(static_cast<char>(1 << index))), 15);
      if (round % 4 == index) {
        rank = std::make_unique<Rank>(cluster[round % 3]);
        rank->Join(index, 4);
      } else {
        EXPECT_THAT(rank->Sum(1), Fails(absl::StatusCode::kAborted));
        Must(rank->OnGroup("recover_group"));
      }
    }
  });
}

TEST(InProcessTest, RanksShrinkWhenANodeIsCutOff) {
  InProcessCluster cluster(3, Options());
  std::deque<Rank> ranks;
  for (const int node : {0, 2, 1, 1}) ranks.emplace_back(cluster[node]);
  InThreads(4, [&](int index) { ranks[index].Join(index, 4); });
  cluster.CutOff(2);
  InThreads(4, [&](int index) {
    if (index == 1) return;
    EXPECT_THAT(ranks[index].Sum(1), IsPeerLost({1}));
    EXPECT_THAT(Must(ranks[index].OnGroup("shrink_group")).shrink_group().former_ranks(),
                testing::ElementsAre(0, 2, 3));
    EXPECT_EQ(Must(ranks[index].Sum(static_cast<char>(1 << index))), 13);
  });
}

TEST(InProcessTest, ANodeRefusesLeavesThatItWillNotPassOn) {
  InProcessCluster cluster(2, Options());
  v1::PeerRequest request;
  request.mutable_pass_leaves()->set_epoch_id(7);
  Cluster& own = cluster[0].node().cluster;
  std::promise<absl::Status> answer;
  own.peers().Call(own.self().address(), request, absl::Minutes(1),
                   [&](const auto& response) { answer.set_value(response.status()); });
  EXPECT_TRUE(absl::IsNotFound(answer.get_future().get()));
}

TEST(InProcessTest, ReadersFollowWhileVersionsAreSavedAndFindTheLastAfterARestart) {
  constexpr int kLast = 30;
  const ScratchFolder folder;
  {
    InProcessCluster cluster(3, Options(folder.Path("state")));
    InThreads(5, [&](int index) {
      Rank rank(cluster[index % 3]);
      for (int version = 1; index < 2 && version <= kLast; ++version)
        Must(rank.Publish(index, version));
      for (v1::VersionInfo got; got.version() < kLast;) got = rank.FetchAndCheck(got.serial());
    });
    Rank observer(cluster[2]);
    const absl::Time deadline = absl::Now() + absl::Minutes(1);
    while (!Must(observer.Call("find_version {model: 'm'}")).find_version().version().on_disk()) {
      ASSERT_LT(absl::Now(), deadline);
    }
  }
  InProcessCluster cluster(3, Options(folder.Path("state")));
  InThreads(3, [&](int node) { EXPECT_EQ(Rank(cluster[node]).FetchAndCheck(0).version(), kLast); });
}

}  // namespace
}  // namespace ferry::server
