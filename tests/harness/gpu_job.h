// Ranks on GPUs, all in the test's own process.
#pragma once

#include <deque>
#include <functional>
#include <future>
#include <string>
#include <vector>

#include "tests/harness/cluster.h"
#include "tests/harness/own_gpu.h"
#include "tests/harness/tensors.h"
#include "tests/harness/trainer.h"

namespace ferry {

// A local client that works in a stream of its own.
struct GpuRank {
  GpuRank(const LocalCluster& cluster, const Place& place)
      : stream(place.gpu.value()),
        client(Must(Client::Connect({.address = cluster.addresses()[place.node],
                                     .current_stream =
                                         [handle = stream.handle(), place](int gpu) {
                                           return gpu == place.gpu ? handle : nullptr;
                                         }})),
               place.Device(Access::kLocal)) {}

  template <typename T>
  Array Own(const std::vector<T>& values, DType dtype) const {
    const Bytes bytes = BytesOf(values);
    return stream.Upload(bytes, {std::ssize(bytes) / SizeOf(dtype)}, dtype);
  }

  Bytes Read(const Operand& operand) const {
    const auto* tensor = std::get_if<Tensor>(&operand);
    return tensor != nullptr ? Download(*tensor) : stream.Read(std::get<Array>(operand));
  }

  OwnStream stream;
  DeviceClient client;
};

struct GpuJob {
  GpuJob(const LocalCluster& cluster, const std::vector<Place>& places,
         const std::string& backend) {
    for (const Place& place : places) ranks.emplace_back(cluster, place);
    groups = Join(backend);
  }

  int size() const { return static_cast<int>(ranks.size()); }

  // A new group, by rank.
  std::vector<Group> Join(const std::string& backend) const {
    const std::string name = NewGroupName();
    return OnEach([&](int rank) {
      return Must(ranks[rank].client.JoinGroup(name, rank, size(), {backend, absl::Seconds(60)}));
    });
  }

  // Calls `body(rank)` for all at once, and gives the results.
  template <typename Body>
  std::vector<std::invoke_result_t<Body, int>> OnEach(Body body) const {
    std::vector<std::future<std::invoke_result_t<Body, int>>> running;
    for (int rank = 0; rank < size(); ++rank) {
      running.push_back(std::async(std::launch::async, body, rank));
    }
    std::vector<std::invoke_result_t<Body, int>> results;
    for (auto& result : running) results.push_back(result.get());
    return results;
  }

  // Of a sum in `group` to which each rank gives one bit.
  void ExpectUsable(const std::vector<Group>& group) const {
    EXPECT_THAT(OnEach([&](int rank) {
                  const Tensor bit =
                      Upload<int32_t>(ranks[rank].client, {1 << rank}, DType::kInt32);
                  Must(group[rank].AllReduce(bit));
                  return Values<int32_t>(bit)[0];
                }),
                testing::Each((1 << size()) - 1));
  }

  std::deque<GpuRank> ranks;
  std::vector<Group> groups;
};

}  // namespace ferry
