// Gloo throws; nothing escapes this file. Only its buffers are used: its own collectives cannot be
// aborted safely, and its rendezvous cannot be interrupted.
#include "server/transport/gloo_transport.h"

#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <mutex>
#include <optional>
#include <set>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "core/os/resolver.h"
#include "core/os/unique_fd.h"
#include "core/text.h"
#include "gloo/transport/address.h"
#include "gloo/transport/context.h"
#include "server/runtime/descriptor_limit.h"
#include "server/transport/gloo_listening.h"

namespace ferry::server {
namespace {

namespace tcp = gloo::transport::tcp;

using Buffer = gloo::transport::UnboundBuffer;
using Buffers = std::vector<std::unique_ptr<Buffer>>;

// One thread receives for all the links of a device, so each lane of a fetch gets another.
constexpr size_t kBulkDevices = 4;

// Gloo waits five times as long for each connection.
constexpr std::chrono::seconds kConnectTimeout(2);

// Runs Gloo code, and blames a failure on the link to `node`.
template <typename Work>
absl::Status OnLink(int node, Work work) {
  try {
    if (work()) return absl::OkStatus();
    return LinksAbortedError();
  } catch (const std::exception& error) {
    return WithRanksAtFault(absl::UnavailableError(absl::StrCat("its link failed (",
                                                                Printable(error.what(), 300), ")")),
                            {node});
  }
}

// Gloo's own thread reads the sockets, and throws at bytes that make no sense, which would end the
// process. This ends only the link.
class GuardedPair : public gloo_listening::Pair {
 public:
  using gloo_listening::Pair::Pair;

  // close() keeps later events from a half-destroyed object. It does not wait for the current
  // event if that event has closed the pair, and has so woken the thread that now frees it.
  ~GuardedPair() override {
    close();
    const std::lock_guard lock(handling_);
  }

  void handleEvents(int events) override {
    const std::lock_guard handling(handling_);
    // Gloo returns at once while another thread has the lock, and the event comes straight back.
    if (!failure_ && !std::unique_lock(m_, std::try_to_lock)) return std::this_thread::yield();
    try {
      if (!failure_) gloo_listening::Pair::handleEvents(events);
    } catch (const std::exception& error) {
      failure_ = error.what();
    }
    // Gloo would spin, waiting for the bound buffer that this opcode names. No daemon sends it.
    if (rx_.nread >= sizeof(rx_.preamble) && rx_.getOpcode() == tcp::Op::SEND_BUFFER) {
      failure_ = "the peer does not speak this link's protocol";
    }
    if (!failure_) return;
    // close() holds the lock while it waits for this thread, so waiting for the lock would
    // deadlock. A socket that is shut down keeps bringing this thread back.
    if (const std::unique_lock lock(m_, std::try_to_lock); !lock) {
      shutdown(fd_, SHUT_RDWR);
    } else if (state_ != CLOSED) {
      signalException(*failure_);
    }
  }

 protected:
  // Gloo's own ends the process if the socket is not being watched. That is so when a peer resets
  // a connection as it is accepted, and when there is no route to it.
  void changeState(state next) noexcept override {
    if (next == CLOSED && fd_ >= 0) {
      try {
        device_->unregisterDescriptor(fd_, this);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      }
      ::close(std::exchange(fd_, -1));
    }
    state_ = next;
    cv_.notify_all();
  }

 private:
  std::mutex handling_;                 // Held during handleEvents().
  std::optional<std::string> failure_;  // Only Gloo's thread uses this.
};

class GuardedContext : public tcp::Context {
 public:
  using tcp::Context::Context;

  std::unique_ptr<gloo::transport::Pair>& createPair(int node) override {
    auto pair = std::make_unique<GuardedPair>(this, device_.get(), node, getTimeout());
    pair->Listen();
    return pairs_[node] = std::move(pair);
  }
};

class GlooTransport : public Transport {
 public:
  GlooTransport(const std::shared_ptr<gloo::transport::Device>& device, int node, int node_count)
      : context_(std::make_shared<GuardedContext>(std::static_pointer_cast<tcp::Device>(device),
                                                  node, node_count)) {
    context_->setTimeout(kConnectTimeout);
    addresses_.resize(node_count);
    for (int other = 0; other < node_count; ++other) {
      if (other == node) continue;
      others_.push_back(other);
      const std::vector<char> address = context_->createPair(other)->address().bytes();
      addresses_[other].assign(address.begin(), address.end());
    }
  }

  std::vector<std::string> Addresses() override { return addresses_; }

  // All nodes go in ascending order, so the lowest pair that is left can always connect.
  absl::Status Connect(const std::vector<std::string>& addresses) override {
    for (const int node : others_) {
      const absl::Status status = OnLink(node, [&] {
        context_->getPair(node)->connect({addresses[node].begin(), addresses[node].end()});
        const std::lock_guard lock(mutex_);
        return !aborted_;
      });
      if (status.ok()) continue;
      Abort();
      return status;
    }
    return absl::OkStatus();
  }

