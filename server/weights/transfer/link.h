// The Gloo links between a reader's daemon and a holder. They are one fetch's own, and go when it
// does, so no late byte can reach another.
#pragma once

#include <stop_token>

#include "server/transport/transport.h"

namespace ferry::server {

// The two ends, as the transport numbers them.
inline constexpr int kHolderEnd = 0;
inline constexpr int kReaderEnd = 1;

// Parcels travel in a few *lanes*, each with a thread at both ends, so that one is packed or
// unpacked while another is on the wire. Each has its own link: on a shared one, Gloo's thread
// spins for as long as another lane is writing.
inline constexpr int kMaxLanes = 4;
inline constexpr uint64_t kParcelTag = 0;

// Gloo takes the first connection to a port for its peer, so the link counts only once the
// session's id has crossed it.
inline absl::Status ConnectLink(Transport& link, int own_end, const std::string& address,
                                uint64_t session_id, absl::Duration timeout,
                                const std::stop_token& stop) {
  const std::stop_callback abort(stop, [&] { link.Abort(); });
  const int other_end = 1 - own_end;
  FERRY_RETURN_IF_ERROR(link.Connect({address, address}));
  const uint64_t said = session_id + own_end;
  uint64_t heard = 0;
  FERRY_RETURN_IF_ERROR(link.Transfer(
      kGreetingTag, {{other_end, reinterpret_cast<const std::byte*>(&said), sizeof(said)}},
      {{other_end, reinterpret_cast<std::byte*>(&heard), sizeof(heard)}}, timeout));
  return heard == session_id + other_end ? absl::OkStatus()
                                         : absl::UnavailableError("a stranger answered");
}

}  // namespace ferry::server
