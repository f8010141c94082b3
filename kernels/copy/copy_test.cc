#include "kernels/copy/copy.h"

#include "tests/harness/bytes.h"
#include "tests/harness/simd_test_base.h"

namespace ferry {
namespace {

using CopyTest = SimdTest;
FERRY_SIMD_SUITE(CopyTest);

TEST_P(CopyTest, WritesExactlyTheRangeAtAnyAlignment) {
  const Bytes source = RandomBytes(40'000, 1);
  for (const StoreHint hint : {StoreHint::kCached, StoreHint::kStreaming}) {
    for (const int size : {0, 1, 63, 511, 512, 513, 640, 16'384, 33'333}) {
      for (int offset = 0; offset < 67; ++offset) {
        Bytes expected(source.size(), kGuard), first = expected, second = expected,
                                               third = expected;
        std::copy_n(source.begin() + offset, size, expected.begin() + offset);

        FanOut(source.data(), {first.data(), second.data()}, offset, size, hint);
        CopyRuns({{&source[offset], &third[offset], size}}, hint);
        for (const Bytes* actual : {&first, &second, &third}) {
          ASSERT_TRUE(SameBytes(*actual, expected)) << size << " at " << offset;
        }
      }
    }
  }
}

}  // namespace
}  // namespace ferry
