#include "model/layout_spec.h"

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/text.h"

namespace ferry {
namespace {

absl::Status AddOption(absl::string_view option, LayoutSpec& spec) {
  const std::pair<absl::string_view, absl::string_view> sides =
      absl::StrSplit(option, absl::MaxSplits('=', 1));
  const std::string name(absl::StripAsciiWhitespace(sides.first));
  if (name == "layers" ? !spec.layers.empty() : spec.options.contains(name)) {
    return InvalidArgument("%s is given twice; leave one out", Quote(name));
  }
  if (name != "layers") {
    if (absl::SimpleAtoi(sides.second, &spec.options[name]) && spec.options[name] > 0) {
      return absl::OkStatus();
    }
    return InvalidArgument("%s is not an option; write it like tp=2, with a number from 1",
                           Quote(option));
  }
  for (const absl::string_view count : absl::StrSplit(sides.second, '+')) {
    if (!absl::SimpleAtoi(count, &spec.layers.emplace_back()) || spec.layers.back() < 0) {
      return InvalidArgument("%s is not a count for each stage; write it like layers=2+4+2",
                             Quote(option));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LayoutSpec> LayoutSpec::Parse(absl::string_view text) {
  const std::string lower = absl::AsciiStrToLower(text);
  if (lower.ends_with(".json")) return LayoutSpec{.file = std::string(text)};
  const std::pair<absl::string_view, absl::string_view> sides =
      absl::StrSplit(lower, absl::MaxSplits(':', 1));
  LayoutSpec spec = {std::string(absl::StripAsciiWhitespace(sides.first))};
  for (const absl::string_view option : absl::StrSplit(sides.second, ',', absl::SkipWhitespace())) {
    FERRY_RETURN_IF_ERROR(Annotate(AddOption(option, spec), "the layout " + Quote(text)));
  }
  return spec;
}

std::string LayoutSpec::ToString() const {
  if (!file.empty()) return file;
  std::vector<std::string> parts;
  for (const auto& [name, value] : options) parts.push_back(absl::StrCat(name, "=", value));
  if (!layers.empty()) parts.push_back("layers=" + absl::StrJoin(layers, "+"));
  return absl::StrCat(preset, parts.empty() ? "" : ":", absl::StrJoin(parts, ","));
}

}  // namespace ferry
