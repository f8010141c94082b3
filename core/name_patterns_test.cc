#include "core/name_patterns.h"

#include <fnmatch.h>

#include "gtest/gtest.h"

namespace ferry {
namespace {

std::vector<std::string> AllTexts(absl::string_view letters, size_t most) {
  std::vector<std::string> texts = {""};
  for (size_t i = 0; texts[i].size() < most; ++i) {
    for (const char letter : letters) texts.push_back(texts[i] + letter);
  }
  return texts;
}

TEST(NamePatternsTest, AgreesWithTheCLibrary) {
  const std::vector<std::string> names = AllTexts("a.", 6);
  for (const std::string& pattern : AllTexts("a.*", 6)) {
    for (const std::string& name : names) {
      ASSERT_EQ(MatchesPattern(pattern, name), fnmatch(pattern.c_str(), name.c_str(), 0) == 0)
          << pattern << " and " << name;
    }
  }
}

}  // namespace
}  // namespace ferry
