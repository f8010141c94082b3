// The links between a reader's daemon and a holder. One session uses a link at a time. It outlives
// the session only if all that was sent has been received, so no late byte can reach another fetch.
#pragma once

#include <map>
#include <memory>
#include <stop_token>

#include "core/mutex.h"
#include "server/runtime/blocking_pool.h"
#include "server/runtime/event_loop.h"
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

// Keeps links for a while between sessions, so that the next fetch starts with no handshake and an
// open congestion window. Any thread may use it.
class IdleLinks {
 public:
  IdleLinks(EventLoop& loop, BlockingPool& blocking) : loop_(loop), blocking_(blocking) {}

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

  EventLoop& loop_;
  BlockingPool& blocking_;

  Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
