#include "server/comm/links.h"

#include <algorithm>
#include <condition_variable>
#include <optional>

#include "core/mutex.h"
#include "core/text.h"

namespace ferry::server {
namespace {

constexpr int kAttempts = 3;

class Linker {
 public:
  Linker(EpochId epoch_id, const Placement& placement, const GroupServices& services,
         std::stop_token stop)
      : epoch_id_(epoch_id),
        placement_(placement),
        cluster_(services.cluster),
        blocking_(services.blocking),
        stop_(std::move(stop)) {}

  // Returns null, and sets `complaint`, if linking failed in a way that is worth a retry.
  absl::StatusOr<std::shared_ptr<Transport>> Try(const TransportFactory& new_transport,
                                                 std::string& complaint) {
    FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Transport> transport,
                           new_transport(placement_.self, placement_.node_count()));
    const std::stop_callback abort(stop_,
                                   [&] { blocking_.Run([transport] { transport->Abort(); }); });
    FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                           Exchange(transport->Addresses()));
    absl::Status linked = transport->Connect(addresses);
    if (linked.ok()) linked = Greet(*transport);

    const std::string own =
        linked.ok() ? "" : "node " + Quote(cluster_.self().name()) + ": " + linked.ToString();
    FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> complaints,
                           Exchange(std::vector(placement_.node_count(), own)));
    complaint = std::ranges::max(complaints);
    return complaint.empty() ? transport : nullptr;
  }

 private:
  absl::StatusOr<std::vector<std::string>> Exchange(const std::vector<std::string>& parts) {
    struct Answer {
      Mutex mutex;
      std::condition_variable_any arrived;
      std::optional<absl::StatusOr<v1::PeerResponse>> response ABSL_GUARDED_BY(mutex);
    };
    const auto answer = std::make_shared<Answer>();
    v1::PeerRequest request;
    request.mutable_exchange()->set_epoch_id(Raw(epoch_id_));
    request.mutable_exchange()->set_node(placement_.self);
    request.mutable_exchange()->mutable_parts()->Add(parts.begin(), parts.end());
    cluster_.AskCoordinator(std::move(request), absl::Minutes(10),
                            [answer](absl::StatusOr<v1::PeerResponse> response) {
                              const MutexLock lock(answer->mutex);
                              answer->response = std::move(response);
                              answer->arrived.notify_all();
                            });

    MutexLock lock(answer->mutex);
    const auto has_arrived = [&] {
      answer->mutex.AssertHeld();
      return answer->response.has_value();
    };
    if (!answer->arrived.wait(lock, stop_, has_arrived)) {
      return absl::CancelledError("the group has ended");
    }
    FERRY_ASSIGN_OR_RETURN(const v1::PeerResponse response, *std::move(answer->response));
    if (response.parts_size() != placement_.node_count()) {
      return absl::DataLossError("the coordinator sent a malformed exchange");
    }
    return std::vector<std::string>(response.parts().begin(), response.parts().end());
  }

  absl::Status Greet(Transport& transport) {
    const uint64_t greeting = Raw(epoch_id_) + placement_.self;
    std::vector<uint64_t> heard(placement_.node_count());
    std::vector<Transport::Send> sends;
    std::vector<Transport::Receive> receives;
    for (int distance = 1; distance < placement_.node_count(); ++distance) {
      const int node = placement_.Neighbour(distance);
      sends.push_back({node, reinterpret_cast<const std::byte*>(&greeting), sizeof(greeting)});
      receives.push_back({node, reinterpret_cast<std::byte*>(&heard[node]), sizeof(greeting)});
    }
    FERRY_RETURN_IF_ERROR(
        transport.Transfer(kGreetingTag, sends, receives, cluster_.peer_timeout()));
    for (const Transport::Receive& receive : receives) {
      if (heard[receive.node] != Raw(epoch_id_) + receive.node) {
        return absl::DataLossError("handshake failed: the peer did not send this link's id");
      }
    }
    return absl::OkStatus();
  }

  const EpochId epoch_id_;
  const Placement& placement_;
  Cluster& cluster_;
  BlockingPool& blocking_;
  const std::stop_token stop_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Transport>> ConnectLinks(EpochId epoch_id,
                                                        const Placement& placement,
                                                        const GroupServices& services,
                                                        std::stop_token stop) {
  Linker linker(epoch_id, placement, services, std::move(stop));
  std::string complaint;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Transport> transport,
                           linker.Try(services.new_transport, complaint));
    if (transport != nullptr) return transport;
  }
  return absl::UnavailableError(absl::StrFormat(
      "the daemons could not link up in %d attempts (%s); they must reach each other's --advertise "
      "address on any TCP port",
      kAttempts, Printable(complaint, 400)));
}

}  // namespace ferry::server
