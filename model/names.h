// The names of tensors and files.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace ferry {

// With # for each run of digits, so that the names of a series are equal.
std::string WithoutNumbers(absl::string_view name);

// "'a', 'b' and 'c'". A long list ends in "and 40 more".
std::string ListNames(const std::vector<std::string>& names);

}  // namespace ferry
