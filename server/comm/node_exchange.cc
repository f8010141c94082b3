#include "server/comm/node_exchange.h"

#include "core/limits.h"

namespace ferry::server {

absl::StatusOr<std::vector<std::string>> GatherStrings(const Placement& placement,
                                                       Transport* transport, uint64_t tag,
                                                       std::string own) {
  std::vector<std::string> strings(placement.node_count());
  std::vector<int64_t> sizes(placement.node_count());
  sizes[placement.self] = std::ssize(own);
  strings[placement.self] = std::move(own);
  if (placement.node_count() == 1) return strings;

  const auto exchange = [&](auto buffer_of) {
    std::vector<Transport::Send> sends;
    std::vector<Transport::Receive> receives;
    const Transport::Receive mine = buffer_of(placement.self);
    for (int distance = 1; distance < placement.node_count(); ++distance) {
      sends.push_back({placement.Neighbour(distance), mine.data, mine.size});
      receives.push_back(buffer_of(placement.Neighbour(distance)));
    }
    return transport->Transfer(tag, sends, receives, kNoTimeout);
  };
  FERRY_RETURN_IF_ERROR(exchange(
      [&](int node) { return Transport::Receive{node, BytesOf(&sizes[node]), sizeof(int64_t)}; }));
  for (int node = 0; node < placement.node_count(); ++node) {
    if (sizes[node] < 0 || sizes[node] > kMaxMessageBytes) {
      return absl::DataLossError("a peer sent a bad length");
    }
    strings[node].resize(sizes[node]);
  }
  FERRY_RETURN_IF_ERROR(exchange([&](int node) {
    return Transport::Receive{node, BytesOf(strings[node].data()), sizes[node]};
  }));
  return strings;
}

}  // namespace ferry::server
