#include "server/weights/spec/target.h"

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

TEST(TargetTest, OnlyTheQuantizationConfigOfTheMetadataChangesTheKey) {
  const auto metadata = [](int step, absl::string_view skipped) {
    return absl::StrFormat(
        R"({"step": %d, "config": {"quantization_config": {"ignored_layers": ["%s"]}}})", step,
        skipped);
  };
  v1::Want want;
  EXPECT_EQ(Target::KeyOf(want, metadata(1, "a")), Target::KeyOf(want, metadata(2, "b")));
  want.set_quantization(v1::QUANTIZATION_FP8);
  EXPECT_EQ(Target::KeyOf(want, metadata(1, "a")), Target::KeyOf(want, metadata(2, "a")));
  EXPECT_NE(Target::KeyOf(want, metadata(1, "a")), Target::KeyOf(want, metadata(1, "b")));
  EXPECT_EQ(Target::KeyOf(want, R"({"step": 1})"), Target::KeyOf(want, "no JSON"));
}

}  // namespace
}  // namespace ferry::server
