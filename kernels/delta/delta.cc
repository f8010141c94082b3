#include "kernels/delta/delta.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace ferry {
namespace {

constexpr int64_t kWordBytes = 2;
constexpr int64_t kGroupWords = 32;
constexpr int64_t kMostDigits = 9;
constexpr uint8_t kMoreDigits = 0x80;

// Bit i is set if word i differs. The compiler vectorizes the first loop.
uint32_t ChangedWords(const std::byte* before, const std::byte* after) {
  std::array<uint16_t, kGroupWords> old_words;
  std::array<uint16_t, kGroupWords> new_words;
  std::memcpy(old_words.data(), before, sizeof(old_words));
  std::memcpy(new_words.data(), after, sizeof(new_words));
  std::array<uint8_t, kGroupWords> differs;
  for (int i = 0; i < kGroupWords; ++i) differs[i] = old_words[i] != new_words[i] ? 1 : 0;

  uint32_t mask = 0;
  for (int shift = 0; const uint64_t flags : std::bit_cast<std::array<uint64_t, 4>>(differs)) {
    // The product gathers the low bit of each byte in the top byte.
    mask |= static_cast<uint32_t>(flags * 0x0102040810204080 >> 56) << shift;
    shift += 8;
  }
  return mask;
}

uint32_t ChangedWordsOfTail(const std::byte* before, const std::byte* after, int64_t size) {
  std::array<std::byte, kGroupWords * kWordBytes> old_bytes = {};
  auto new_bytes = old_bytes;
  std::copy_n(before, size, old_bytes.begin());
  std::copy_n(after, size, new_bytes.begin());
  return ChangedWords(old_bytes.data(), new_bytes.data());
}

}  // namespace

std::optional<int64_t> EncodeDelta(const std::byte* before, const std::byte* after, int64_t size,
                                   absl::Span<std::byte> delta) {
  std::byte* out = delta.begin();
  const int64_t word_count = size / kWordBytes;
  for (int64_t first = 0, next = 0; first < word_count; first += kGroupWords) {
    const int64_t at = first * kWordBytes;
    uint32_t changed = first + kGroupWords <= word_count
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

bool ApplyDelta(absl::Span<const std::byte> delta, absl::Span<std::byte> bytes) {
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

}  // namespace ferry
