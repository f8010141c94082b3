#include "core/secret.h"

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
  for (const std::string& saved : {"xy"s, "xy\n"s, " xy\r\n\r\n"s, "\xEF\xBB\xBFxy\r\n"s,
                                   "\xFF\xFEx\0y\0\r\0\n\0"s, "\xFE\xFF\0x\0y"s}) {
    EXPECT_EQ(Must(ReadSaved(saved)), "xy");
  }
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
