#include "kernels/intervals/intervals.h"

#include "tests/harness/bytes.h"
#include "tests/harness/matchers.h"

namespace ferry {
namespace {

using enum IntervalPlan::Direction;

TEST(IntervalsTest, AgreesWithAnElementListWhereverTheWorkIsSplit) {
  std::mt19937 random(8);
  int accepted_sets = 0, refused_sets = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    constexpr int kCount = 300, kWidth = 3;
    std::vector<Interval> intervals(random() % (trial % 10 == 0 ? 1000 : 12));
    std::vector<int64_t> elements;
    for (Interval& interval : intervals) {
      interval.start = static_cast<int64_t>(random() % (kCount + 1));
      interval.end =
          std::min<int64_t>(kCount, interval.start + static_cast<int64_t>(random() % 3 * 7));
      for (int64_t i = interval.start; i < interval.end; ++i) elements.push_back(i);
    }
    const int64_t total = std::ssize(elements), cut = static_cast<int64_t>(random() % (total + 1));
    const auto run = [&](const IntervalPlan& plan, Bytes& whole, Bytes& packed) {
      CopyIntervals(plan, whole.data(), packed.data(), kWidth, cut, total, StoreHint::kCached);
      CopyIntervals(plan, whole.data(), packed.data(), kWidth, 0, cut, StoreHint::kCached);
    };

    Bytes whole = RandomBytes(kCount * kWidth, trial), packed(total * kWidth), sliced;
    Bytes blank(whole.size(), kGuard), set = blank;
    for (const int64_t element : elements) {
      std::copy_n(&whole[element * kWidth], kWidth, std::back_inserter(sliced));
      std::copy_n(&whole[element * kWidth], kWidth, &set[element * kWidth]);
    }
    run(Must(IntervalPlan::Make(intervals, kCount, kSlice)), whole, packed);
    ASSERT_TRUE(SameBytes(packed, sliced));

    const auto plan = IntervalPlan::Make(intervals, kCount, kSet);
    if (std::set(elements.begin(), elements.end()).size() < elements.size()) {
      ASSERT_THAT(plan, IsInvalid("overlap"));
      ++refused_sets;
    } else {
      run(Must(plan), blank, packed);
      ASSERT_TRUE(SameBytes(blank, set));
      ++accepted_sets;
    }
  }
  EXPECT_GT(std::min(accepted_sets, refused_sets), 300);
}

TEST(IntervalsTest, RefusesATotalThatWouldOverflow) {
  const int64_t huge = int64_t{1} << 58;
  EXPECT_THAT(IntervalPlan::Make(std::vector<Interval>(64, {0, huge}), huge, kSlice),
              IsInvalid("interval 1", "2^58"));
}

}  // namespace
}  // namespace ferry
