#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "server/transport/transport.h"

namespace ferry::server {

// Adds the bytes that have been sent to each node to that node's counter.
class MeteredTransport : public Transport {
 public:
  MeteredTransport(std::shared_ptr<Transport> links, std::vector<std::atomic<int64_t>*> counters)
      : links_(std::move(links)), counters_(std::move(counters)) {}

  std::vector<std::string> Addresses() override { return links_->Addresses(); }
  absl::Status Connect(const std::vector<std::string>& addresses) override {
    return links_->Connect(addresses);
  }
  void Abort() override { links_->Abort(); }

  absl::Status TransferWhile(uint64_t tag, absl::Span<const Send> sends,
                             absl::Span<const Receive> receives, absl::Duration timeout,
                             absl::FunctionRef<void()> meanwhile) override {
    FERRY_RETURN_IF_ERROR(links_->TransferWhile(tag, sends, receives, timeout, meanwhile));
    for (const Send& send : sends) *counters_[send.node] += send.size;
    return absl::OkStatus();
  }

 private:
  const std::shared_ptr<Transport> links_;
  const std::vector<std::atomic<int64_t>*> counters_;
};

}  // namespace ferry::server
