// Runs a kernel's tests on every SIMD target that was compiled and that this host has.
#pragma once

#include <cstdint>

#include "gtest/gtest.h"
#include "hwy/targets.h"

namespace ferry {

class SimdTest : public testing::TestWithParam<int64_t> {
 protected:
  SimdTest() { Choose(GetParam()); }
  ~SimdTest() override { Choose(0); }

 private:
  static void Choose(int64_t target) {
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  }
};

}  // namespace ferry

#define FERRY_SIMD_SUITE(Suite)                                                             \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           [](const auto& info) { return hwy::TargetName(info.param); })
