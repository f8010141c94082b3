#include "server/transport/memory_transport.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>

#include "absl/strings/numbers.h"
#include "core/mutex.h"
#include "core/status.h"

namespace ferry::server {
namespace {

struct Network {
  // By sending node and tag.
  using Inbox = std::map<std::pair<int, uint64_t>, std::deque<std::vector<std::byte>>>;

  Mutex mutex;
  std::condition_variable changed;
  std::map<int, Inbox> open ABSL_GUARDED_BY(mutex);  // By address.
  int address_count ABSL_GUARDED_BY(mutex) = 0;
};

class MemoryTransport : public Transport {
 public:
  MemoryTransport(std::shared_ptr<Network> network, int node, int node_count)
      : network_(std::move(network)), node_(node), addresses_(node_count) {
    const MutexLock lock(network_->mutex);
    network_->open[address_ = ++network_->address_count];
  }
  ~MemoryTransport() override { Abort(); }

  std::vector<std::string> Addresses() override {
    return std::vector(addresses_.size(), std::to_string(address_));
  }

  absl::Status Connect(const std::vector<std::string>& addresses) override {
    for (size_t node = 0; node < addresses_.size(); ++node) {
      if (std::cmp_not_equal(node, node_) &&
          !absl::SimpleAtoi(addresses[node], &addresses_[node])) {
        return absl::UnavailableError("a node's address is malformed");
      }
    }
    return absl::OkStatus();
  }

  absl::Status TransferWhile(uint64_t tag, absl::Span<const Send> sends,
                             absl::Span<const Receive> receives, absl::Duration timeout,
                             absl::FunctionRef<void()> meanwhile) override {
    meanwhile();
    const absl::Status status = Exchange(tag, sends, receives, std::min(timeout, absl::Hours(1)));
    if (!status.ok()) Abort();
    return status;
  }

  void Abort() override {
    const MutexLock lock(network_->mutex);
    network_->open.erase(address_);
    network_->changed.notify_all();
  }

 private:
  absl::Status Exchange(uint64_t tag, absl::Span<const Send> sends,
                        absl::Span<const Receive> receives, absl::Duration timeout) {
    MutexLock lock(network_->mutex);
    auto& open = network_->open;
    if (!open.contains(address_)) return LinksAbortedError();
    for (const Send& send : sends) {
      if (!open.contains(addresses_[send.node])) continue;
      open[addresses_[send.node]][{node_, tag}].emplace_back(send.data, send.data + send.size);
    }
    network_->changed.notify_all();
    for (const Receive& receive : receives) {
      const std::pair route(receive.node, tag);
      network_->changed.wait_for(lock, absl::ToChronoMilliseconds(timeout), [&] {
        network_->mutex.AssertHeld();
        return !open.contains(address_) || !open.contains(addresses_[receive.node]) ||
               !open[address_][route].empty();
      });
      if (!open.contains(address_)) return LinksAbortedError();
      auto& queue = open[address_][route];
      if (queue.empty() || std::ssize(queue.front()) > receive.size ||
          (!receive.may_be_shorter && std::ssize(queue.front()) < receive.size)) {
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
  int address_ = 0;
  std::vector<int> addresses_;  // By node.
};

}  // namespace

TransportFactory MemoryTransportFactory() {
  return [network = std::make_shared<Network>()](int node, int node_count) {
    return std::make_shared<MemoryTransport>(network, node, node_count);
  };
}

}  // namespace ferry::server
