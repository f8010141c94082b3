#include "tests/harness/places.h"

#include <array>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kernels/cuda/gpu.h"
#include "tests/harness/matchers.h"

namespace ferry {
namespace {

const std::vector<cuda::Gpu*>& Gpus() { return Must(cuda::LoadDriver())->gpus; }

bool HasFourGpus() { return OnGpus() && Gpus().size() >= 4; }

}  // namespace

bool OnGpus() { return std::getenv("TEST_GPU_BACKENDS") != nullptr; }

std::vector<std::string> TestBackends() {
  if (!OnGpus()) return {"auto"};
  return absl::StrSplit(std::getenv("TEST_GPU_BACKENDS"), ',');
}

int SharedNodeCount() { return HasFourGpus() ? 2 : 3; }

std::vector<std::string> NodeEnvironment(int node) {
  if (!OnGpus()) return {};
  if (!HasFourGpus()) {
    return {absl::StrCat("NCCL_HOSTID=node", node), "NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1",
            "NCCL_NET=Socket", "NCCL_SOCKET_IFNAME=lo"};
  }
  if (node == 0) return {"FERRY_GPUS=0,1", "NCCL_SOCKET_IFNAME=lo"};
  return {
      absl::StrCat("CUDA_VISIBLE_DEVICES=", Gpus()[3]->info().uuid, ",", Gpus()[2]->info().uuid),
      "NCCL_SOCKET_IFNAME=lo"};
}

Place Place::FirstOn(int node) { return PlaceRanks({node}, "gloo").value()[0]; }

std::string Place::Device(Access access) const {
  if (!gpu) return "cpu";
  return absl::StrCat("cuda:", access == Access::kRemote && *gpu >= 2 ? 3 - *gpu : *gpu);
}

std::optional<std::vector<Place>> PlaceRanks(const std::vector<int>& nodes,
                                             const std::string& backend) {
  const bool may_share = backend == "gloo";
  const int gpus_on_a_node = HasFourGpus() ? 2 : 1;
  if (OnGpus() && !may_share && std::ssize(nodes) > SharedNodeCount() * gpus_on_a_node) {
    return std::nullopt;
  }
  std::vector<Place> places;
  std::array<int, 3> taken = {};
  for (int node : nodes) {
    if (!OnGpus()) {
      places.push_back({node});
      continue;
    }
    node %= SharedNodeCount();
    while (!may_share && taken[node] == gpus_on_a_node) node = (node + 1) % SharedNodeCount();
    places.push_back({node, HasFourGpus() ? 2 * node + taken[node] % 2 : 0});
    ++taken[node];
  }
  return places;
}

std::string MemoryLimitFlag() { return OnGpus() ? "--gpu_memory_limit" : "--memory_limit"; }

}  // namespace ferry
