#include "server/transport/ucx_worker.h"

#include <poll.h>

#include <algorithm>
#include <array>

#include "absl/time/clock.h"

namespace ferry::server {
namespace {

constexpr ucp_request_param_t kPlain = {};

// UCX matches by tag alone, so the sender takes the top 16 bits. Our tags keep their own top bit
// and their lowest 47.
ucp_tag_t TagOf(int sender, uint64_t tag) {
  constexpr uint64_t kLowBits = (uint64_t{1} << 47) - 1;
  return static_cast<uint64_t>(sender) << 48 | (tag >> 63) << 47 | (tag & kLowBits);
}

}  // namespace

absl::StatusOr<std::unique_ptr<UcxWorker>> UcxWorker::Create(std::shared_ptr<const UcxLibrary> ucx,
                                                             int node, int node_count) {
  std::unique_ptr<UcxWorker> self(new UcxWorker(ucx, node, node_count));
  const auto check = [&](ucs_status_t result) { return ucx->Check(result, "opening a link"); };
  const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  FERRY_RETURN_IF_ERROR(check(ucx->ucp_worker_create(ucx->context, &params, &self->worker_)));
  FERRY_RETURN_IF_ERROR(check(ucx->ucp_worker_get_efd(self->worker_, &self->events_fd_)));
  ucp_address_t* address = nullptr;
  size_t size = 0;
  FERRY_RETURN_IF_ERROR(check(ucx->ucp_worker_get_address(self->worker_, &address, &size)));
  self->address_.assign(reinterpret_cast<const char*>(address), size);
  ucx->ucp_worker_release_address(self->worker_, address);
  return self;
}

UcxWorker::~UcxWorker() {
  if (worker_ != nullptr) ucx_->ucp_worker_destroy(worker_);
}

UcxWorker::Request UcxWorker::Connect(int node, const std::string& address) {
  Endpoint& endpoint = endpoints_[node];
  const auto on_failure = [](void* failed, ucp_ep_h, ucs_status_t failure) {
    static_cast<Endpoint*>(failed)->failure = failure;
  };
  const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                  .address = reinterpret_cast<const ucp_address_t*>(address.data()),
                                  .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                  .err_handler = {on_failure, &endpoint}};
  ucp_ep_h handle = nullptr;
  const ucs_status_t created = ucx_->ucp_ep_create(worker_, &params, &handle);
  if (created != UCS_OK) return {node, UCS_STATUS_PTR(created)};  // NOLINT(*-int-to-ptr)
  endpoint.handle = handle;
  return {node, ucx_->ucp_ep_flush_nbx(handle, &kPlain)};
}

UcxWorker::Request UcxWorker::Start(uint64_t tag, const Transport::Send& send) {
  const Endpoint& endpoint = endpoints_[send.node];
  if (endpoint.handle == nullptr || endpoint.failure != UCS_OK) {
    return {send.node, UCS_STATUS_PTR(UCS_ERR_NOT_CONNECTED)};  // NOLINT(*-int-to-ptr)
  }
  return {send.node, ucx_->ucp_tag_send_sync_nbx(endpoint.handle, send.data, send.size,
                                                 TagOf(node_, tag), &kPlain)};
}

UcxWorker::Request UcxWorker::Start(uint64_t tag, const Transport::Receive& receive) {
  return {receive.node, ucx_->ucp_tag_recv_nbx(worker_, receive.data, receive.size,
                                               TagOf(receive.node, tag), ~ucp_tag_t{0}, &kPlain)};
}

void UcxWorker::Progress() {
  while (ucx_->ucp_worker_progress(worker_) != 0) continue;
}

ucs_status_t UcxWorker::Outcome(Request& request) {
  if (!UCS_PTR_IS_PTR(request.handle)) return UCS_PTR_STATUS(request.handle);
  const ucs_status_t outcome = ucx_->ucp_request_check_status(request.handle);
  if (outcome == UCS_OK) ucx_->ucp_request_free(std::exchange(request.handle, nullptr));
  // A receive belongs to no endpoint, so UCX leaves it waiting when its sender fails.
  const ucs_status_t failure = endpoints_[request.node].failure;
  return outcome == UCS_INPROGRESS && failure != UCS_OK ? failure : outcome;
}

void UcxWorker::Wait(int other_fd, absl::Duration limit) {
  if (ucx_->ucp_worker_arm(worker_) != UCS_OK) return;
  std::array<pollfd, 2> watched = {{{events_fd_, POLLIN}, {other_fd, POLLIN}}};
  poll(watched.data(), watched.size(), static_cast<int>(absl::ToInt64Milliseconds(limit)));
}

void UcxWorker::Close(std::vector<Request> requests) {
  // The acknowledgement of the last receive may be unsent yet, and its sender would then fail.
  if (requests.empty()) {
    Finish({ucx_->ucp_worker_flush_nbx(worker_, &kPlain)}, absl::Milliseconds(100));
  }
  std::vector<ucs_status_ptr_t> handles;
  for (const Request& request : requests) {
    if (!UCS_PTR_IS_PTR(request.handle)) continue;
    ucx_->ucp_request_cancel(worker_, handles.emplace_back(request.handle));
  }
  constexpr ucp_request_param_t kForce = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                          .flags = UCP_EP_CLOSE_FLAG_FORCE};
  for (const Endpoint& endpoint : endpoints_) {
    if (endpoint.handle != nullptr)
      handles.push_back(ucx_->ucp_ep_close_nbx(endpoint.handle, &kForce));
  }
  Finish(handles, absl::Milliseconds(100));
  ucx_->ucp_worker_destroy(std::exchange(worker_, nullptr));
}

void UcxWorker::Finish(const std::vector<ucs_status_ptr_t>& handles, absl::Duration limit) {
  const absl::Time deadline = absl::Now() + limit;
  for (void* const handle : handles) {
    if (!UCS_PTR_IS_PTR(handle)) continue;
    for (Progress(); ucx_->ucp_request_check_status(handle) == UCS_INPROGRESS; Progress()) {
      if (absl::Now() > deadline) break;
      Wait(-1, absl::Milliseconds(1));
    }
    ucx_->ucp_request_free(handle);
  }
}

}  // namespace ferry::server
