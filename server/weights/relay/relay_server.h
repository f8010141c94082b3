#pragma once

#include <atomic>
#include <stop_token>

#include "server/cluster/cluster.h"
#include "server/runtime/quota.h"
#include "server/weights/common/peers.h"
#include "server/weights/store/relayed_copy.h"
#include "server/weights/transfer/link.h"

namespace ferry::server {

// Passes this node's copies on to its children, with a thread for each lane. Any thread may use it.
class RelayServer {
 public:
  RelayServer(Cluster& cluster, RelayedCopies& copies, LinkPool& link_pool, BlockingPool& blocking)
      : cluster_(cluster), copies_(copies), link_pool_(link_pool), blocking_(blocking) {}

  // Does not block.
  void Serve(const v1::RelayRequest& request, WeightsReply reply);

  int64_t sent_bytes() const { return sent_bytes_; }
  bool IsBusy() const { return activity_.use_count() > 1; }
  // Ends all lanes, and later ones at once.
  void Stop() { stopping_.request_stop(); }

 private:
  using Send = absl::FunctionRef<absl::Status(absl::Span<const std::byte>)>;

  absl::StatusOr<std::shared_ptr<RelayedCopy>> Admit(const v1::RelayRequest& request);
  void RunLane(const v1::RelayRequest& request, RelayedCopy* copy, WeightsReply reply);
  absl::Status SendBlocks(const v1::RelayRequest& request, RelayedCopy& copy, Send send);
  absl::Status SendFiller(int64_t size, Send send);

  Cluster& cluster_;
  RelayedCopies& copies_;
  LinkPool& link_pool_;
  BlockingPool& blocking_;
  const Quota lanes_{64 * kMaxLanes, "the relay", "lanes"};
  const std::shared_ptr<void> activity_ = std::make_shared<char>();
  std::stop_source stopping_;
  std::atomic<int64_t> sent_bytes_ = 0;
};

}  // namespace ferry::server
