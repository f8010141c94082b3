#include "core/os/text_file.h"

#include <fstream>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/status.h"
#include "core/text.h"

namespace ferry {

absl::StatusOr<std::string> DecodeText(absl::string_view bytes) {
  // Without a mark, UTF-16 and UTF-32 show by the zeros beside an ASCII first character.
  if (absl::StartsWith(bytes, "\xFF\xFE") || absl::StartsWith(bytes, "\xFE\xFF") ||
      absl::StartsWith(bytes, absl::string_view("\0\0\xFE\xFF", 4)) ||
      (bytes.size() >= 2 && (bytes[0] == '\0') != (bytes[1] == '\0'))) {
    const bool is_utf32 = absl::StrContains(bytes.substr(0, 4), absl::string_view("\0\0", 2));
    return InvalidArgument("it is in %s; save it as UTF-8", is_utf32 ? "UTF-32" : "UTF-16");
  }
  absl::ConsumePrefix(&bytes, "\xEF\xBB\xBF");
  if (IsUtf8(bytes)) return std::string(bytes);
  return InvalidArgument("it is binary, or in an encoding such as Latin-1; save it as UTF-8 text");
}

absl::StatusOr<std::string> ReadAsciiFile(const std::string& path, int64_t max_bytes) {
  const std::string name = Quote(path);
  std::ifstream file(path, std::ios::binary);
  std::string bytes(max_bytes, '\0');
  if (!file || file.read(bytes.data(), max_bytes).bad()) return ErrnoError(name);
  bytes.resize(file.gcount());

  const absl::StatusOr<std::string> text = DecodeText(bytes);
  FERRY_RETURN_IF_ERROR(Annotate(text.status(), name));
  return absl::StrReplaceAll(*text, {{"\r\n", "\n"}, {"\r", "\n"}});
}

}  // namespace ferry
