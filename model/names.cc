#include "model/names.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "core/text.h"

namespace ferry {

std::string WithoutNumbers(absl::string_view name) {
  std::string plain;
  for (const char c : name) {
    if (!absl::ascii_isdigit(c)) {
      plain += c;
    } else if (!plain.ends_with('#')) {
      plain += '#';
    }
  }
  return plain;
}

std::string ListNames(const std::vector<std::string>& names) {
  constexpr size_t kMostShown = 12;
  std::string list;
  for (size_t i = 0; i < names.size(); ++i) {
    if (i == kMostShown) return absl::StrCat(list, " and ", names.size() - i, " more");
    if (i > 0) list += i + 1 == names.size() ? " and " : ", ";
    list += Quote(names[i]);
  }
  return list;
}

}  // namespace ferry
