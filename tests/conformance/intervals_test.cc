#include <numeric>

#include "core/limits.h"
#include "tests/conformance/conformance.h"
#include "tests/harness/float_oracle.h"

namespace ferry {
namespace {

using List = std::vector<Interval>;
using testing::ElementsAre;

class IntervalsTest : public ConformanceTest {
 protected:
  // Slices, and sets the result into a guarded tensor.
  void ExpectRoundTrip(const Tensor& source, const Bytes& bytes, const List& list) {
    const int64_t width = SizeOf(source.dtype());
    Bytes sliced, set(bytes.size(), kGuard);
    for (const auto [start, end] : list) {
      sliced.insert(sliced.end(), bytes.begin() + start * width, bytes.begin() + end * width);
      std::copy(bytes.begin() + start * width, bytes.begin() + end * width,
                set.begin() + start * width);
    }
    const Tensor packed = Must(client_.SliceIntervals(source, list));
    EXPECT_EQ(packed.shape(), Shape{std::ssize(sliced) / width});
    EXPECT_TRUE(SameBytes(Download(packed), sliced));

    const Tensor destination = Guarded(client_, source.shape(), source.dtype());
    Must(client_.SetIntervals(packed, destination, list));
    EXPECT_TRUE(SameBytes(Download(destination), set));
  }

  // Each is the first half of its stride.
  static List ShuffledHalves(int64_t element_count, int64_t n) {
    const int64_t stride = element_count / n;
    List list;
    for (int64_t i = 0; i < n; ++i) list.push_back({i * stride, i * stride + stride / 2});
    std::shuffle(list.begin(), list.end(), std::mt19937(n));
    return list;
  }

  Tensor Digits() {
    return Upload<int32_t>(client_, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, DType::kInt32);
  }
};
FERRY_CONFORMANCE_SUITE(IntervalsTest);

TEST_P(IntervalsTest, MovesShuffledHalves) {
  const int64_t count = FullSize() ? 100'000'000 : 1'000'003;
  for (const DType dtype : kModelFloats) {
    const Bytes bytes = RandomBytes(count * SizeOf(dtype), 9);
    const Tensor source = Upload(client_, bytes, {count}, dtype);
    for (const int64_t n : {1, 10, 100, 500, 1000, 10'000, 100'000}) {
      SCOPED_TRACE(absl::StrFormat("%s, %d intervals", NameOf(dtype), n));
      ExpectRoundTrip(source, bytes, ShuffledHalves(count, n));
    }
  }
}

TEST_P(IntervalsTest, MovesMillionsOfTinyIntervalsOrAFewUnevenOnes) {
  const int64_t count = 40'000'000;
  const Bytes bytes = RandomBytes(count, 10);
  const Tensor source = Upload(client_, bytes, {count}, DType::kUInt8);
  ExpectRoundTrip(source, bytes, ShuffledHalves(count, FullSize() ? 10'000'000 : 1'000'000));
  ExpectRoundTrip(source, bytes, {{count - 1, count}, {1001, count - 7}, {5, 5}, {3, 1000}});
}

TEST_P(IntervalsTest, TakesAnyDTypeAndShape) {
  for (const DType dtype : AllDTypes()) {
    const Bytes bytes = RandomBytes(24 * SizeOf(dtype), 11);
    const Tensor source = Upload(client_, bytes, {4, 6}, dtype);
    ExpectRoundTrip(source, bytes, {{21, 24}, {3, 6}, {4, 4}, {6, 9}});
    ExpectRoundTrip(source, bytes, {});
  }
}

TEST_P(IntervalsTest, SlicesInTheOrderGivenWithRepeats) {
  EXPECT_THAT(Values<int32_t>(Must(client_.SliceIntervals(
                  Digits(), List{{6, 8}, {1, 3}, {10, 10}, {2, 4}, {6, 7}}))),
              ElementsAre(6, 7, 1, 2, 2, 3, 6));
}

TEST_P(IntervalsTest, AnUploadedListServesManyOps) {
  const Tensor list = Must(client_.UploadIntervals(List{{6, 8}, {1, 3}}));
  const Tensor packed = Guarded(client_, {2, 2}, DType::kInt32),
               zeros = Must(client_.Zeros({10}, DType::kInt32));
  Must(client_.SliceIntervals(Digits(), list, packed));
  Must(client_.SetIntervals(packed, zeros, list));
  EXPECT_THAT(Values<int32_t>(zeros), ElementsAre(0, 1, 2, 0, 0, 0, 6, 7, 0, 0));
  EXPECT_THAT(Values<int32_t>(Must(client_.SliceIntervals(zeros, list))), ElementsAre(6, 7, 1, 2));
}

TEST_P(IntervalsTest, RefusesABadListBeforeAnyWrite) {
  const Tensor whole = Guarded(client_, {10}, DType::kInt32),
               packed = Guarded(client_, {4}, DType::kInt32);
  const Tensor four_digits = Must(Digits().View(0, {4}));
  const std::vector<std::pair<List, std::string>> cases = {
      {{{0, 2}, {9, 11}}, "interval 1, [9, 11), is out of range"},
      {{{0, 2}, {-1, 1}}, "interval 1, [-1, 1), is out of range"},
      {{{0, 2}, {INT64_MIN, INT64_MAX}}, "interval 1, [-9223372036854775808, "},
      {{{0, 4}, {7, 5}}, "interval 1, [7, 5), is reversed"},
      {{{0, 2}, {5, 8}}, "cover 5 elements, but the packed tensor int32[4] has 4"},
      {{{0, 3}}, "cover 3 elements"},
  };
  for (const auto& [list, message] : cases) {
    EXPECT_THAT(client_.SliceIntervals(Digits(), list, packed), IsInvalid(message));
    EXPECT_THAT(client_.SetIntervals(four_digits, whole, list), IsInvalid(message));
    EXPECT_THAT(client_.SetIntervals(four_digits, whole, Must(client_.UploadIntervals(list))),
                IsInvalid(message));
  }
  EXPECT_THAT(client_.SetIntervals(four_digits, whole, List{{4, 6}, {0, 1}, {5, 6}}),
              IsInvalid("interval 0, [4, 6), and interval 2, [5, 6), overlap"));
  EXPECT_TRUE(IsUntouched(whole));
  EXPECT_TRUE(IsUntouched(packed));
}

TEST_P(IntervalsTest, RefusesBadOperands) {
  const Tensor digits = Digits();
  const List list = {{0, 2}};
  EXPECT_THAT(client_.SliceIntervals(digits, list, Guarded(client_, {2}, DType::kFloat32)),
              IsInvalid("int32", "float32"));
  EXPECT_THAT(client_.SliceIntervals(digits, list, Must(digits.View(1, {2}))),
              IsInvalid("overlap"));
  EXPECT_THAT(client_.SliceIntervals(digits, digits), IsInvalid("int32[10]", "int64[n,2]"));
}

TEST_P(IntervalsTest, ALongListIsChargedToTheBudget) {
  const auto cluster = StartCluster(1, {"--memory_limit=24M"});
  const DeviceClient client = ConnectTo(*cluster);
  const Tensor source = Guarded(client, {1}, DType::kInt8);
  EXPECT_THAT(client.SliceIntervals(source, Must(client.Zeros({kMiB, 2}, DType::kInt64))),
              Fails(absl::StatusCode::kResourceExhausted, "checking 1048576 intervals"));
}

}  // namespace
}  // namespace ferry
