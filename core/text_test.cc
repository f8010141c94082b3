#include "core/text.h"

#include "core/address.h"
#include "tests/harness/matchers.h"

namespace ferry {
namespace {

TEST(TextTest, ParsesSizes) {
  EXPECT_EQ(Must(ParseSize("4096")), 4096);
  EXPECT_EQ(Must(ParseSize("512M")), 536870912);
  EXPECT_EQ(Must(ParseSize("2GiB")), 2147483648);
  EXPECT_EQ(Must(ParseSize(" 1.5 kb ")), 1536);
  for (const char* bad : {"", "M", "-1", "12iB", "1X", "nan", "inf", "1e30", "1,5G"}) {
    EXPECT_THAT(ParseSize(bad), IsInvalid("512M")) << bad;
  }
}

TEST(TextTest, ParsesTimes) {
  EXPECT_EQ(Must(ParseTime("1m30s")), absl::Seconds(90));
  for (const char* bad : {"", "10", "0", "-1s", "inf"}) {
    EXPECT_THAT(ParseTime(bad), IsInvalid("30s")) << bad;
  }
}

TEST(TextTest, FormatsRanksAsRuns) {
  EXPECT_EQ(FormatRanks({3}), "rank 3");
  EXPECT_EQ(FormatRanks({0, 1, 2, 5, 7, 8}), "ranks 0-2, 5, 7-8");
}

TEST(TextTest, QuotesKeepTextAndEscapeTheRest) {
  EXPECT_EQ(Quote("naïve %s"), "'naïve %s'");
  EXPECT_EQ(Quote("a\nb\xC3"), "'a\\x0ab\\xc3'");
  EXPECT_EQ(Printable("ééé", 3), "éé...");
}

TEST(TextTest, NamesAreShortUtf8) {
  EXPECT_OK(CheckName("name", "模型/😀"));
  EXPECT_THAT(CheckName("name", "\xED\xA0\x80"), IsInvalid("UTF-8"));
  EXPECT_THAT(CheckName("name", std::string(1025, 'a')), IsInvalid("1024"));
}

TEST(AddressTest, ParsesHostsAndPorts) {
  EXPECT_EQ(Must(HostPort::Parse("[::1]:70")).host, "::1");
  EXPECT_EQ(Must(HostPort::Parse("[::1]:70")).ToString(), "[::1]:70");
  EXPECT_EQ(Must(HostPort::Parse("node-0.rack:7070")).port, 7070);
  for (const char* bad : {"node0", "7070", ":70", "::1:70", "a:65536", "a:", "dns:///a:1"}) {
    EXPECT_THAT(HostPort::Parse(bad), IsInvalid("HOST:PORT")) << bad;
  }
}

}  // namespace
}  // namespace ferry
