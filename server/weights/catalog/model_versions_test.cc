#include "server/weights/catalog/model_versions.h"

#include "gtest/gtest.h"

namespace ferry::server {
namespace {

// A new coordinator gets the first version of a launch from these two processes. Returns the
// process set of its roll call, or 0 if the version does not commit.
uint64_t AgreeAsTwoRanks(uint64_t first_process_id, uint64_t second_process_id,
                         uint64_t first_is_bound_to) {
  const ModelName name = {"", "m"};
  ModelVersions versions(name, MemberId{1}, [](MemberId, const v1::CatalogUpdate&) {});
  for (int rank = 0; const uint64_t process_id : {first_process_id, second_process_id}) {
    v1::ShardOffer offer;
    offer.set_launch("job");
    offer.set_rank_count(2);
    offer.set_shard_id(process_id);
    offer.set_publisher_id(process_id);
    offer.set_process_id(process_id);
    if (rank == 0) offer.set_bound_to_process_set(first_is_bound_to);
    offer.set_rank(rank++);
    versions.Offer({offer}, {});
  }
  const v1::Manifest complete = versions.TakeUnchecked().at(0);
  versions.Conclude(IdOf(complete), ModelVersions::Contents(), kLowestSerial, {});
  return versions.committed().Has(IdOf(complete)) ? complete.roll_call().process_set() : 0;
}

TEST(ModelVersionsTest, ARankThatMayHaveAgreedWithOthersNeverAgreesWithARelaunch) {
  const uint64_t process_set = AgreeAsTwoRanks(1, 2, /*first_is_bound_to=*/0);
  ASSERT_NE(process_set, 0);
  EXPECT_EQ(AgreeAsTwoRanks(1, 2, process_set), process_set);
  EXPECT_EQ(AgreeAsTwoRanks(1, 3, process_set), 0);
}

}  // namespace
}  // namespace ferry::server