  absl::Status TransferWhile(uint64_t tag, absl::Span<const Send> sends,
                             absl::Span<const Receive> receives, absl::Duration timeout,
                             absl::FunctionRef<void()> meanwhile) override {
    // To Gloo, a wait that is too long overflows, and one of 0 has expired.
    const auto limit = absl::ToChronoMilliseconds(
        std::clamp(timeout, absl::Milliseconds(1), absl::Hours(100'000)));
    Buffers posted;
    absl::Status status = Post(tag, sends, receives, posted);
    if (status.ok()) meanwhile();
    for (size_t i = 0; status.ok() && i < receives.size(); ++i) {
      status = OnLink(receives[i].node, [&] { return posted[i]->waitRecv(limit); });
    }
    for (size_t i = 0; status.ok() && i < sends.size(); ++i) {
      status = OnLink(sends[i].node, [&] { return posted[receives.size() + i]->waitSend(limit); });
    }
    // A receive whose wait has failed is still posted, and would take late bytes.
    if (!status.ok()) Abort();
    const std::lock_guard lock(mutex_);
    running_.erase(&posted);
    return status;
  }

  void Abort() override {
    {
      const std::lock_guard lock(mutex_);
      aborted_ = true;
      // Closing a pair wakes no waiter.
      for (const Buffers* posted : running_) {
        for (const std::unique_ptr<Buffer>& buffer : *posted) {
          buffer->abortWaitRecv();
          buffer->abortWaitSend();
        }
      }
    }
    for (const int node : others_) context_->getPair(node)->close();
  }

 private:
  // Fills `posted` with the receives, and then the sends.
  absl::Status Post(uint64_t tag, absl::Span<const Send> sends, absl::Span<const Receive> receives,
                    Buffers& posted) {
    const std::lock_guard lock(mutex_);
    if (aborted_) return LinksAbortedError();
    running_.insert(&posted);
    for (const Receive& receive : receives) {
      FERRY_RETURN_IF_ERROR(OnLink(receive.node, [&] {
        posted.emplace_back(context_->createUnboundBuffer(receive.data, receive.size))
            ->recv(receive.node, tag);
        return true;
      }));
    }
    for (const Send& send : sends) {
      FERRY_RETURN_IF_ERROR(OnLink(send.node, [&] {
        auto* data = const_cast<std::byte*>(send.data);
        posted.emplace_back(context_->createUnboundBuffer(data, send.size))->send(send.node, tag);
        return true;
      }));
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<gloo::transport::Context> context_;
  std::vector<int> others_;
  std::vector<std::string> addresses_;

  std::mutex mutex_;
  std::set<const Buffers*> running_;  // By Transfer().
  bool aborted_ = false;
};

// Gloo would throw too, but leak its list of addresses, at every retry of a node that lost its own.
void ThrowUnlessBindable(const std::string& host) {
  const absl::StatusOr<AddressList> list = ResolveHost(host);
  if (!list.ok()) throw std::runtime_error(std::string(list.status().message()));
  int error = 0;
  for (const addrinfo* next = list->get(); next != nullptr; next = next->ai_next) {
    const UniqueFd probe(socket(next->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (probe.valid() && bind(probe.get(), next->ai_addr, next->ai_addrlen) == 0) return;
    error = errno;
  }
  throw std::system_error(error, std::generic_category());
}

// Its thread inherits the scheduling policy of the one that makes it.
std::shared_ptr<gloo::transport::Device> NewDevice(const std::string& host, Traffic traffic) {
  ThrowUnlessBindable(host);
  const auto make = [&] {
    const sched_param none = {};
    if (traffic == Traffic::kBulk) pthread_setschedparam(pthread_self(), SCHED_BATCH, &none);
    return std::make_shared<gloo_listening::Device>(tcp::CreateDeviceAttr(host.c_str()));
  };
  return traffic == Traffic::kBulk ? std::async(std::launch::async, make).get() : make();
}

}  // namespace

TransportFactory GlooTransportFactory(std::string host, Traffic traffic) {
  struct Shared {
    std::mutex mutex;
    std::vector<std::weak_ptr<gloo::transport::Device>> devices;
  };
  const auto shared = std::make_shared<Shared>();
  shared->devices.resize(traffic == Traffic::kBulk ? kBulkDevices : 1);
  return [host = std::move(host), traffic, shared](
             int node, int node_count) -> absl::StatusOr<std::shared_ptr<Transport>> {
    FERRY_RETURN_IF_ERROR(CheckDescriptorsToSpare(node_count));
    try {
      const std::lock_guard lock(shared->mutex);
      auto& least_used = *std::ranges::min_element(
          shared->devices, {}, [](const auto& device) { return device.use_count(); });
      std::shared_ptr<gloo::transport::Device> device = least_used.lock();
      if (device == nullptr) least_used = device = NewDevice(host, traffic);
      return std::make_shared<GlooTransport>(device, node, node_count);
    } catch (const std::exception& error) {
      return absl::UnavailableError(absl::StrFormat(
          "Gloo cannot listen on %s (%s); set --advertise to an address of this node", Quote(host),
          Printable(error.what(), 300)));
    }
  };
}

}  // namespace ferry::server
