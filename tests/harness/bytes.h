// Test data as plain bytes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace ferry {

using Bytes = std::vector<std::byte>;

inline constexpr std::byte kGuard{0xA5};

inline Bytes RandomBytes(int64_t size, uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(size);
  for (int64_t i = 0; i < size; i += 8) {
    const uint64_t word = random();
    std::memcpy(&bytes[i], &word, std::min<int64_t>(8, size - i));
  }
  return bytes;
}

template <typename T>
Bytes BytesOf(const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const std::byte*>(values.data());
  return {first, first + values.size() * sizeof(T)};
}

template <typename T>
std::vector<T> ValuesOf(const Bytes& bytes) {
  const auto* first = reinterpret_cast<const T*>(bytes.data());
  const size_t count = bytes.size() / sizeof(T);
  return {first, first + count};
}

// Reports the first difference, and not a gigabyte of both.
inline testing::AssertionResult SameBytes(const Bytes& actual, const Bytes& expected) {
  if (actual == expected) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << actual.size() << " bytes differ from the expected " << expected.size() << " at byte "
         << std::ranges::mismatch(actual, expected).in1 - actual.begin();
}

}  // namespace ferry
