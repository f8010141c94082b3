#include "server/comm/links.h"

#include "core/text.h"
#include "server/runtime/waiting.h"

namespace ferry::server {
namespace {

class Linker {
 public:
  Linker(EpochId epoch_id, const Placement& placement, const GroupServices& services,
         AddressExchange& addresses, std::stop_token stop)
      : epoch_id_(epoch_id),
        placement_(placement),
        cluster_(services.cluster),
        blocking_(services.blocking),
        addresses_(addresses),
        stop_(std::move(stop)) {}

  // Returns null, and sets `complaint`, if linking failed in a way that is worth a retry.
  absl::StatusOr<std::shared_ptr<Transport>> Try(const TransportFactory& new_transport, int attempt,
                                                 std::string& complaint) {
    FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Transport> transport,
                           new_transport(placement_.self, placement_.node_count()));
    const std::stop_callback abort(stop_,
                                   [&] { blocking_.Run([transport] { transport->Abort(); }); });
    // A node drops addresses for an epoch that it has yet to hear of.
    FERRY_RETURN_IF_ERROR(Meet("").status());
    const absl::StatusOr<std::vector<std::string>> addresses =
        addresses_.Run(attempt, transport->Addresses(), stop_);
    absl::Status linked = addresses.ok() ? transport->Connect(*addresses) : addresses.status();
    if (linked.ok()) linked = Greet(*transport);

    const std::string own =
        linked.ok() ? "" : "node " + Quote(cluster_.self().name()) + ": " + linked.ToString();
    FERRY_ASSIGN_OR_RETURN(complaint, Meet(own));
    return complaint.empty() ? transport : nullptr;
  }

 private:
  // Waits for all the nodes, and returns the complaint of one that has any.
  absl::StatusOr<std::string> Meet(const std::string& complaint) {
    if (stop_.stop_requested()) return absl::CancelledError("the group has ended");
    v1::PeerRequest request;
    request.mutable_meet()->set_epoch_id(Raw(epoch_id_));
    request.mutable_meet()->set_node(placement_.self);
    request.mutable_meet()->set_complaint(Printable(complaint, 400));
    const Future<absl::StatusOr<v1::PeerResponse>> answer;
    cluster_.AskCoordinator(std::move(request), absl::Minutes(10), answer.Setter());
    FERRY_ASSIGN_OR_RETURN(const v1::PeerResponse response, answer.Await(stop_));
    return response.complaint();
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
  AddressExchange& addresses_;
  const std::stop_token stop_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Transport>> ConnectLinks(EpochId epoch_id,
                                                        const Placement& placement,
                                                        const GroupServices& services,
                                                        AddressExchange& addresses,
                                                        std::stop_token stop) {
  Linker linker(epoch_id, placement, services, addresses, std::move(stop));
  std::string complaint;
  for (int attempt = 0; attempt < AddressExchange::kAttempts; ++attempt) {
    FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Transport> transport,
                           linker.Try(services.new_transport, attempt, complaint));
    if (transport != nullptr) return transport;
  }
  return absl::UnavailableError(absl::StrFormat(
      "the daemons could not link up in %d attempts (%s); they must reach each other's --advertise "
      "address on any TCP port",
      AddressExchange::kAttempts, Printable(complaint, 400)));
}

}  // namespace ferry::server
