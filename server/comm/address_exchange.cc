#include "server/comm/address_exchange.h"

#include <algorithm>
#include <bit>

namespace ferry::server {

AddressExchange::Inbox AddressExchange::InboxOf(int attempt, int round) {
  const MutexLock lock(mutex_);
  return inboxes_[{attempt, round}];
}

void AddressExchange::Hear(const Pass& pass) {
  const auto round_count = static_cast<int>(std::bit_width(static_cast<unsigned>(node_count_ - 1)));
  if (pass.attempt() < 0 || pass.attempt() >= kAttempts || pass.round() < 0 ||
      pass.round() >= round_count)
    return;
  InboxOf(pass.attempt(), pass.round()).Set(pass);
}

absl::StatusOr<std::vector<std::string>> AddressExchange::Run(int attempt,
                                                              std::vector<std::string> addresses,
                                                              const std::stop_token& stop) {
  // From here on, an address's index is the distance from its sender to its receiver.
  std::ranges::rotate(addresses, addresses.begin() + self_);
  for (int round = 0, step = 1; step < node_count_; ++round, step *= 2) {
    Pass pass;
    pass.set_attempt(attempt);
    pass.set_round(round);
    std::vector<int> moving;
    for (int distance = step; distance < node_count_; ++distance) {
      if ((distance & step) == 0) continue;
      moving.push_back(distance);
      pass.add_addresses(std::move(addresses[distance]));
    }
    const Inbox inbox = InboxOf(attempt, round);
    send_((self_ + step) % node_count_, std::move(pass), (self_ + node_count_ - step) % node_count_,
          inbox);
    FERRY_ASSIGN_OR_RETURN(Pass heard, inbox.Await(stop));
    if (heard.addresses_size() != std::ssize(moving))
      return absl::DataLossError("a node sent malformed addresses");
    for (int i = 0; const int distance : moving)
      addresses[distance] = std::move(*heard.mutable_addresses(i++));
    const MutexLock lock(mutex_);
    inboxes_.erase({attempt, round});
  }
  std::vector<std::string> by_node(node_count_);
  for (int distance = 0; distance < node_count_; ++distance) {
    by_node[(self_ + node_count_ - distance) % node_count_] = std::move(addresses[distance]);
  }
  return by_node;
}

}  // namespace ferry::server
