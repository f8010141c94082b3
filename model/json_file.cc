#include "model/json_file.h"

#include "absl/strings/strip.h"
#include "core/limits.h"
#include "core/os/file.h"
#include "core/os/text_file.h"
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

absl::StatusOr<std::string> ReadSmallText(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const std::string bytes, ReadSmallFile(path));
  absl::StatusOr<std::string> text = DecodeText(bytes);
  FERRY_RETURN_IF_ERROR(Annotate(text.status(), Quote(path)));
  return text;
}

absl::StatusOr<nlohmann::json> ParseJsonObject(absl::string_view bytes) {
  FERRY_ASSIGN_OR_RETURN(const std::string text, DecodeText(bytes));
  try {
    // Copying or printing a value takes stack for each level.
    const auto is_shallow = [](int depth, auto&&...) { return depth < 100; };
    nlohmann::json value = nlohmann::json::parse(WithoutNonFiniteNumbers(text), is_shallow);
    if (value.is_object()) return value;
    return InvalidArgument("it has a JSON %s; give one with an object", value.type_name());
  } catch (const nlohmann::json::exception& error) {
    const absl::string_view why = error.what();
    return InvalidArgument("it is not JSON (%s); mend it, or fetch it again",
                           Printable(why.substr(why.find("] ") + 2), 200));
  }
}

}  // namespace ferry
