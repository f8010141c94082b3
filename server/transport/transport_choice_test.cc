#include "server/transport/transport_choice.h"

#include <filesystem>
#include <fstream>

#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

// With a made-up RDMA device whose port is in `state`.
TransportChoice::Options OptionsWith(const std::string& state) {
  const std::filesystem::path devices = testing::TempDir() + "/infiniband";
  std::filesystem::create_directories(devices / "mlx5_0/ports/1");
  std::ofstream(devices / "mlx5_0/ports/1/state") << state << "\n";
  return {.ucx_library = "no-such-ucx.so",
          .host = "127.0.0.1",
          .interface = "lo",
          .rdma_devices = devices};
}

TEST(TransportChoiceTest, WithNoActivePortAutoIsGloo) {
  TransportChoice::Options options = OptionsWith("1: DOWN");
  options.trusts_network = true;
  const TransportChoice::Report report = Must(TransportChoice::Make(options)).report;
  EXPECT_EQ(report.description, "Gloo over TCP");
  EXPECT_FALSE(report.falls_back);
}

TEST(TransportChoiceTest, ADeviceThatGoesUnusedIsReportedWithTheCause) {
  TransportChoice::Options options = OptionsWith("4: ACTIVE");
  for (const bool is_trusted : {false, true}) {
    options.trusts_network = is_trusted;
    const TransportChoice::Report report = Must(TransportChoice::Make(options)).report;
    EXPECT_THAT(report.description,
                AllOf(StartsWith("Gloo"), HasSubstr("'mlx5_0'"),
                      HasSubstr(is_trusted ? "no-such-ucx.so" : "--trusted_network")));
    EXPECT_TRUE(report.falls_back);
  }
}

TEST(TransportChoiceTest, UcxThatWasAskedForMustLoadAndMustNotNeedEncryption) {
  TransportChoice::Options options = OptionsWith("1: DOWN");
  options.flag = TransportFlag::kUcx;
  EXPECT_THAT(TransportChoice::Make(options),
              Fails(absl::StatusCode::kUnavailable, "--ucx_library"));
  options.encrypts = true;
  EXPECT_THAT(TransportChoice::Make(options),
              Fails(absl::StatusCode::kInvalidArgument, "--trusted_network"));
}

}  // namespace
}  // namespace ferry::server
