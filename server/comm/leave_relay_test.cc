#include "server/comm/leave_relay.h"

#include <random>
#include <set>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::server {
namespace {

// Delivers calls one at a time, in a seeded random order. A leave's sequence names it.
class Network {
 public:
  Network(int node_count, std::set<int> unreachable)
      : heard(node_count), unreachable_(std::move(unreachable)) {
    for (int node = 0; node < node_count; ++node) {
      relays.push_back(std::make_shared<LeaveRelay>(
          node, node_count, [this, node](int to, LeaveRelay::Leaves leaves, auto done) {
            connections.emplace(node, to);
            calls_.push_back({to, std::move(leaves), std::move(done)});
          }));
    }
  }

  void Leave(int node, int name) {
    LeaveRelay::Leaves leaves;
    leaves.set_from_node(node);
    leaves.add_leaves()->set_from_sequence(name);
    Hear(node, leaves);
  }

  // Returns the number of calls.
  int Deliver() {
    int count = 0;
    for (; !calls_.empty(); ++count) {
      std::swap(calls_[random_() % calls_.size()], calls_.back());
      const Call call = std::move(calls_.back());
      calls_.pop_back();
      const bool has_arrived = !unreachable_.contains(call.to) && failing_once.erase(call.to) == 0;
      if (has_arrived) Hear(call.to, call.leaves);
      call.done(has_arrived);
    }
    return count;
  }

  std::vector<std::shared_ptr<LeaveRelay>> relays;
  std::vector<std::multiset<uint64_t>> heard;
  std::set<std::pair<int, int>> connections;
  std::set<int> failing_once;

 private:
  struct Call {
    int to;
    LeaveRelay::Leaves leaves;
    std::function<void(bool)> done;
  };

  void Hear(int node, const LeaveRelay::Leaves& leaves) {
    for (const auto& leave : leaves.leaves()) heard[node].insert(leave.from_sequence());
    relays[node]->PassOn(leaves);
  }

  const std::set<int> unreachable_;
  std::vector<Call> calls_;
  std::mt19937 random_{1};
};

TEST(LeaveRelayTest, EveryNodeHearsOfEachLeaveOnceInFewCalls) {
  for (const int node_count : {1, 2, 9, 10, 200}) {
    Network network(node_count, {});
    std::multiset<uint64_t> all;
    for (int rank = 0; rank < 4 * node_count; ++rank) {
      network.Leave(rank / 4, rank);
      all.insert(rank);
    }
    EXPECT_LT(network.Deliver(), 20 * node_count);
    EXPECT_EQ(network.connections.size(), 2 * (node_count - 1));
    EXPECT_THAT(network.heard, testing::Each(all));
  }
}

TEST(LeaveRelayTest, NodesThatCannotBeReachedHideNoOthers) {
  const std::set<int> unreachable = {0, 1, 10, 99};
  Network network(100, unreachable);
  network.Leave(81, 7);
  network.Leave(5, 8);
  network.Deliver();
  for (int node = 0; node < 100; ++node) {
    if (unreachable.contains(node)) continue;
    EXPECT_THAT(network.heard[node], testing::ElementsAre(7, 8)) << node;
  }
}

TEST(LeaveRelayTest, ANodeThatMissesOneCallStillHears) {
  Network network(20, {});
  network.failing_once = {2, 9};
  network.Leave(19, 7);
  network.Deliver();
  EXPECT_THAT(network.heard, testing::Each(testing::Contains(7)));
}

TEST(LeaveRelayTest, StartsNoCallOnceStopped) {
  Network network(20, {2});
  network.Leave(19, 1);
  network.Leave(19, 2);
  network.relays[19]->Stop();
  EXPECT_EQ(network.Deliver(), 1);
  EXPECT_FALSE(network.relays[19]->PassOn({}));
}

}  // namespace
}  // namespace ferry::server
