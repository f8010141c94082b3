#include <filesystem>
#include <fstream>
#include <sstream>

#include <algorithm>
#include "gtest/gtest.h"
#include "tests/fuzz/targets.h"

namespace ferry::fuzz {
namespace {

using CorpusTest = testing::TestWithParam<Target>;
INSTANTIATE_TEST_SUITE_P(, CorpusTest, testing::ValuesIn(AllTargets()),
                         [](const auto& info) { return info.param.name; });

// Otherwise the fuzzer would start outside of the code that it is meant for.
TEST_P(CorpusTest, AcceptsItsSeeds) {
  for (int i = 0; const std::string& seed : GetParam().seeds) {
    EXPECT_TRUE(GetParam().run(seed)) << "seed " << i;
    EXPECT_NO_THROW(GetParam().run(seed.substr(0, seed.size() / 2))) << "seed " << i;
    ++i;
  }
}

TEST(FoundTest, WhatTheFuzzersFoundDoesNoHarm) {
  const std::vector<Target> targets = AllTargets();
  for (const auto& file : std::filesystem::directory_iterator("tests/fuzz/found")) {
    const std::string name = file.path().filename();
    const auto target = std::ranges::find(targets, name.substr(0, name.find('-')), &Target::name);
    ASSERT_NE(target, targets.end()) << name;
    std::ostringstream input;
    input << std::ifstream(file.path(), std::ios::binary).rdbuf();
    EXPECT_NO_THROW(target->run(input.str())) << name;
  }
}

}  // namespace
}  // namespace ferry::fuzz
