#include <dlfcn.h>

#include "kernels/cuda/gpu.h"
#include "tests/harness/matchers.h"

namespace ferry::cuda {
namespace {

TEST(NoDriverTest, ABuildWithoutCudaSaysSoAndIsAtFaultOnlyBesideADriver) {
  const absl::StatusCode code = dlopen("libcuda.so.1", RTLD_NOW) == nullptr
                                    ? absl::StatusCode::kNotFound
                                    : absl::StatusCode::kUnavailable;
  EXPECT_THAT(LoadDriver(), Fails(code, "no nvcc", "./dev cuda"));
}

}  // namespace
}  // namespace ferry::cuda
