#include "server/transport/ucx_library.h"

#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "core/os/shared_library.h"

namespace ferry::server {
namespace {

// UCX reads these as it is loaded, or from deep within. The user's own values stay.
void SetVariables() {
  constexpr std::pair<const char*, const char*> kVariables[] = {
      // It would log to standard output, and its errors reach the caller anyway.
      {"UCX_LOG_FILE", "stderr"},
      {"UCX_LOG_LEVEL", "fatal"},
      // It would take over SIGSEGV and SIGHUP.
      {"UCX_ERROR_SIGNALS", ""},
      {"UCX_DEBUG_SIGNO", "0"},
      {"UCX_VFS_ENABLE", "n"},
      // The default segments have 8 KiB.
      {"UCX_TCP_TX_SEG_SIZE", "256K"},
      {"UCX_TCP_RX_SEG_SIZE", "256K"},
  };
  for (const auto& [name, value] : kVariables) setenv(name, value, /*overwrite=*/0);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const UcxLibrary>> UcxLibrary::Open(
    const std::string& file, const std::string& tcp_interface) {
  SetVariables();
  FERRY_ASSIGN_OR_RETURN(SharedLibrary library, SharedLibrary::Open(file));
  const auto ucx = std::make_shared<UcxLibrary>();
#define FERRY_BIND(name) library.Bind(#name, ucx->name);
  FERRY_UCX_FUNCTIONS(FERRY_BIND)
#undef FERRY_BIND
  FERRY_RETURN_IF_ERROR(library.status());
  unsigned major = 0, minor = 0, patch = 0;
  ucx->ucp_get_version(&major, &minor, &patch);
  if (tcp_interface.empty() && std::pair(major, minor) < std::pair(1U, 14U)) {  // openucx/ucx#8175
    return absl::UnavailableError(
        absl::StrFormat("UCX %d.%d aborts its process if an RDMA peer is lost as they connect, so "
                        "1.14 or later is needed",
                        major, minor));
  }

  ucp_config_t* config = nullptr;
  FERRY_RETURN_IF_ERROR(
      ucx->Check(ucx->ucp_config_read(nullptr, nullptr, &config), "reading the UCX_ variables"));
  const absl::Cleanup release = [&] { ucx->ucp_config_release(config); };
  const auto set = [&](const char* name, const std::string& value) {
    return ucx->Check(ucx->ucp_config_modify(config, name, value.c_str()), name);
  };
  FERRY_RETURN_IF_ERROR(set("TLS", tcp_interface.empty() ? "rc" : "tcp"));
  if (!tcp_interface.empty()) FERRY_RETURN_IF_ERROR(set("NET_DEVICES", tcp_interface));

  const ucp_params_t params = {
      .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
      .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP,
      .mt_workers_shared = 1};
  FERRY_RETURN_IF_ERROR(ucx->Check(
      ucx->ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &ucx->context),
      "opening the devices"));
  return ucx;
}

UcxLibrary::~UcxLibrary() {
  if (context != nullptr) ucp_cleanup(context);
}

absl::Status UcxLibrary::Check(ucs_status_t result, absl::string_view what) const {
  if (result == UCS_OK) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat(what, " failed (UCX: ", ucs_status_string(result), ")"));
}

}  // namespace ferry::server
