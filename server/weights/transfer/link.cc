#include "server/weights/transfer/link.h"

#include <algorithm>

#include "core/os/secret.h"
#include "server/runtime/descriptor_limit.h"

namespace ferry::server {
namespace {

// Gloo's threads wake every 10 ms while it has links. After a longer pause, a handshake is cheap.
constexpr absl::Duration kLongestIdle = absl::Seconds(30);
constexpr int kMostIdle = 256;
constexpr int kDialAttempts = 4;  // The first may be with an idle link.

}  // namespace

absl::Status Link::Greet(int own_end, const std::string& address, uint64_t session_id,
                         absl::Duration timeout, const std::stop_token& stop) const {
  const std::stop_callback abort(stop, [&] { transport->Abort(); });
  const int other_end = 1 - own_end;
  if (!address.empty()) FERRY_RETURN_IF_ERROR(transport->Connect({address, address}));
  const uint64_t said = session_id + own_end;
  uint64_t heard = 0;
  FERRY_RETURN_IF_ERROR(transport->Transfer(
      kGreetingTag, {{other_end, reinterpret_cast<const std::byte*>(&said), sizeof(said)}},
      {{other_end, reinterpret_cast<std::byte*>(&heard), sizeof(heard)}}, timeout));
  if (heard == session_id + other_end) return absl::OkStatus();
  return absl::UnavailableError("the handshake failed: the peer did not send this session's id");
}

absl::StatusOr<Link> LinkPool::Dial(MemberId holder_id, uint64_t session_id, absl::Duration timeout,
                                    const std::stop_token& stop, Ask ask) {
  absl::Status linked;
  for (int attempt = 0; attempt < kDialAttempts; ++attempt) {
    Link link = attempt == 0 ? Take(Raw(holder_id)) : Link();
    v1::SessionRequest::Link request;
    if (link.transport == nullptr) {
      link.id = LinkId{RandomId()};
      FERRY_ASSIGN_OR_RETURN(link.transport, new_transport_(kReaderEnd, 2));
      request.set_address(link.transport->Addresses()[kHolderEnd]);
    }
    request.set_link_id(Raw(link.id));
    const absl::StatusOr<v1::WeightsResponse> answer = ask(std::move(request));
    linked = answer.status();
    if (absl::IsNotFound(linked)) continue;  // The holder has closed the idle link.
    FERRY_RETURN_IF_ERROR(linked);
    linked = link.Greet(kReaderEnd, answer->address(), session_id, timeout, stop);
    if (linked.ok()) return link;
  }
  return absl::UnavailableError(absl::StrFormat(
      "cannot link up with it (%s); the daemons must reach each other's --advertise address on any "
      "TCP port",
      linked.message()));
}

absl::StatusOr<Link> LinkPool::Accept(const v1::SessionRequest::Link& request,
                                      v1::WeightsResponse& response) {
  if (request.address().empty()) {
    Link idle = Take(request.link_id());
    if (idle.transport == nullptr) return absl::NotFoundError("the idle link has been closed");
    return idle;
  }
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<Transport> transport, new_transport_(kHolderEnd, 2));
  response.set_address(transport->Addresses()[kReaderEnd]);
  return Link{LinkId{request.link_id()}, std::move(transport)};
}

void LinkPool::Put(uint64_t key, Link link) {
  const Key whole = {key, link.id};
  const MutexLock lock(mutex_);
  if (entries_.contains(whole)) return;
  if (std::ssize(entries_) >= std::min(kMostIdle, MostIdleArenas() / 2)) {
    return Close(std::move(link));
  }
  entries_[whole] = {std::move(link), loop_.After(kLongestIdle, [this, whole] { Expire(whole); })};
}

Link LinkPool::Take(uint64_t key) {
  const MutexLock lock(mutex_);
  const auto found = entries_.lower_bound({key, LinkId{}});
  if (found == entries_.end() || found->first.first != key) return {};
  loop_.Cancel(found->second.expiry);
  return std::move(entries_.extract(found).mapped().link);
}

void LinkPool::Close(Link link) {
  if (link.transport != nullptr) blocking_.Run([closed = std::move(link)] {});
}

void LinkPool::Expire(const Key& key) {
  const MutexLock lock(mutex_);
  if (auto entry = entries_.extract(key)) Close(std::move(entry.mapped().link));
}

}  // namespace ferry::server
