#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace ferry {

// XXH3's 64 bits. It shows accidents, and not forgery.
uint64_t Checksum(const void* data, int64_t size, uint64_t seed = 0);

inline uint64_t ChecksumOfText(absl::string_view text, uint64_t seed = 0) {
  return Checksum(text.data(), std::ssize(text), seed);
}

template <typename T>
uint64_t ChecksumOfValues(absl::Span<const T> values, uint64_t seed = 0) {
  return Checksum(values.data(), values.size() * sizeof(T), seed);
}

}  // namespace ferry
