// Every conformance test runs twice: with clients on the daemon's socket, and over TCP.
#pragma once

#include <string>

#include "tests/harness/cluster.h"
#include "tests/harness/matchers.h"
#include "tests/harness/tensors.h"

namespace ferry {

class ConformanceTest : public testing::TestWithParam<Access> {
 protected:
  Client client_ = Connect(SharedCluster(), /*node=*/0, GetParam());
};

inline std::string AccessName(const testing::TestParamInfo<Access>& info) {
  return info.param == Access::kLocal ? "Local" : "Remote";
}

}  // namespace ferry

#define FERRY_CONFORMANCE_SUITE(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(Access::kLocal, Access::kRemote), AccessName)
