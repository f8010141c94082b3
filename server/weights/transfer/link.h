// The links between a reader's daemon and a holder. One session uses a link at a time. It outlives
// the session only if all that was sent has been received, so no late byte can reach another fetch.
#pragma once

#include <map>
#include <memory>
#include <stop_token>

#include "core/mutex.h"
#include "proto/peer_weights.pb.h"
#include "server/runtime/blocking_pool.h"
#include "server/runtime/event_loop.h"
#include "server/runtime/ids.h"
#include "server/transport/transport.h"

namespace ferry::server {

// The two ends, as the transport numbers them.
inline constexpr int kHolderEnd = 0;
inline constexpr int kReaderEnd = 1;

// Parcels travel in a few *lanes*, each with a thread at both ends, so that one is packed or
// checked while another is on the wire. Each has its own link: on a shared one, Gloo's thread spins
// for as long as another lane is writing.
inline constexpr int kMaxLanes = 4;
inline constexpr uint64_t kParcelTag = 0;

// A reader does not know how long a message will be, since it may be a delta.
inline Transport::Send SendToReader(absl::Span<const std::byte> message) {
  return {kReaderEnd, message.data(), std::ssize(message), /*may_be_shorter=*/true};
}
inline Transport::Receive ReceiveFromHolder(absl::Span<std::byte> room) {
  return {kHolderEnd, room.data(), std::ssize(room), /*may_be_shorter=*/true};
}

// Both ends know a link by this. The reader chooses it.
enum class LinkId : uint64_t {};

struct Link {
  // The handshake. Connects to `address` unless it is empty, then exchanges the session's id. This
  // shows that an idle link still works, and that a new link has reached the right peer: Gloo
  // accepts whoever connects to the port first.
  absl::Status Greet(int own_end, const std::string& address, uint64_t session_id,
                     absl::Duration timeout, const std::stop_token& stop) const;

  LinkId id = {};
  std::shared_ptr<Transport> transport;
};

// Makes a daemon's ends of links. Keeps them for a while between sessions, so that the next fetch
// starts with no handshake and an open congestion window. Any thread may use it.
class LinkPool {
 public:
  LinkPool(TransportFactory new_transport, EventLoop& loop, BlockingPool& blocking)
      : new_transport_(std::move(new_transport)), loop_(loop), blocking_(blocking) {}

  // For a reader: a link that has passed its handshake. `ask` takes the request to the holder, and
  // returns what Accept() answered there. Blocks.
  using Ask = absl::FunctionRef<absl::StatusOr<v1::WeightsResponse>(v1::SessionRequest::Link)>;
  absl::StatusOr<Link> Dial(MemberId holder_id, uint64_t session_id, absl::Duration timeout,
                            const std::stop_token& stop, Ask ask);
  // For a holder, which sends `response` and then calls Link::Greet().
  absl::StatusOr<Link> Accept(const v1::SessionRequest::Link& request,
                              v1::WeightsResponse& response);

  // A reader's key is the holder's member id, and a holder's is the link's id.
  void Put(uint64_t key, Link link);
  // The result has no transport if no link is idle under `key`.
  Link Take(uint64_t key);

  // In the background, since closing a link takes some milliseconds.
  void Close(Link link);

 private:
  using Key = std::pair<uint64_t, LinkId>;
  struct Entry {
    Link link;
    EventLoop::Timer expiry;
  };

  void Expire(const Key& key);

  const TransportFactory new_transport_;
  EventLoop& loop_;
  BlockingPool& blocking_;

  Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
