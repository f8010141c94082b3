// Which version each reader has applied.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "core/text.h"
#include "server/ops/blocking_op.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

absl::Status CheckSerial(uint64_t serial) {
  if (IsSerial(serial)) return absl::OkStatus();
  return InvalidArgument("the serial is %d, which is none; give a version's `serial`, not its step",
                         serial);
}

bool HasApplied(const v1::Reader& reader, const v1::WaitForReadersRequest& request) {
  return reader.serial() >= request.serial() && !reader.is_dropped();
}

absl::Status TooFewReadersError(const ModelName& name, const v1::WaitForReadersRequest& request,
                                const v1::WeightsResponse& answer) {
  if (answer.readers().empty()) {
    return TimeoutError(
        absl::StrFormat(
            "%s has no readers; wait again, or check that they give fetch a reader name",
            name.ToString()),
        {});
  }
  constexpr int kMostNamed = 4;
  int behind_count = 0;
  std::string behind;
  for (const v1::Reader& reader : answer.readers()) {
    if (HasApplied(reader, request) || ++behind_count > kMostNamed) continue;
    absl::StrAppendFormat(&behind, "; %s on %s has version %d%s", Quote(reader.name()),
                          Quote(reader.node()), reader.version(),
                          reader.is_dropped() ? ", which was dropped" : "");
  }
  if (behind_count > kMostNamed) {
    absl::StrAppendFormat(&behind, "; %d more are behind", behind_count - kMostNamed);
  }
  return TimeoutError(
      absl::StrFormat("%d of the %d readers of %s have applied serial %d%s%s; wait again, or check "
                      "the readers",
                      answer.readers_size() - behind_count, answer.readers_size(), name.ToString(),
                      request.serial(),
                      request.count() > 0 ? absl::StrFormat(", and not %d", request.count()) : "",
                      behind),
      {});
}

// Goes on through a restart of the coordinator, to which the daemons name their readers again.
absl::StatusOr<v1::WeightsResponse> AwaitReaders(const Peers& peers, const ModelName& name,
                                                 const v1::WaitForReadersRequest& request,
                                                 absl::Time deadline, const std::stop_token& stop) {
  v1::CatalogRequest asked;
  v1::CatalogRequest::AwaitReaders& wanted = *name.WriteTo(asked).mutable_await_readers();
  wanted.set_serial(request.serial());
  wanted.set_count(request.count());
  while (true) {
    *wanted.mutable_hold() = ToProto(std::clamp(deadline - absl::Now(), absl::ZeroDuration(),
                                                peers.cluster().peer_timeout() / 4));
    absl::StatusOr<v1::WeightsResponse> answer = peers.AskCoordinator(ForCatalog(asked), stop);
    if (answer.ok() ? answer->has_enough_readers() : !absl::IsUnavailable(answer.status())) {
      return answer;
    }
    if (absl::Now() >= deadline) {
      return answer.ok() ? TooFewReadersError(name, request, *answer) : answer.status();
    }
    if (!answer.ok()) FERRY_RETURN_IF_ERROR(Pause(kRetryPause, stop));
  }
}

}  // namespace

absl::StatusOr<Op> ReportApplied(const Caller& caller, v1::ReportAppliedRequest& request,
                                 v1::ReportAppliedResponse&) {
  FERRY_ASSIGN_OR_RETURN(const ModelName name, CheckWeightsCall(caller, request));
  FERRY_RETURN_IF_ERROR(CheckName("reader's name", request.reader()));
  if (request.reader().empty()) return InvalidArgument("the reader's name is empty; give one");
  if (request.serial() != 0) FERRY_RETURN_IF_ERROR(CheckSerial(request.serial()));
  v1::Reader reader;
  name.WriteTo(reader).set_name(request.reader());
  reader.set_version(request.version());
  reader.set_serial(request.serial());
  return BlockingOp(caller, [caller, reader](const std::stop_token&) {
    return caller.node.weights.shards().SetReader(*caller.client, reader);
  });
}

void ListReaders(const Caller& caller, const v1::ListReadersRequest& request,
                 Reply<v1::ListReadersResponse> reply) {
  if (absl::Status named = CheckName("model name", request.model()); !named.ok())
    return reply(named);
  v1::CatalogRequest asked;
  ModelName{caller.client->options().name_space, request.model()}.WriteTo(asked);
  asked.mutable_list_readers();
  caller.node.weights.peers().CallCoordinator(
      ForCatalog(asked), caller.node.cluster.peer_timeout(),
      [reply = std::move(reply)](absl::StatusOr<v1::WeightsResponse> answer) mutable {
        if (!answer.ok()) return reply(answer.status());
        v1::ListReadersResponse response;
        *response.mutable_readers() = std::move(*answer->mutable_readers());
        reply(std::move(response));
      });
}

absl::StatusOr<Op> WaitForReaders(const Caller& caller, v1::WaitForReadersRequest& request,
                                  v1::WaitForReadersResponse& response) {
  FERRY_ASSIGN_OR_RETURN(const ModelName name, CheckWeightsCall(caller, request));
  FERRY_RETURN_IF_ERROR(CheckSerial(request.serial()));
  if (request.count() < 0) {
    return InvalidArgument("the count is %d; give 1 or more, or none for all", request.count());
  }
  FERRY_ASSIGN_OR_RETURN(const absl::Duration wait, FromProto(request.wait()));
  absl::StatusOr<Op> op = BlockingOp(
      caller,
      [caller, name, request, wait, &response](const std::stop_token& stop) -> absl::Status {
        FERRY_ASSIGN_OR_RETURN(
            const v1::WeightsResponse answer,
            AwaitReaders(caller.node.weights.peers(), name, request, absl::Now() + wait, stop));
        for (const v1::Reader& reader : answer.readers()) {
          if (HasApplied(reader, request)) *response.add_readers() = reader;
        }
        return absl::OkStatus();
      });
  if (op.ok()) op->timeout = wait + kDefaultTimeout;
  return op;
}

}  // namespace ferry::server::ops
