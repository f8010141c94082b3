#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace ferry {

// XXH3's 64 bits. It shows accidents, and not forgery.
uint64_t Checksum(const void* data, int64_t size, uint64_t seed = 0);

// A shard has a checksum for each *stretch* of this many bytes. A stretch is short, so that a
// reader of a few columns does not pay for whole rows.
inline constexpr int64_t kStretchBytes = 4096;

constexpr int64_t StretchCount(int64_t bytes) {
  return (bytes + kStretchBytes - 1) / kStretchBytes;
}

// Writes the checksum of each stretch of `bytes`, of which the last may be shorter.
void ChecksumStretches(absl::Span<const std::byte> bytes, uint64_t* checksums);

inline uint64_t ChecksumOfText(absl::string_view text, uint64_t seed = 0) {
  return Checksum(text.data(), std::ssize(text), seed);
}

template <typename T>
uint64_t ChecksumOfValues(absl::Span<const T> values, uint64_t seed = 0) {
  return Checksum(values.data(), values.size() * sizeof(T), seed);
}

}  // namespace ferry
