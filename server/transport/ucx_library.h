#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <string>

#include "core/status.h"

namespace ferry::server {

#define FERRY_UCX_FUNCTIONS(X)  \
  X(ucp_cleanup)                \
  X(ucp_config_modify)          \
  X(ucp_config_read)            \
  X(ucp_config_release)         \
  X(ucp_ep_close_nbx)           \
  X(ucp_ep_create)              \
  X(ucp_ep_flush_nbx)           \
  X(ucp_get_version)            \
  X(ucp_get_version_string)     \
  X(ucp_init_version)           \
  X(ucp_request_cancel)         \
  X(ucp_request_check_status)   \
  X(ucp_request_free)           \
  X(ucp_tag_recv_nbx)           \
  X(ucp_tag_send_sync_nbx)      \
  X(ucp_worker_arm)             \
  X(ucp_worker_create)          \
  X(ucp_worker_destroy)         \
  X(ucp_worker_flush_nbx)       \
  X(ucp_worker_get_address)     \
  X(ucp_worker_get_efd)         \
  X(ucp_worker_progress)        \
  X(ucp_worker_release_address) \
  X(ucs_status_string)

// UCX, opened at run time, with one context. Any thread may use it.
struct UcxLibrary {
  // Uses the RDMA devices alone, or with `tcp_interface`, TCP alone: UCX would otherwise fall back
  // from one to the other in silence. Call before any thread starts, since it sets variables.
  static absl::StatusOr<std::shared_ptr<const UcxLibrary>> Open(const std::string& file,
                                                                const std::string& tcp_interface);
  ~UcxLibrary();

  // Unavailable, with UCX's text, unless `result` is UCS_OK.
  absl::Status Check(ucs_status_t result, absl::string_view what) const;

#define FERRY_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  FERRY_UCX_FUNCTIONS(FERRY_DECLARE)
#undef FERRY_DECLARE

  ucp_context_h context = nullptr;
};

}  // namespace ferry::server
