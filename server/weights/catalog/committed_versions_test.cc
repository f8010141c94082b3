#include "server/weights/catalog/committed_versions.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::server {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr MemberId kThisCoordinator{100};
constexpr MemberId kEarlierCoordinator{200};

// Two holders, 1 and 2. A version's id is its label too.
class CommittedVersionsTest : public testing::Test {
 protected:
  static v1::Manifest ManifestOf(uint64_t id, uint64_t serial, MemberId coordinator,
                                 bool is_replicated = false) {
    v1::Manifest manifest;
    manifest.mutable_info()->set_id(id);
    manifest.mutable_info()->set_version(static_cast<int64_t>(id));
    manifest.mutable_info()->set_serial(serial);
    manifest.set_coordinator_id(Raw(coordinator));
    manifest.set_keep(1);
    manifest.set_wants_saving(true);
    for (int part = 0; part < 2; ++part) {
      manifest.add_holders()->set_id(part + 1);
      v1::Manifest::Shard& shard = *manifest.add_shards();
      shard.set_holder(part);
      shard.set_layout_id(is_replicated ? 0 : part);
    }
    return manifest;
  }

  void Report(const v1::Manifest& manifest, int part, v1::DiskState disk, bool has_failed = false) {
    v1::CatalogRequest::Report report;
    report.set_version_id(manifest.info().id());
    *report.mutable_manifest() = manifest;
    report.set_holder(part);
    report.set_disk(disk);
    if (has_failed) report.mutable_error()->set_message("the disk is full");
    ASSERT_TRUE(committed_.OnReport(report, manifest.holders(part), {}).ok());
  }
  void ReportBoth(const v1::Manifest& manifest, v1::DiskState disk = v1::DISK_STATE_VERIFIED) {
    for (const int part : {0, 1}) Report(manifest, part, disk);
  }
  v1::Manifest Commit(uint64_t id, bool is_replicated = false) {
    const v1::Manifest manifest = ManifestOf(id, id, kThisCoordinator, is_replicated);
    committed_.Commit(manifest, nullptr, {});
    return manifest;
  }
  // The id of the version that is found, or 0.
  uint64_t Found(const v1::CatalogRequest::Find& request = {}) const {
    const CommittedVersions::Match match = committed_.Find({request, drops_});
    return match.found ? match.found->manifest().info().id() : 0;
  }

  // What holder 1 is told.
  std::vector<uint64_t> saved_, erased_;
  DropLog drops_;
  CommittedVersions committed_{
      {"", "m"}, kThisCoordinator, [this](MemberId member, const v1::CatalogUpdate& update) {
        if (member != MemberId{1}) return;
        if (update.save_version_id() != 0) saved_.push_back(update.save_version_id());
        for (const uint64_t id : update.replaced_version_ids()) erased_.push_back(id);
        for (const uint64_t id : update.discarded_version_ids()) erased_.push_back(id);
      }};
};

TEST_F(CommittedVersionsTest, OnlyTheNewestVersionsFailedSaveHoldsOlderOnesBack) {
  std::vector<v1::Manifest> manifests;
  for (const uint64_t id : {1, 2, 3}) {
    manifests.emplace_back(ManifestOf(id, id, kThisCoordinator)).set_keep(3);
  }
  for (const int index : {2, 1}) {
    for (const int part : {0, 1}) Report(manifests[index], part, v1::DISK_STATE_NONE, true);
  }
  ReportBoth(manifests[0], v1::DISK_STATE_NONE);
  EXPECT_THAT(saved_, IsEmpty());
  ReportBoth(manifests[2]);
  EXPECT_THAT(saved_, ElementsAre(1));
}

TEST_F(CommittedVersionsTest, AReaderOfARetiredVersionIsNotGivenAnEarlierCoordinatorsHigherSerial) {
  for (const uint64_t id : {1, 2}) ReportBoth(Commit(id));
  committed_.OnMemberLost({.member_id = MemberId{2}}, {});
  ReportBoth(ManifestOf(60, 60, kEarlierCoordinator));
  v1::CatalogRequest::Find request;
  request.add_failed_attempt_ids(committed_.newest()->ToFound().attempt_id());
  EXPECT_EQ(Found(request), 60);
  request.mutable_selector()->set_newer_than(1);
  EXPECT_EQ(Found(request), 0);
}

TEST_F(CommittedVersionsTest, AVersionThatARunHasLeftBehindStaysSoWhenItsHolderComesBack) {
  v1::Manifest left = ManifestOf(60, 1, kEarlierCoordinator);
  left.add_runs("old");
  for (const uint64_t label : {59, 61, 62}) {
    v1::Manifest manifest = ManifestOf(label, label, kThisCoordinator);
    manifest.add_runs("new");
    committed_.Commit(manifest, nullptr, {});
    ReportBoth(manifest);
  }
  ReportBoth(left);
  v1::CatalogRequest::Find request;
  request.mutable_selector()->set_version(60);
  EXPECT_EQ(Found(request), 60);
  request.mutable_selector()->set_newer_than(0);
  EXPECT_FALSE(committed_.Find({request, drops_, "new"}).found.has_value());
}

