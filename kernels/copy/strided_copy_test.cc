#include "kernels/copy/strided_copy.h"

#include <numeric>
#include <set>

#include "tests/harness/bytes.h"
#include "tests/harness/matchers.h"

namespace ferry {
namespace {

constexpr int64_t kMiddle = 4096;

// Any small strides at all, about the middle of `memory`.
Array RandomArray(Bytes& memory, std::mt19937& random) {
  Array array = {.data = &memory[kMiddle + random() % 40],
                 .dtype = AllDTypes()[random() % AllDTypes().size()]};
  for (int axis = random() % 4; axis > 0; --axis) {
    array.shape.push_back(random() % 5);
    array.strides.push_back(static_cast<int>(random() % 25) - 12);
  }
  return array;
}

// The address of each of its bytes, in row-major order.
std::vector<std::byte*> Addresses(const Array& array) {
  std::vector<std::byte*> addresses;
  for (int64_t index = 0; index < array.numel(); ++index) {
    int64_t element = 0, rest = index;
    for (size_t axis = array.shape.size(); axis-- > 0; rest /= array.shape[axis]) {
      element += rest % array.shape[axis] * array.strides[axis];
    }
    for (int64_t byte = 0; byte < SizeOf(array.dtype); ++byte) {
      addresses.push_back(static_cast<std::byte*>(array.data) + element * SizeOf(array.dtype) +
                          byte);
    }
  }
  return addresses;
}

TEST(StridedCopyTest, TouchesExactlyTheElementsAsked) {
  std::mt19937 random(21);
  for (int trial = 0; trial < 3000; ++trial) {
    Bytes memory = RandomBytes(2 * kMiddle, trial);
    const Array array = RandomArray(memory, random);
    const std::vector<std::byte*> addresses = Addresses(array);
    const int64_t end = random() % (array.numel() + 1), begin = random() % (end + 1);
    const int64_t width = SizeOf(array.dtype), size = (end - begin) * width;

    Bytes packed(size + 1, kGuard), expected = packed;
    for (int64_t i = 0; i < size; ++i) expected[i] = *addresses[begin * width + i];
    StridedCopy(array).Pack(begin, end, packed.data());
    ASSERT_TRUE(SameBytes(packed, expected)) << trial;

    packed = RandomBytes(size, trial + 1);
    expected = memory;
    for (int64_t i = 0; i < size; ++i)
      expected[addresses[begin * width + i] - memory.data()] = packed[i];
    StridedCopy(array).Unpack(packed.data(), begin, end);
    ASSERT_TRUE(SameBytes(memory, expected)) << trial;
  }
}

TEST(ArrayTest, FindsEveryOverlapAndNoFalseOneAmongWritableArrays) {
  std::mt19937 random(22);
  Bytes memory(2 * kMiddle);
  int interleaved = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    const Array a = RandomArray(memory, random), b = RandomArray(memory, random);
    const std::vector<std::byte*> addresses = Addresses(a);
    const std::set<std::byte*> in_a(addresses.begin(), addresses.end());
    if (in_a.size() < addresses.size()) {
      ASSERT_THAT(CheckWritable(a), IsInvalid("share memory"));
    }
    const bool shared =
        std::ranges::any_of(Addresses(b), [&](auto* at) { return in_a.contains(at); });
    if (shared || (CheckWritable(a).ok() && CheckWritable(b).ok())) {
      ASSERT_EQ(Overlap(a, b), shared) << trial;
      interleaved += !shared && ExtentOf(a).Overlaps(ExtentOf(b));
    }
  }
  EXPECT_GT(interleaved, 100);
}

TEST(StridedCopyTest, ATransposeIsRightAcrossItsTiles) {
  constexpr int64_t kRows = 131, kColumns = 70, kCount = 2 * kRows * kColumns;
  std::vector<int32_t> stored(kCount);
  std::iota(stored.begin(), stored.end(), 0);
  Array array = {stored.data(), DType::kInt32, {2, kRows, kColumns}, {kRows * kColumns, 1, kRows}};
  std::vector<int32_t> dense(kCount, -1), back(kCount, -1);
  StridedCopy(array).Pack(3, kCount - 5, reinterpret_cast<std::byte*>(&dense[3]));
  array.data = back.data();
  StridedCopy(array).Unpack(reinterpret_cast<std::byte*>(&dense[3]), 3, kCount - 5);
  for (int64_t i = 0; i < kCount; ++i) {
    const int64_t place =
        i / (kRows * kColumns) * kRows * kColumns + i / kColumns % kRows + i % kColumns * kRows;
    ASSERT_EQ(dense[i], i < 3 || i >= kCount - 5 ? -1 : place) << i;
    ASSERT_EQ(back[place], dense[i]) << i;
  }
}

}  // namespace
}  // namespace ferry
