#include "plan/reshape.h"

#include <fstream>
#include <numeric>

#include "nlohmann/json.hpp"
#include "tests/harness/matchers.h"

namespace ferry {
namespace {

Topology FromJson(const nlohmann::json& degrees) { return {degrees[0], degrees[1], degrees[2]}; }

TEST(ReshapeTest, AgreesWithWhatDeepSpeedReturned) {
  int equal = 0, equal_with_uneven_dp = 0, refused = 0, refused_for_a_split_stage = 0;
  for (const auto& sample :
       nlohmann::json::parse(std::ifstream("plan/testdata/deepspeed_reshape.json"))) {
    SCOPED_TRACE(sample.dump());
    const Topology source = FromJson(sample["src"]), target = FromJson(sample["tgt"]);
    const absl::StatusOr<ReshapeMap> map = PlanReshape(source, target);
    EXPECT_EQ(CheckReshape(source, target), map.status());
    if (sample["map"].is_null()) {
      EXPECT_THAT(map, IsInvalid("p: "));
      ++refused;
    } else if (source.pp % target.pp != 0) {
      EXPECT_THAT(map, IsInvalid("a stage would be split"));
      ++refused_for_a_split_stage;
    } else {
      EXPECT_EQ(Must(map), sample["map"].get<ReshapeMap>());
      ++(source.dp % target.dp == 0 ? equal : equal_with_uneven_dp);
    }
  }
  EXPECT_GT(std::min({equal, equal_with_uneven_dp, refused, refused_for_a_split_stage}), 5);
}

TEST(ReshapeTest, NamesTheAxisAndTheDegreesThatWork) {
  EXPECT_THAT(CheckReshape({2, 1, 1}, {1, 2, 1}), IsInvalid("tp: cannot grow from 1 to 2"));
  EXPECT_THAT(CheckReshape({1, 6, 1}, {1, 4, 1}), IsInvalid("tp: 4", "1, 2, 3, 6"));
  EXPECT_THAT(CheckReshape({3, 2, 1}, {2, 1, 1}), IsInvalid("pp: 2", "1, 3"));
  EXPECT_THAT(CheckReshape({1, 1, 3}, {1, 1, 2}), IsInvalid("dp: 2", "1, 3"));
  EXPECT_THAT(CheckReshape({2, 2, 2}, {1, 0, 1}), IsInvalid("tp:", "at least 1"));
  EXPECT_THAT(CheckReshape({2, 2, 2}, {1, 1, -1}), IsInvalid("dp:", "at least 1"));
  EXPECT_THAT(CheckReshape({1 << 20, 1 << 30, 1 << 30}, {}), IsInvalid("limit of 1048576"));
}

TEST(ReshapeTest, ParsesTopologies) {
  EXPECT_EQ(Must(Topology::Parse("dp=8, pp=2")).ToString(), "pp=2,tp=1,dp=8");
  for (const char* bad : {"", "2,2,2", "ep=2", "tp=2,tp=4", "tp=two", "tp=99999999999"}) {
    EXPECT_THAT(Topology::Parse(bad), IsInvalid("pp=2,tp=2,dp=1")) << bad;
  }
}

}  // namespace
}  // namespace ferry
