#include "core/os/secret.h"

#include <fstream>

#include "tests/harness/matchers.h"

namespace ferry {
namespace {

using std::string_literals::operator""s;

absl::StatusOr<std::string> ReadSaved(const std::string& bytes) {
  const std::string path = testing::TempDir() + "/token";
  std::ofstream(path, std::ios::binary) << bytes;
  return ReadTokenFile(path);
}

TEST(SecretTest, ReadsATokenHoweverItWasSaved) {
  for (const std::string& saved : {"xy"s, "xy\n"s, " xy\r\n\r\n"s, "\xEF\xBB\xBFxy\r\n"s}) {
    EXPECT_EQ(Must(ReadSaved(saved)), "xy");
  }
}

TEST(SecretTest, NamesAnEncodingOtherThanUtf8) {
  for (const std::string& saved :
       {"\xFF\xFEx\0y\0\r\0\n\0"s, "\xFE\xFF\0x\0y"s, "x\0y\0"s, "\0x\0y"s}) {
    EXPECT_THAT(ReadSaved(saved), IsInvalid("token file", "UTF-16", "save it as UTF-8"));
  }
  for (const std::string& saved : {"\xFF\xFE\0\0x\0\0\0"s, "\0\0\xFE\xFF\0\0\0x"s}) {
    EXPECT_THAT(ReadSaved(saved), IsInvalid("UTF-32"));
  }
  EXPECT_THAT(ReadSaved("gr\xFCn"), IsInvalid("Latin-1", "save it as UTF-8"));
}

TEST(SecretTest, RefusesWhatIsNoToken) {
  for (const std::string& saved : {""s, "\n"s, "one\ntwo\n"s, std::string(2000, 'x')}) {
    EXPECT_THAT(ReadSaved(saved), IsInvalid("one line"));
  }
  EXPECT_THAT(ReadTokenFile("/no/such"), Fails(absl::StatusCode::kNotFound, "/no/such"));
}

TEST(SecretTest, ComparesWholeSecrets) {
  EXPECT_TRUE(SecretsEqual("abc", "abc"));
  for (const char* other : {"", "ab", "abd", "abcd"}) EXPECT_FALSE(SecretsEqual(other, "abc"));
}

}  // namespace
}  // namespace ferry
