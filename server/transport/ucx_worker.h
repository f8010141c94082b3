#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "server/transport/transport.h"
#include "server/transport/ucx_library.h"

namespace ferry::server {

// A UCX worker, with an endpoint for each other node. For one thread at a time.
class UcxWorker {
 public:
  // An operation that has been started. Outcome() says when it has ended.
  struct Request {
    int node;
    ucs_status_ptr_t handle;
  };

  static absl::StatusOr<std::unique_ptr<UcxWorker>> Create(std::shared_ptr<const UcxLibrary> ucx,
                                                           int node, int node_count);
  ~UcxWorker();

  const std::string& address() const { return address_; }

  Request Connect(int node, const std::string& address);
  // A send ends only once it has been received, as Gloo's does. So a node may close its links
  // after its last transfer, and UCX buffers no backlog for a slow receiver.
  Request Start(uint64_t tag, const Transport::Send& send);
  Request Start(uint64_t tag, const Transport::Receive& receive);

  // Runs until UCX has nothing to do.
  void Progress();
  // UCS_INPROGRESS until the request has ended, or its node's link has failed. Frees the handle of
  // one that has ended well.
  ucs_status_t Outcome(Request& request);
  // Blocks until Progress() may have work, `other_fd` is readable, or `limit` has passed.
  void Wait(int other_fd, absl::Duration limit);

  // Ends `requests` and all endpoints. Afterwards, no buffer is touched.
  void Close(std::vector<Request> requests);

 private:
  struct Endpoint {
    ucp_ep_h handle = nullptr;
    ucs_status_t failure = UCS_OK;
  };

  UcxWorker(std::shared_ptr<const UcxLibrary> ucx, int node, int node_count)
      : ucx_(std::move(ucx)), node_(node), endpoints_(node_count) {}

  // Gives up after `limit`. Frees the handles.
  void Finish(const std::vector<ucs_status_ptr_t>& handles, absl::Duration limit);

  const std::shared_ptr<const UcxLibrary> ucx_;
  const int node_;
  std::vector<Endpoint> endpoints_;  // By node.
  ucp_worker_h worker_ = nullptr;
  int events_fd_ = -1;
  std::string address_;
};

}  // namespace ferry::server
