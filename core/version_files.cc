#include "core/version_files.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/limits.h"
#include "core/status.h"
#include "core/text.h"

namespace ferry {
namespace {

constexpr absl::string_view kFilePrefix = "tensorferry.file/";

}  // namespace

std::string TensorOfFile(absl::string_view file) { return absl::StrCat(kFilePrefix, file); }

std::optional<absl::string_view> FileInTensor(absl::string_view tensor) {
  return absl::ConsumePrefix(&tensor, kFilePrefix) ? std::optional(tensor) : std::nullopt;
}

absl::Status CheckFileName(absl::string_view file) {
  FERRY_RETURN_IF_ERROR(CheckName("file name", TensorOfFile(file)));
  constexpr size_t kLongestPart = 255;
  for (const absl::string_view part : absl::StrSplit(file, '/')) {
    if (part.empty() || part == "." || part == ".." || part.size() > kLongestPart ||
        absl::StrContains(part, '\0')) {
      return InvalidArgument("%s is no path within a folder; give one like 'tokenizer.json'",
                             Quote(file));
    }
  }
  if (absl::EndsWithIgnoreCase(file, ".safetensors") ||
      absl::EndsWithIgnoreCase(file, ".safetensors.index.json")) {
    return InvalidArgument("the file %s would be taken for the weights; publish its tensors",
                           Quote(file));
  }
  return absl::OkStatus();
}

absl::Status CheckFileSizes(int64_t count, int64_t total_bytes) {
  if (count <= kMaxFiles && total_bytes <= kMaxFileBytes) return absl::OkStatus();
  return InvalidArgument("there are %d files of %s; give up to %d, of up to %s in all", count,
                         FormatSize(total_bytes), kMaxFiles, FormatSize(kMaxFileBytes));
}

}  // namespace ferry
