// Exact differences between two runs of bytes of one even length.
//
// A delta has an entry for each 16-bit word that differs: how many equal words come before it since
// the last entry, in base 128 with the low digit first, and then the new word.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/types/span.h"

namespace ferry {

// Returns the delta's size, or nothing if it may not fit in `delta`.
std::optional<int64_t> EncodeDelta(const std::byte* before, const std::byte* after, int64_t size,
                                   absl::Span<std::byte> delta);

// The share of 16-bit words that are equal, from 0 to 1, estimated from a few of them.
double SampleSameness(const std::byte* before, const std::byte* after, int64_t size);

// False if the delta is malformed. It never writes outside `bytes`.
bool ApplyDelta(absl::Span<const std::byte> delta, absl::Span<std::byte> bytes);

}  // namespace ferry
