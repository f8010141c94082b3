// Layouts that come from a file, and so need no family. The file is a ferry.v1.Layout as JSON.
#pragma once

#include <string>
#include <vector>

#include "core/layout.h"

namespace ferry {

// The name of the layout's file in a folder of rank files that were written by it.
inline constexpr char kLayoutFileName[] = "ferry-layout.json";

// The result has passed CheckLayout(), and has at least one rank.
absl::StatusOr<Layout> ParseLayoutJson(const std::string& text);
absl::StatusOr<Layout> ReadLayoutFile(const std::string& path);

absl::StatusOr<std::string> ToLayoutJson(const Layout& layout);

// One rank, with each tensor whole under its own name.
Layout WholeTensors(std::vector<TensorSpec> tensors);

// Gives the layout's tensors and buffers the dtypes of `source`, the tensors of a whole model.
// InvalidArgument, naming the tensors, if the layout wants one that the source lacks or has in
// another shape, or has no place for one that matches no pattern of `ignore`.
absl::StatusOr<Layout> FitLayout(Layout layout, const std::vector<TensorSpec>& source,
                                 const std::vector<std::string>& ignore);

}  // namespace ferry
