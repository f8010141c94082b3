#include "core/text_file.h"

#include <fstream>

#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/status.h"
#include "core/text.h"

namespace ferry {
namespace {

// Keeps the low byte of each ASCII character, and spoils any other.
std::string NarrowUtf16(absl::string_view text, bool little_endian) {
  std::string narrow;
  for (size_t i = 0; i + 1 < text.size(); i += 2) {
    const char low = text[little_endian ? i : i + 1];
    const char high = text[little_endian ? i + 1 : i];
    narrow.push_back(high == 0 ? low : '\xFF');
  }
  return narrow;
}

}  // namespace

absl::StatusOr<std::string> ReadAsciiFile(const std::string& path, int64_t max_bytes) {
  const std::string name = Quote(path);
  std::ifstream file(path, std::ios::binary);
  std::string bytes(max_bytes, '\0');
  if (!file || file.read(bytes.data(), max_bytes).bad()) return ErrnoError(name);
  bytes.resize(file.gcount());

  absl::string_view text = bytes;
  const bool little_endian = absl::ConsumePrefix(&text, "\xFF\xFE");
  const std::string narrow = little_endian || absl::ConsumePrefix(&text, "\xFE\xFF")
                                 ? NarrowUtf16(text, little_endian)
                                 : std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
  return absl::StrReplaceAll(narrow, {{"\r\n", "\n"}, {"\r", "\n"}});
}

}  // namespace ferry
