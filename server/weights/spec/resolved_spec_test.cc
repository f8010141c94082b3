#include "server/weights/spec/resolved_spec.h"

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

TEST(ResolvedSpecTest, OnlyTheQuantizationConfigOfTheMetadataChangesTheKey) {
  const auto metadata = [](int step, absl::string_view skipped) {
    return absl::StrFormat(
        R"({"step": %d, "config": {"quantization_config": {"ignored_layers": ["%s"]}}})", step,
        skipped);
  };
  v1::Want want;
  EXPECT_EQ(ResolvedSpec::KeyOf(want, metadata(1, "a")),
            ResolvedSpec::KeyOf(want, metadata(2, "b")));
  want.set_quantization(v1::QUANTIZATION_FP8);
  EXPECT_EQ(ResolvedSpec::KeyOf(want, metadata(1, "a")),
            ResolvedSpec::KeyOf(want, metadata(2, "a")));
  EXPECT_NE(ResolvedSpec::KeyOf(want, metadata(1, "a")),
            ResolvedSpec::KeyOf(want, metadata(1, "b")));
  EXPECT_EQ(ResolvedSpec::KeyOf(want, R"({"step": 1})"), ResolvedSpec::KeyOf(want, "no JSON"));
}

}  // namespace
}  // namespace ferry::server
