// Where tests put their tensors: on the host, or, if $TEST_GPU_BACKENDS lists any, on GPUs.
//
// With four GPUs the shared cluster is then two daemons of two, the second of which numbers its
// GPUs differently from the tests. With fewer it is three daemons on the first GPU, which NCCL
// takes for three hosts.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cpp/client.h"

namespace ferry {

enum class Access { kLocal, kRemote };

bool OnGpus();

// {"auto"} on the host.
std::vector<std::string> TestBackends();

int SharedNodeCount();

// The variables that give a daemon its GPUs.
std::vector<std::string> NodeEnvironment(int node);

struct Place {
  // The device of a node's first rank.
  static Place FirstOn(int node);

  std::string Device(Access access) const;

  int node = 0;
  std::optional<int> gpu;  // As this process counts.
};

// Puts the ranks as near to these nodes as the cluster and the backend allow. Absent if it cannot.
std::optional<std::vector<Place>> PlaceRanks(const std::vector<int>& nodes,
                                             const std::string& backend);

// The flag that limits the tests' device.
std::string MemoryLimitFlag();

// A client whose tensors are on one device unless a test names another.
class DeviceClient : public Client {
 public:
  DeviceClient(Client client, std::string device)
      : Client(std::move(client)), device_(std::move(device)) {}

  const std::string& device() const { return device_; }

  struct Options {
    std::optional<std::string> device;
    std::optional<Shard> shard;
  };
  absl::StatusOr<Tensor> Empty(const Shape& shape, DType dtype, const Options& options = {}) const {
    return Client::Empty(shape, dtype, Complete(options));
  }
  absl::StatusOr<Tensor> Zeros(const Shape& shape, DType dtype, const Options& options = {}) const {
    return Client::Zeros(shape, dtype, Complete(options));
  }
  absl::StatusOr<Tensor> FromBytes(const void* data, int64_t size, const Shape& shape, DType dtype,
                                   const Options& options = {}) const {
    return Client::FromBytes(data, size, shape, dtype, Complete(options));
  }

 private:
  TensorOptions Complete(const Options& options) const {
    return {options.device.value_or(device_), options.shard};
  }

  std::string device_;
};

}  // namespace ferry
