#include "server/weights/transfer/shard_server.h"

#include "core/wire.h"
#include "kernels/checksum/checksum.h"
#include "kernels/delta/delta.h"
#include "server/weights/transfer/parcel.h"

namespace ferry::server {

namespace {

bool ExpectsDeltas(const PinnedShards& pins, bool is_converted) {
  if (!pins.AreReady()) return false;
  const Sources sources = pins.Current();
  return std::ranges::all_of(sources, [&](const auto& entry) {
    const Source& source = entry.second;
    return source.base != nullptr &&
           (is_converted ||
            SampleSameness(source.base, source.bytes.data(), std::ssize(source.bytes)) >= 0.75);
  });
}

}  // namespace

void ShardServer::Serve(const v1::SessionRequest& request, WeightsReply reply) {
  const uint64_t id = request.session_id();
  if (request.has_pin() || request.has_close()) {
    if (const uint64_t spec_id = request.close().cached_spec_id(); spec_id != 0) {
      closing_.Run([this, id, spec_id] { KeepAsBase(id, spec_id); });
    }
    if (request.has_close()) CloseSoon(id);
    return request.has_pin() ? reply(Open(id, request.pin())) : reply(v1::WeightsResponse());
  }

  Deferred after;
  const MutexLock lock(mutex_);
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return after.Reply(std::move(reply), ShardGoneError());
  const std::shared_ptr<Session> session = found->second;
  if (!request.has_link()) {
    turns_.Run(0, session->closed.get_token(),
               [this, session, request, reply = std::move(reply)]() mutable {
                 absl::StatusOr<v1::WeightsResponse> response = TakeTurn(*session, request);
                 const bool is_gone = !response.ok() && session->closed.stop_requested();
                 reply(is_gone ? ShardGoneError() : std::move(response));
               });
  } else if (session->has_had_turn) {
    blocking_.Run([this, id, session, link = request.link(), reply = std::move(reply)]() mutable {
      reply(OpenLink(id, *session, link));
    });
  } else if (session->early_links.size() < kMaxLanes) {
    session->early_links.emplace_back(request.link(), std::move(reply));
  } else {
    after.Reply(std::move(reply), InvalidArgument("there is no such lane"));
  }
}

absl::StatusOr<v1::WeightsResponse> ShardServer::TakeTurn(Session& session,
                                                          const v1::SessionRequest& request) {
  if (session.closed.stop_requested()) return ShardGoneError();
  if (request.has_measure()) return Measure(session, request.measure().read_request());
  MutexLock lock(mutex_);
  session.has_had_turn = true;
  auto links = std::exchange(session.early_links, {});
  lock.unlock();
  for (auto& [link, reply] : links) reply(OpenLink(request.session_id(), session, link));
  FERRY_RETURN_IF_ERROR(Pull(session, request.pull()));
  return v1::WeightsResponse();
}

absl::StatusOr<v1::WeightsResponse> ShardServer::Open(uint64_t id,
                                                      const v1::SessionRequest::Pin& request) {
  FERRY_ASSIGN_OR_RETURN(const absl::Duration timeout, FromProto(request.timeout()));
  const auto close = [this, id] { CloseSoon(id); };
  auto& sent = cluster_.traffic().Counter(request.reader().name(), TrafficMeter::Purpose::kWeights);
  const std::shared_ptr<Session> session(new Session{PinnedShards(close), request.reader(), sent});
  {
    const MutexLock lock(mutex_);
    if (stopped_) return absl::UnavailableError("the daemon is shutting down");
    FERRY_RETURN_IF_ERROR(store_.Pin(request, session->pins));
    if (!sessions_.emplace(id, session).second)
      return InvalidArgument("the session is open already");
    session->deadline = loop_.After(timeout, close);
  }
  cluster_.liveness().Watch(request.reader(), id, [close](const std::string&) { close(); });
  v1::WeightsResponse response;
  response.set_expects_deltas(ExpectsDeltas(session->pins, request.converts()));
  return response;
}

// Closing a link takes some milliseconds, and freeing a shard may take more.
void ShardServer::CloseSoon(uint64_t id) {
  closing_.Run([this, id] { Close(id); });
}

void ShardServer::KeepAsBase(uint64_t id, uint64_t spec_id) {
  MutexLock lock(mutex_);
  const auto found = sessions_.find(id);
  if (found == sessions_.end()) return;
  const std::shared_ptr<Session> session = found->second;
  lock.unlock();
  store_.KeepAsBase(session->reader, spec_id, session->pins);
}

void ShardServer::Close(uint64_t id) {
  MutexLock lock(mutex_);
  const auto entry = sessions_.extract(id);
  if (!entry) return;
  Session& session = *entry.mapped();
  auto links = std::exchange(session.early_links, {});
  lock.unlock();
  for (auto& [link, reply] : links) reply(ShardGoneError());
  loop_.Cancel(session.deadline);
  cluster_.liveness().Unwatch(IdOf(session.reader), id);
  session.closed.request_stop();
}

absl::StatusOr<v1::WeightsResponse> ShardServer::OpenLink(uint64_t id, const Session& session,
                                                          const v1::SessionRequest::Link& request) {
  if (request.lane() < 0 || request.lane() >= kMaxLanes)
    return InvalidArgument("there is no such lane");
  v1::WeightsResponse response;
  FERRY_ASSIGN_OR_RETURN(const Link link, link_pool_.Accept(request, response));
  // If the handshake fails, the reader tries again or closes the session.
  blocking_.Run([=, linked = session.links[request.lane()], timeout = cluster_.peer_timeout(),
                 stop = session.closed.get_token()] {
    if (link.Greet(kHolderEnd, request.address(), id, timeout, stop).ok()) linked.Set(link);
  });
  return response;
}

absl::StatusOr<ShardServer::Work> ShardServer::Prepare(const Session& session,
                                                       const std::string& read_request) {
  Work work;
  const auto parse = [&]() -> absl::StatusOr<ParsedRequest> {
    FERRY_ASSIGN_OR_RETURN(ReadRequest parsed, ReadRequest::Parse(read_request));
    return ParsedRequest{std::move(parsed)};
  };
  FERRY_ASSIGN_OR_RETURN(work.read_request,
                         read_requests_.Get(ChecksumOfText(read_request), parse));
  FERRY_RETURN_IF_ERROR(session.pins.AwaitReady(session.closed.get_token()));
  work.sources = [&session] { return session.pins.Current(); };
  FERRY_RETURN_IF_ERROR(CheckWithin(*work.read_request, work.sources()));
  return work;
}

absl::StatusOr<v1::WeightsResponse> ShardServer::Measure(const Session& session,
                                                         const std::string& read_request) {
  FERRY_ASSIGN_OR_RETURN(const Work work, Prepare(session, read_request));
  FERRY_ASSIGN_OR_RETURN(const std::vector<float> magnitudes,
                         MeasureBlocks(*work.read_request, work.sources, blocking_, kMaxLanes,
                                       session.closed.get_token()));
  v1::WeightsResponse response;
  response.mutable_magnitudes()->Add(magnitudes.begin(), magnitudes.end());
  response.set_magnitudes_checksum(ChecksumOfValues<float>(magnitudes));
  return response;
}

absl::Status ShardServer::Pull(const Session& session, const v1::SessionRequest::Pull& request) {
  FERRY_ASSIGN_OR_RETURN(const Work work, Prepare(session, request.read_request()));
  const ReadRequest& read_request = *work.read_request;
  const int lane_count = request.lane_count();
  const auto& only = request.only_parcels();
  const auto is_unknown = [&](uint32_t index) { return index >= read_request.parcels.size(); };
  if (std::ranges::any_of(only, is_unknown) || lane_count < 1 || lane_count > kMaxLanes ||
      request.scales_size() != read_request.scale_count ||
      (request.has_base() && request.base_scales_size() != read_request.scale_count)) {
    return InvalidArgument("the pull is malformed");
  }
  const Scales scales = {request.scales(), request.base_scales()};
  const Encoding encoding = Encoding::Of(request);
  const size_t count = only.empty() ? read_request.parcels.size() : only.size();
  const auto send = [&](int lane, const std::stop_token& stop) -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(const Link link, session.links[lane].Await(stop));
    const std::stop_callback abort(stop, [&] { link.transport->Abort(); });
    Packer packer(read_request, work.sources, scales);
    for (size_t i = lane; i < count; i += lane_count) {
      const size_t index = only.empty() ? i : only[static_cast<int>(i)];
      FERRY_ASSIGN_OR_RETURN(const auto encoded,
                             packer.Encode(read_request.parcels[index], encoding));
      const auto& [message, body, mapping] = encoded;
      std::vector<Transport::Send> sends = {SendToReader(message)};
      if (body) sends.push_back(SendToReader(*body));
      FERRY_RETURN_IF_ERROR(link.transport->Transfer(kParcelTag, sends, {}, kNoTimeout));
      for (const Transport::Send& sent : sends) {
        sent_bytes_ += sent.size;
        session.sent_to_reader += sent.size;
      }
    }
    // Do this before replying: the reader may then reuse the link at once for its next session.
    link_pool_.Put(Raw(link.id), link);
    return absl::OkStatus();
  };
  return RunTogether(blocking_, lane_count, session.closed.get_token(), send);
}

bool ShardServer::IsBusy() {
  const MutexLock lock(mutex_);
  return !sessions_.empty();
}

void ShardServer::Stop() {
  const MutexLock lock(mutex_);
  stopped_ = true;
  for (const auto& [id, session] : sessions_) CloseSoon(id);
}

}  // namespace ferry::server
