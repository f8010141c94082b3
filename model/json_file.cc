#include "model/json_file.h"

#include <array>

#include "absl/strings/strip.h"
#include "core/file.h"
#include "core/limits.h"
#include "core/text.h"
#include "nlohmann/json.hpp"

namespace ferry {
namespace {

std::string WithoutNonFiniteNumbers(absl::string_view text) {
  std::string plain;
  for (bool in_string = false; !text.empty();) {
    if (!in_string &&
        (absl::ConsumePrefix(&text, "NaN") || absl::ConsumePrefix(&text, "Infinity") ||
         absl::ConsumePrefix(&text, "-Infinity"))) {
      plain += "null";
      continue;
    }
    in_string ^= text[0] == '"';
    const absl::string_view next = text.substr(0, text[0] == '\\' ? 2 : 1);
    plain.append(next.data(), next.size());
    text.remove_prefix(next.size());
  }
  return plain;
}

}  // namespace

absl::StatusOr<std::string> ReadSmallFile(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(path));
  if (file.size() > kMaxHeaderBytes) {
    return InvalidArgument("%s has %s, and the limit is %d bytes; is it the right file?",
                           Quote(path), FormatSize(file.size()), kMaxHeaderBytes);
  }
  std::string bytes(file.size(), '\0');
  FERRY_RETURN_IF_ERROR(file.Read(0, bytes.data(), file.size()));
  return bytes;
}

std::string AsUtf8Json(absl::string_view bytes) {
  const bool little_endian = absl::ConsumePrefix(&bytes, "\xFF\xFE");
  if (!little_endian && !absl::ConsumePrefix(&bytes, "\xFE\xFF")) {
    return std::string(absl::StripPrefix(bytes, "\xEF\xBB\xBF"));
  }
  std::string text;
  for (; bytes.size() >= 2; bytes.remove_prefix(2)) {
    const int unit = static_cast<uint8_t>(bytes[little_endian ? 1 : 0]) << 8 |
                     static_cast<uint8_t>(bytes[little_endian ? 0 : 1]);
    // JSON has more than ASCII only in strings, whose escapes are UTF-16's units.
    text +=
        unit < 0x80 ? std::string(1, static_cast<char>(unit)) : absl::StrFormat("\\u%04x", unit);
  }
  return text;
}

absl::StatusOr<nlohmann::json> ParseJsonObject(absl::string_view bytes) {
  try {
    // Copying or printing a value takes stack for each level.
    const auto is_shallow = [](int depth, auto&&...) { return depth < 100; };
    nlohmann::json value =
        nlohmann::json::parse(WithoutNonFiniteNumbers(AsUtf8Json(bytes)), is_shallow);
    if (value.is_object()) return value;
    return InvalidArgument("it has a JSON %s; give one with an object", value.type_name());
  } catch (const nlohmann::json::exception& error) {
    const absl::string_view why = error.what();
    return InvalidArgument("it is not JSON (%s); mend it, or fetch it again",
                           Printable(why.substr(why.find("] ") + 2), 200));
  }
}

}  // namespace ferry
