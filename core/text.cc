#include "core/text.h"

#include <array>
#include <cmath>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/limits.h"

namespace ferry {
namespace {

// The length of the well-formed UTF-8 character that starts `text`, or 0.
size_t CharacterLength(absl::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return 1;
  const size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC2 || lead > 0xF4 || text.size() < length) return 0;
  uint32_t point = lead & (0xFFU >> (length + 1));
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xC0) != 0x80) return 0;
    point = point << 6 | (text[i] & 0x3F);
  }
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = point >= 0xD800 && point <= 0xDFFF;
  return point >= kSmallest[length] && point <= 0x10FFFF && !surrogate ? length : 0;
}

}  // namespace

absl::StatusOr<int64_t> ParseSize(absl::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  absl::string_view number = lower;
  const bool needs_prefix = absl::ConsumeSuffix(&number, "ib");
  if (!needs_prefix) absl::ConsumeSuffix(&number, "b");
  const size_t prefix =
      number.empty() ? absl::string_view::npos : absl::string_view("kmgt").find(number.back());
  const int shift = prefix == absl::string_view::npos ? 0 : 10 * static_cast<int>(prefix + 1);
  if (shift > 0) number.remove_suffix(1);

  double value = 0;
  if ((shift > 0 || !needs_prefix) && absl::SimpleAtod(number, &value)) {
    value = std::ldexp(value, shift);
    if (value >= 0 && value < 0x1p62) return static_cast<int64_t>(value);
  }
  return InvalidArgument("%s is not a size; write it like 4096, 512M or 2GiB", Quote(text));
}

std::string FormatSize(int64_t bytes) {
  if (bytes < kKiB) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / kKiB;
  size_t unit = 0;
  for (; value >= kKiB; ++unit) value /= kKiB;
  return absl::StrFormat("%.4g %s", value, kUnits[unit]);
}

absl::StatusOr<absl::Duration> ParseTime(absl::string_view text) {
  absl::Duration time;
  if (absl::ParseDuration(absl::StripAsciiWhitespace(text), &time) && time > absl::ZeroDuration() &&
      time < absl::InfiniteDuration()) {
    return time;
  }
  return InvalidArgument("%s is not a positive time; write it like 500ms, 30s or 2m", Quote(text));
}

std::string FormatRanks(absl::Span<const int> ranks) {
  constexpr size_t kMaxRuns = 16;
  std::vector<std::string> runs;
  size_t first = 0;
  while (first < ranks.size() && runs.size() < kMaxRuns) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] - 1 == ranks[last]) ++last;
    runs.push_back(last == first ? absl::StrCat(ranks[first])
                                 : absl::StrCat(ranks[first], "-", ranks[last]));
    first = last + 1;
  }
  return absl::StrCat(
      ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(runs, ", "),
      first < ranks.size() ? absl::StrCat(" and ", ranks.size() - first, " more") : "");
}

std::string Quote(absl::string_view text) { return absl::StrCat("'", Printable(text, 256), "'"); }

std::string Printable(absl::string_view text, size_t max_bytes) {
  std::string result;
  while (!text.empty()) {
    if (result.size() >= max_bytes) return result + "...";
    const size_t length = CharacterLength(text);
    if (length == 0 || absl::ascii_iscntrl(text[0])) {
      absl::StrAppendFormat(&result, "\\x%02x", static_cast<uint8_t>(text[0]));
      text.remove_prefix(1);
    } else {
      result.append(text.data(), length);
      text.remove_prefix(length);
    }
  }
  return result;
}

absl::Status CheckName(absl::string_view what, absl::string_view name) {
  if (name.size() > kMaxNameBytes) {
    return InvalidArgument("the %s has %d bytes; shorten it to the limit of %d", what, name.size(),
                           kMaxNameBytes);
  }
  if (IsUtf8(name)) return absl::OkStatus();
  return InvalidArgument("the %s %s must be UTF-8", what, Quote(name));
}

bool IsUtf8(absl::string_view text) {
  while (!text.empty()) {
    const size_t length = CharacterLength(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

}  // namespace ferry
