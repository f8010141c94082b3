#include "kernels/cuda/gpu.h"
#include "tests/harness/matchers.h"

namespace ferry::cuda {
namespace {

TEST(NoDriverTest, ABuildWithoutCudaSaysSo) {
  EXPECT_THAT(LoadDriver(), Fails(absl::StatusCode::kUnavailable, "no nvcc", "./dev cuda"));
}

}  // namespace
}  // namespace ferry::cuda
