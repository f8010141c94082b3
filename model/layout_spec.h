#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/status.h"

namespace ferry {

// A preset and its options, as in "megatron:tp=2,pp=3,layers=2+4+2", or the path of a layout file,
// which ends in .json. See docs/layouts.md.
struct LayoutSpec {
  // Checks only the form. MakeLayout() checks the meaning.
  static absl::StatusOr<LayoutSpec> Parse(absl::string_view text);
  std::string ToString() const;

  bool operator==(const LayoutSpec&) const = default;

  int Get(const std::string& option, int otherwise = 1) const {
    const auto found = options.find(option);
    return found == options.end() ? otherwise : found->second;
  }

  std::string preset;
  std::map<std::string, int> options;  // Each is at least 1.
  std::vector<int> layers;             // Of each pipeline stage. Default: the framework's own rule.
  std::string file;                    // If set, there is no preset.
};

}  // namespace ferry
