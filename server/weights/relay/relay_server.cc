#include "server/weights/relay/relay_server.h"

#include <algorithm>

#include "core/limits.h"
#include "server/weights/relay/block_message.h"

namespace ferry::server {

void RelayServer::Serve(const v1::RelayRequest& request, WeightsReply reply) {
  absl::StatusOr<std::shared_ptr<RelayedCopy>> copy = Admit(request);
  if (!copy.ok()) return reply(copy.status());
  absl::StatusOr<std::shared_ptr<void>> lane = lanes_.Take();
  if (!lane.ok()) return reply(lane.status());
  blocking_.Run(
      [this, request, copy = *std::move(copy), held = std::pair(*lane, activity_),
       reply = std::move(reply)]() mutable { RunLane(request, copy.get(), std::move(reply)); });
}

// Returns null for a request of filler.
absl::StatusOr<std::shared_ptr<RelayedCopy>> RelayServer::Admit(const v1::RelayRequest& request) {
  if (request.filler_bytes() > 0 && request.filler_bytes() <= kMiB) return nullptr;
  std::shared_ptr<RelayedCopy> copy = copies_.Find(ShardId{request.copy_id()});
  // A later fill of the copy has a higher ticket, so it might be waiting for this very child.
  if (copy == nullptr || (copy->missing_bytes() > 0 && copy->fill_id() != request.fill_id())) {
    return CopyGoneError();
  }
  if (std::ssize(request.wanted()) != copy->block_count()) {
    return InvalidArgument("the request is for %d blocks, and the copy has %d",
                           request.wanted().size(), copy->block_count());
  }
  return copy;
}

// After any failure the link just closes, and the child asks for another parent.
void RelayServer::RunLane(const v1::RelayRequest& request, RelayedCopy* copy, WeightsReply reply) {
  v1::WeightsResponse response;
  const absl::StatusOr<Link> link = link_pool_.Accept(request.link(), response);
  if (!link.ok()) return reply(link.status());
  reply(std::move(response));
  const absl::Duration timeout = cluster_.peer_timeout();
  const std::stop_token stop = stopping_.get_token();
  if (!link->Greet(kHolderEnd, request.link().address(), request.session_id(), timeout, stop)
           .ok()) {
    return;
  }
  const std::stop_callback abort(stop, [&] { link->transport->Abort(); });
  auto& sent = cluster_.traffic().Counter(request.reader().name(), TrafficMeter::Purpose::kWeights);
  const auto send = [&](absl::Span<const std::byte> message) -> absl::Status {
    FERRY_RETURN_IF_ERROR(
        link->transport->Transfer(kParcelTag, {SendToReader(message)}, {}, timeout));
    sent += std::ssize(message);
    sent_bytes_ += std::ssize(message);
    return absl::OkStatus();
  };
  if (copy == nullptr) return SendFiller(request.filler_bytes(), send).IgnoreError();
  if (SendBlocks(request, *copy, send).ok()) link_pool_.Put(Raw(link->id), *link);
}

absl::Status RelayServer::SendBlocks(const v1::RelayRequest& request, RelayedCopy& copy,
                                     Send send) {
  std::shared_ptr<const RelayedCopy> base = copies_.Find(ShardId{request.base_id()});
  if (base != nullptr &&
      (base->identity().spec_id != copy.identity().spec_id ||
       base->identity().size != copy.identity().size || base->missing_bytes() > 0)) {
    base = nullptr;
  }
  const Period heartbeat = absl::ToChronoNanoseconds(cluster_.peer_timeout() / 8);
  const std::string& wanted = request.wanted();
  BlockMessage message(copy);
  size_t position = 0;
  for (auto left = std::ssize(wanted) - std::ranges::count(wanted, 0); left > 0;) {
    // Wait only for a message's first block.
    bool has_backlog = false;
    for (Instant deadline = EventLoop::Clock::now() + heartbeat; left > 0 && !message.is_full();) {
      FERRY_ASSIGN_OR_RETURN(const auto arrival,
                             copy.AwaitArrival(position, deadline, stopping_.get_token()));
      if (!arrival) break;
      ++position;
      if (wanted[arrival->block] == 0) continue;
      FERRY_RETURN_IF_ERROR(message.Append(arrival->block, base.get()));
      --left;
      deadline = EventLoop::Clock::now();
      has_backlog |= arrival->time + heartbeat < deadline;
    }
    FERRY_RETURN_IF_ERROR(send(message.Finish(has_backlog ? 0 : copy.hops_from_backlog + 1)));
  }
  return absl::OkStatus();
}

absl::Status RelayServer::SendFiller(int64_t size, Send send) {
  const std::vector<std::byte> filler(size);
  const Instant end = EventLoop::Clock::now() + absl::ToChronoNanoseconds(cluster_.peer_timeout());
  while (EventLoop::Clock::now() < end) FERRY_RETURN_IF_ERROR(send(filler));
  return absl::OkStatus();
}

}  // namespace ferry::server
