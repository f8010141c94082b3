#include "server/transport/memory_transport.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

namespace ferry::server {
namespace {

struct Network {
  using Route = std::tuple<int, int, uint64_t>;  // From, to and tag.

  std::mutex mutex;
  std::condition_variable changed;
  std::map<Route, std::deque<std::vector<std::byte>>> messages;
  std::set<int> closed_nodes;
};

class MemoryTransport : public Transport {
 public:
  MemoryTransport(std::shared_ptr<Network> network, int node, int node_count)
      : network_(std::move(network)), node_(node), node_count_(node_count) {}

  std::vector<std::string> Addresses() override { return std::vector<std::string>(node_count_); }
  absl::Status Connect(const std::vector<std::string>&) override { return absl::OkStatus(); }

  absl::Status Transfer(uint64_t tag, absl::Span<const Send> sends,
                        absl::Span<const Receive> receives, absl::Duration timeout) override {
    const absl::Status status = Exchange(tag, sends, receives, std::min(timeout, absl::Hours(1)));
    if (!status.ok()) Abort();
    return status;
  }

  void Abort() override {
    const std::lock_guard lock(network_->mutex);
    network_->closed_nodes.insert(node_);
    network_->changed.notify_all();
  }

 private:
  absl::Status Exchange(uint64_t tag, absl::Span<const Send> sends,
                        absl::Span<const Receive> receives, absl::Duration timeout) {
    std::unique_lock lock(network_->mutex);
    const std::set<int>& closed = network_->closed_nodes;
    if (closed.contains(node_)) return absl::CancelledError("the links were aborted");
    for (const Send& send : sends) {
      network_->messages[{node_, send.node, tag}].emplace_back(send.data, send.data + send.size);
    }
    network_->changed.notify_all();
    for (const Receive& receive : receives) {
      auto& queue = network_->messages[{receive.node, node_, tag}];
      network_->changed.wait_for(lock, absl::ToChronoMilliseconds(timeout), [&] {
        return !queue.empty() || closed.contains(node_) || closed.contains(receive.node);
      });
      if (closed.contains(node_)) return absl::CancelledError("the links were aborted");
      if (queue.empty() || std::ssize(queue.front()) != receive.size) {
        return WithRanksAtFault(absl::UnavailableError("no message, or one of another size"),
                                {receive.node});
      }
      std::ranges::copy(queue.front(), receive.data);
      queue.pop_front();
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<Network> network_;
  const int node_;
  const int node_count_;
};

}  // namespace

TransportFactory MemoryTransportFactory() {
  return [network = std::make_shared<Network>()](int node, int node_count) {
    return std::make_shared<MemoryTransport>(network, node, node_count);
  };
}

}  // namespace ferry::server
