#include "kernels/delta/delta.h"

#include <algorithm>
#include <array>
#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/delta/delta.cc"
#include "hwy/foreach_target.h"

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kWordBytes = 2;
constexpr int64_t kGroupWords = 64;
constexpr int64_t kMostDigits = 9;
constexpr uint8_t kMoreDigits = 0x80;

// Bit i is set if word i differs.
HWY_INLINE uint64_t ChangedWords(const std::byte* before, const std::byte* after) {
  const hn::CappedTag<uint16_t, kGroupWords> d;
  const auto load = [d](const std::byte* from)
                        HWY_ATTR { return hn::LoadU(d, reinterpret_cast<const uint16_t*>(from)); };
  uint64_t changed = 0;
  for (size_t i = 0; i < kGroupWords; i += hn::Lanes(d)) {
    uint64_t bits = 0;
    hn::StoreMaskBits(d, hn::Ne(load(before + i * kWordBytes), load(after + i * kWordBytes)),
                      reinterpret_cast<uint8_t*>(&bits));
    changed |= bits << i;
  }
  return changed;
}

uint64_t ChangedWordsOfTail(const std::byte* before, const std::byte* after, int64_t size) {
  std::array<std::byte, kGroupWords * kWordBytes> old_bytes = {};
  auto new_bytes = old_bytes;
  std::copy_n(before, size, old_bytes.begin());
  std::copy_n(after, size, new_bytes.begin());
  return ChangedWords(old_bytes.data(), new_bytes.data());
}

std::optional<int64_t> EncodeDeltaImpl(const std::byte* before, const std::byte* after,
                                       int64_t size, absl::Span<std::byte> delta) {
  std::byte* out = delta.begin();
  const int64_t word_count = size / kWordBytes;
  for (int64_t first = 0, next = 0; first < word_count; first += kGroupWords) {
    const int64_t at = first * kWordBytes;
    uint64_t changed = first + kGroupWords <= word_count
                           ? ChangedWords(before + at, after + at)
                           : ChangedWordsOfTail(before + at, after + at, size - at);
    for (; changed != 0; changed &= changed - 1) {
      if (delta.end() - out < kMostDigits + kWordBytes) return std::nullopt;
      const int64_t word = first + std::countr_zero(changed);
      int64_t gap = word - next;
      for (; gap >= kMoreDigits; gap >>= 7) *out++ = static_cast<std::byte>(gap | kMoreDigits);
      *out++ = static_cast<std::byte>(gap);
      out = std::copy_n(after + word * kWordBytes, kWordBytes, out);
      next = word + 1;
    }
  }
  return out - delta.begin();
}

bool ApplyDeltaImpl(absl::Span<const std::byte> delta, absl::Span<std::byte> bytes) {
  const int64_t word_count = std::ssize(bytes) / kWordBytes;
  int64_t next = 0;
  for (const std::byte* in = delta.begin(); in != delta.end(); in += kWordBytes) {
    int64_t gap = 0;
    for (int64_t place = 0, digit = kMoreDigits; digit >= kMoreDigits; ++place) {
      if (place == kMostDigits || delta.end() - in <= kWordBytes) return false;
      digit = static_cast<int64_t>(*in++);
      gap |= (digit % kMoreDigits) << (7 * place);
    }
    if (gap >= word_count - next) return false;
    std::copy_n(in, kWordBytes, bytes.begin() + (next + gap) * kWordBytes);
    next += gap + 1;
  }
  return true;
}

}  // namespace
}  // namespace ferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry {

HWY_EXPORT(EncodeDeltaImpl);
HWY_EXPORT(ApplyDeltaImpl);

std::optional<int64_t> EncodeDelta(const std::byte* before, const std::byte* after, int64_t size,
                                   absl::Span<std::byte> delta) {
  return HWY_DYNAMIC_DISPATCH(EncodeDeltaImpl)(before, after, size, delta);
}

double SampleSameness(const std::byte* before, const std::byte* after, int64_t size) {
  constexpr int kSamples = 61;  // A prime, so as not to keep step with rows.
  if (size < 2) return 1;
  int same_count = 0;
  for (int i = 0; i < kSamples; ++i) {
    const int64_t at = size / 2 * i / kSamples * 2;
    same_count += before[at] == after[at] && before[at + 1] == after[at + 1];
  }
  return static_cast<double>(same_count) / kSamples;
}

bool ApplyDelta(absl::Span<const std::byte> delta, absl::Span<std::byte> bytes) {
  return HWY_DYNAMIC_DISPATCH(ApplyDeltaImpl)(delta, bytes);
}

}  // namespace ferry
#endif
