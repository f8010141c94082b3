// Every conformance test runs twice: with clients on the daemon's socket, and over TCP. The whole
// suite runs again with its tensors on GPUs; see places.h.
#pragma once

#include <string>

#include "tests/harness/cluster.h"
#include "tests/harness/matchers.h"
#include "tests/harness/tensors.h"

namespace ferry {

class ConformanceTest : public testing::TestWithParam<Access> {
 protected:
  DeviceClient ConnectTo(const LocalCluster& cluster) const {
    return Connect(cluster, Place::FirstOn(0), GetParam());
  }

  DeviceClient client_ = ConnectTo(SharedCluster());
};

inline std::string AccessName(const testing::TestParamInfo<Access>& info) {
  return info.param == Access::kLocal ? "Local" : "Remote";
}

}  // namespace ferry

#define FERRY_CONFORMANCE_SUITE(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(Access::kLocal, Access::kRemote), AccessName)