TEST_F(CommittedVersionsTest, AStoredVersionStaysUntilEveryHolderHasVerifiedALaterOne) {
  ReportBoth(Commit(1));
  const v1::Manifest second = Commit(2);
  Report(second, 0, v1::DISK_STATE_VERIFIED);
  Report(second, 1, v1::DISK_STATE_UNVERIFIED);
  EXPECT_THAT(erased_, IsEmpty());
  Report(second, 1, v1::DISK_STATE_VERIFIED);
  EXPECT_THAT(erased_, ElementsAre(1));
}

TEST_F(CommittedVersionsTest, ASlowDiskSkipsToTheNewestVersion) {
  const v1::Manifest first = Commit(1);
  Commit(2);
  Commit(3);
  ReportBoth(first);
  EXPECT_THAT(saved_, ElementsAre(1, 3));
  EXPECT_THAT(erased_, ElementsAre(2));
}

TEST_F(CommittedVersionsTest, WhenTwoHistoriesMeetNeitherIsErasedAndThisCoordinatorsIsTheNewer) {
  ReportBoth(Commit(1));
  ReportBoth(ManifestOf(7, /*serial=*/1000, kEarlierCoordinator));
  EXPECT_THAT(erased_, IsEmpty());
  EXPECT_EQ(Found(), 1);
  v1::CatalogRequest::Find after_the_first;
  after_the_first.mutable_selector()->set_newer_than(1);
  EXPECT_EQ(Found(after_the_first), 0);
  ReportBoth(Commit(1001));
  EXPECT_THAT(erased_, ElementsAre(1, 7));
}

TEST_F(CommittedVersionsTest, AVersionOutlivesAHolderOnlyIfItHasAReplica) {
  Commit(1, /*is_replicated=*/true);
  committed_.OnMemberLost({MemberId{2}, "gone"}, {});
  EXPECT_EQ(committed_.newest()->UnavailableReason(), "");
  Commit(2);
  committed_.OnMemberLost({MemberId{2}, "gone"}, {});
  EXPECT_EQ(committed_.newest()->UnavailableReason(), "gone");
}

TEST_F(CommittedVersionsTest, AReadersOwnCopyIsFoundUnlessItWasDropped) {
  v1::CatalogRequest::Find request;
  v1::CatalogRequest::Find::CachedVersion& cached = *request.add_cached();
  cached.set_id(5);
  cached.set_serial(5);
  EXPECT_EQ(Found(request), 5);
  v1::Drop drop;
  drop.set_model("m");
  drop.set_serial(6);
  drops_.Add(drop);
  EXPECT_EQ(Found(request), 0);
}

v1::Mark TagOf(uint64_t id, uint64_t serial, MemberId coordinator) {
  v1::Mark mark;
  mark.set_version_id(id);
  mark.set_serial(serial);
  mark.set_coordinator_id(Raw(coordinator));
  mark.set_tag("best");
  return mark;
}

TEST_F(CommittedVersionsTest, APinnedVersionThatTheDisksSkippedIsSavedBeforeTheNewest) {
  const v1::Manifest first = Commit(1);
  const v1::Manifest tagged = Commit(2);
  committed_.SetMarks({TagOf(2, 2, kThisCoordinator)}, {});
  const v1::Manifest awaited = Commit(3);
  committed_.AwaitDisk(VersionId{3}, Instant() + std::chrono::seconds(1), {});
  Commit(4);
  Commit(5);
  for (const v1::Manifest& written : {first, awaited, tagged}) ReportBoth(written);
  EXPECT_THAT(saved_, ElementsAre(1, 3, 2, 5));
  EXPECT_THAT(erased_, ElementsAre(4, 1));
}

TEST_F(CommittedVersionsTest, IfTwoHistoriesGaveOneTagBothVersionsStayAndOursHasIt) {
  ReportBoth(ManifestOf(1, 900, kEarlierCoordinator));
  committed_.SetMarks({TagOf(2, 3, kThisCoordinator), TagOf(1, 901, kEarlierCoordinator)}, {});
  for (const uint64_t id : {2, 4, 5}) ReportBoth(Commit(id));
  EXPECT_THAT(erased_, ElementsAre(4));
  EXPECT_EQ(committed_.MarksOfTag("best").at(0)->version_id(), 2);
}

}  // namespace
}  // namespace ferry::server
