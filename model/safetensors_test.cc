#include "model/safetensors.h"

#include <fstream>

#include "tests/harness/matchers.h"
#include "tests/harness/safetensors_file.h"

namespace ferry {
namespace {

absl::StatusOr<Checkpoint> Read(const std::string& bytes) {
  const std::string path = testing::TempDir() + "/my model.safetensors";
  std::ofstream(path, std::ios::binary) << bytes;
  return ReadSafetensors(path);
}

TEST(SafetensorsTest, ListsTensorsInTheOrderOfTheirBytes) {
  const Checkpoint checkpoint = Must(Read(SafetensorsFile(R"({"__metadata__": {"format": "pt"},
      "a": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [1, 5]},
      "empty": {"dtype": "F32", "shape": [0], "data_offsets": [1, 1]},
      "z\u00e9": {"dtype": "BOOL", "shape": [], "data_offsets": [0, 1]}}   )",
                                                          "\1wxyz")));
  std::vector<std::string> listed;
  for (const NamedTensor& tensor : checkpoint.tensors) {
    listed.push_back(
        tensor.name + " " + FormatTensor(tensor.dtype, tensor.shape) + " " +
        std::string(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()));
  }
  EXPECT_THAT(listed,
              testing::ElementsAre("zé bool[] \1", "empty float32[0] ", "a bfloat16[1,2] wxyz"));
}

TEST(SafetensorsTest, SaysWhatAFileIsInstead) {
  EXPECT_THAT(Read("version https://git-lfs.github.com/spec/v1\n"),
              IsInvalid("my model", "git lfs pull"));
  EXPECT_THAT(Read("PK\3\4 and so on"), IsInvalid("torch.save"));
  for (const char* junk : {"", "short", "<!DOCTYPE html><html>"}) {
    EXPECT_THAT(Read(junk), IsInvalid("no whole"));
  }
  EXPECT_THAT(ReadSafetensors(testing::TempDir()), IsInvalid("not a file"));
  EXPECT_THAT(ReadSafetensors("/no/such"), Fails(absl::StatusCode::kNotFound, "/no/such"));
}

TEST(SafetensorsTest, NamesTheTensorAtFault) {
  const auto read = [](const std::string& entry) {
    return Read(SafetensorsFile(R"({"w": )" + entry + "}", "1234"));
  };
  EXPECT_THAT(read("{"), IsInvalid("not a JSON object"));
  EXPECT_THAT(read(std::string(100'000, '[') + std::string(100'000, ']')),
              IsInvalid("'w'", "not an object"));
  EXPECT_THAT(read("{}"), IsInvalid("'w'", "no dtype"));
  EXPECT_THAT(read(R"({"dtype": "F6_E2M3"})"), IsInvalid("'F6_E2M3' is not supported", "F4"));
  EXPECT_THAT(read(R"({"dtype": "F4", "shape": [8, 1]})"), IsInvalid("[8,1]", "not whole bytes"));
  EXPECT_THAT(read(R"({"dtype": "U8", "shape": [-1]})"), IsInvalid("shape is not"));
  EXPECT_THAT(read(R"({"dtype": "U8", "shape": [4294967296, 4294967296]})"), IsInvalid("2^58"));
  EXPECT_THAT(read(R"({"dtype": "F32", "shape": [1], "data_offsets": [4, 0]})"),
              IsInvalid("4 bytes"));
  EXPECT_THAT(read(R"({"dtype": "F32", "shape": [2], "data_offsets": [0, 8]})"),
              IsInvalid("cut short"));
  EXPECT_THAT(read(R"({"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
                      "x": {"dtype": "U8", "shape": [2], "data_offsets": [2, 4]})"),
              IsInvalid("'w' and 'x' overlap"));
}

}  // namespace
}  // namespace ferry
