#include "server/transport/transport_choice.h"

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "core/text.h"
#include "server/transport/gloo_transport.h"
#include "server/transport/negotiated_transport.h"
#include "server/transport/ucx_transport.h"

namespace ferry::server {
namespace {

// The name of a device with a port that is up, or empty.
std::string ActiveRdmaDevice(const std::string& folder) {
  std::error_code absent;
  for (const auto& device : std::filesystem::directory_iterator(folder, absent)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", absent)) {
      std::string state;
      std::getline(std::ifstream(port.path() / "state"), state);
      if (state.ends_with(": ACTIVE")) return device.path().filename();
    }
  }
  return "";
}

// Returns null if the daemon is to use Gloo alone.
absl::StatusOr<TransportFactory> ChooseUcx(const TransportChoice::Options& options,
                                           TransportChoice::Report& report) {
  const bool is_asked_for = options.flag == TransportFlag::kUcx;
  // Whoever can reach a UCX port can write to the daemon's memory, whatever we encrypt.
  if (is_asked_for && options.encrypts) {
    return InvalidArgument(
        "--transport ucx can neither encrypt nor authenticate; give all daemons --trusted_network, "
        "or leave it out");
  }
  report.description = options.encrypts ? "Gloo over TCP, encrypted" : "Gloo over TCP";
  const std::string device = ActiveRdmaDevice(options.rdma_devices);
  if (options.flag == TransportFlag::kGloo || (device.empty() && !is_asked_for)) return nullptr;

  report.falls_back = true;
  const std::string unused = absl::StrCat(", and not the RDMA device ", Quote(device));
  if (!is_asked_for && !options.trusts_network) {
    report.description += unused + "; to use that, give all daemons --trusted_network";
    return nullptr;
  }
  absl::StatusOr<UcxTransports> ucx =
      OpenUcx(options.ucx_library, device.empty() ? options.interface : "");
  if (!ucx.ok()) {
    const std::string cause =
        absl::StrCat(ucx.status().message(),
                     "; check that --ucx_library is installed, and what `ucx_info -d` finds");
    if (is_asked_for) return absl::UnavailableError("--transport ucx: " + cause);
    report.description += unused + ": " + cause;
    return nullptr;
  }
  report.falls_back = device.empty();
  report.description =
      absl::StrCat("UCX ", ucx->version,
                   device.empty() ? " over TCP, since no RDMA device is active; check `rdma link`"
                                  : " over RDMA, as on " + Quote(device));
  return std::move(ucx->factory);
}

}  // namespace

absl::StatusOr<TransportChoice> TransportChoice::Make(const Options& options) {
  TransportChoice choice;
  FERRY_ASSIGN_OR_RETURN(const TransportFactory ucx, ChooseUcx(options, choice.report));
  const auto factory_for = [&](Traffic traffic) {
    const bool has_gloo = options.flag != TransportFlag::kUcx;
    return NegotiatedTransportFactory(
        {has_gloo ? GlooTransportFactory(options.host, traffic) : nullptr, ucx, options.encrypts,
         [count = choice.report.fallback_count] { ++*count; }});
  };
  choice.for_groups = factory_for(Traffic::kUrgent);
  choice.for_weights = factory_for(Traffic::kBulk);
  return choice;
}

}  // namespace ferry::server
