#include "core/wire.h"
#include "plan/transfer_wire.h"
#include "server/ops/blocking_op.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

template <typename Request>
absl::StatusOr<absl::Duration> TimeoutOf(const Request& request) {
  if (request.task().has_timeout()) return FromProto(request.task().timeout());
  FERRY_ASSIGN_OR_RETURN(const absl::Duration wait, FromProto(request.selector().wait()));
  return wait + kDefaultTimeout;
}

template <typename Response>
void AskCatalog(const Caller& caller, const ModelName& name, v1::CatalogRequest request,
                Reply<Response> reply) {
  // The coordinator may itself wait that long for a silent daemon.
  caller.node.weights.peers().CallCoordinator(
      name.WriteTo(request), 3 * caller.node.cluster.peer_timeout(),
      [reply = std::move(reply)](absl::StatusOr<v1::WeightsResponse> answer) mutable {
        if (!answer.ok()) return reply(answer.status());
        Response response;
        *response.mutable_versions() = std::move(*answer->mutable_versions());
        reply(std::move(response));
      });
}

}  // namespace

absl::StatusOr<Op> FindVersion(const Caller& caller, v1::FindVersionRequest& request,
                               v1::FindVersionResponse& response) {
  FERRY_ASSIGN_OR_RETURN(const ModelName name, CheckWeightsCall(caller, request));
  FERRY_ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutOf(request));
  absl::StatusOr<Op> op = BlockingOp(
      caller,
      [&weights = caller.node.weights, name, request,
       &response](const std::stop_token& stop) -> absl::Status {
        FERRY_ASSIGN_OR_RETURN(const v1::Manifest manifest,
                               weights.fetcher().Find(name, request.selector(), stop));
        *response.mutable_version() = manifest.info();
        if (!request.describe()) return absl::OkStatus();
        FERRY_ASSIGN_OR_RETURN(const auto version, weights.layouts().Of(manifest, stop));
        *response.mutable_layout() = ToProto(Layout{version->layout.tensors});
        response.mutable_tied_to()->Add(version->tied_to.begin(), version->tied_to.end());
        return absl::OkStatus();
      });
  if (op.ok()) op->timeout = timeout;
  return op;
}

absl::StatusOr<Op> Fetch(const Caller& caller, v1::FetchRequest& request,
                         v1::FetchResponse& response) {
  FERRY_ASSIGN_OR_RETURN(const ModelName name, CheckWeightsCall(caller, request));
  FERRY_ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutOf(request));
  v1::FetchRequest own;
  own.mutable_want()->Swap(request.mutable_want());
  own.MergeFrom(request);
  absl::StatusOr<Op> op = BlockingOp(
      caller,
      [caller, name, timeout, own = std::move(own),
       &response](const std::stop_token& stop) -> absl::Status {
        FERRY_ASSIGN_OR_RETURN(
            const Fetcher::Fetched fetched,
            caller.node.weights.fetcher().Fetch(name, own.selector(), own.want(), timeout, stop));
        caller.client->NoteFetch(name.model);
        const Copy& copy = *fetched.copy;
        *response.mutable_version() = copy.manifest.info();
        response.set_received_bytes(fetched.received_bytes);
        if (own.prefetch()) return absl::OkStatus();
        if (std::ssize(copy.target().contents) > kMaxMessageBytes - kMiB) {
          return InvalidArgument("the names of these tensors are past the limit of %s; fetch fewer",
                                 FormatSize(kMaxMessageBytes - kMiB));
        }
        response.set_packed_layout(copy.target().contents);
        const Tensor bytes = {
            .shape = {copy.storage->size}, .storage = copy.storage, .read_only = true};
        FERRY_ASSIGN_OR_RETURN(*response.mutable_tensor(), Register(*caller.client, bytes));
        return absl::OkStatus();
      });
  if (op.ok()) op->timeout = timeout;
  return op;
}

void ListVersions(const Caller& caller, const v1::ListVersionsRequest& request,
                  Reply<v1::ListVersionsResponse> reply) {
  if (absl::Status named = CheckName("model name", request.model()); !named.ok())
    return reply(named);
  v1::CatalogRequest asked;
  asked.mutable_list();
  AskCatalog(caller, {caller.client->options().name_space, request.model()}, asked,
             std::move(reply));
}

void DropVersions(const Caller& caller, const v1::DropVersionsRequest& request,
                  Reply<v1::DropVersionsResponse> reply) {
  const absl::StatusOr<ModelName> name = NameModel(caller, request.model());
  if (!name.ok()) return reply(name.status());
  v1::CatalogRequest asked;
  *asked.mutable_drop() = request;
  AskCatalog(caller, *name, asked, std::move(reply));
}

}  // namespace ferry::server::ops
