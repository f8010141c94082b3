#include <map>
#include "core/version_files.h"
#include "core/wire.h"
#include "plan/transfer_wire.h"
#include "server/ops/blocking_op.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

template <typename Request>
absl::StatusOr<absl::Duration> TimeoutOf(const Request& request) {
  FERRY_ASSIGN_OR_RETURN(const absl::Duration wait, FromProto(request.selector().wait()));
  if (request.task().has_timeout()) return FromProto(request.task().timeout());
  return wait + kDefaultTimeout;
}

template <typename Response>
void AskCatalog(const Caller& caller, const ModelName& name, v1::CatalogRequest request,
                Reply<Response> reply) {
  // The coordinator may itself wait that long for a silent daemon.
  caller.node.weights.peers().CallCoordinator(
      ForCatalog(name.WriteTo(request)), 3 * caller.node.cluster.peer_timeout(),
      [reply = std::move(reply)](absl::StatusOr<v1::WeightsResponse> answer) mutable {
        if (!answer.ok()) return reply(answer.status());
        Response response;
        *response.mutable_versions() = std::move(*answer->mutable_versions());
        if constexpr (std::is_same_v<Response, v1::ListVersionsResponse>) {
          response.set_next_page_token(answer->next_page_token());
        }
        reply(std::move(response));
      });
}

absl::Status Describe(const Caller& caller, const v1::Found& found, const std::stop_token& stop,
                      v1::FindVersionResponse& response) {
  FERRY_ASSIGN_OR_RETURN(const auto version, caller.node.weights.layouts().Of(found, stop));
  Layout weights;
  std::map<int, int> firsts;  // For each set of tied tensors, the first in `weights`.
  for (int i = 0; const TensorSpec& tensor : version->layout.tensors) {
    const int tie = version->tied_to[i++];
    if (const std::optional<absl::string_view> file = FileInTensor(tensor.name)) {
      (*response.mutable_file_sizes_bytes())[std::string(*file)] = tensor.bytes();
      continue;
    }
    response.add_tied_to(firsts.try_emplace(tie, weights.tensors.size()).first->second);
    weights.tensors.push_back(tensor);
  }
  *response.mutable_layout() = ToProto(weights);
  return absl::OkStatus();
}

absl::StatusOr<v1::TensorInfo> Lease(const Caller& caller, std::shared_ptr<Storage> storage) {
  const int64_t size = storage->size;
  return Register(*caller.client,
                  {.shape = {size}, .storage = std::move(storage), .read_only = true});
}

absl::Status HandOver(const Caller& caller, absl::StatusOr<Fetcher::Fetched> fetched,
                      bool is_prefetch, v1::FetchResponse& response) {
  FERRY_RETURN_IF_ERROR(fetched.status());
  *response.mutable_version() = fetched->info;
  if (is_prefetch || (fetched->copy == nullptr && fetched->shards.empty())) return absl::OkStatus();
  if (std::ssize(fetched->resolved->contents) > kMaxMessageBytes - kMiB) {
    return InvalidArgument("the names of these tensors are past the limit of %s; fetch fewer",
                           FormatSize(kMaxMessageBytes - kMiB));
  }
  response.set_packed_layout(fetched->resolved->contents);
  if (fetched->copy != nullptr) {
    FERRY_ASSIGN_OR_RETURN(*response.mutable_tensor(), Lease(caller, fetched->copy->storage));
    return absl::OkStatus();
  }
  response.set_read_plan(fetched->direct_read->serialized_plan);
  for (const std::shared_ptr<HeldShard>& shard : fetched->shards) {
    // The lease holds the whole shard, so that a publish which needs its room knows to wait.
    FERRY_ASSIGN_OR_RETURN(*response.add_shards(), Lease(caller, {shard, shard->storage.get()}));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Op> FindVersion(const Caller& caller, v1::FindVersionRequest& request,
                               v1::FindVersionResponse& response) {
  FERRY_ASSIGN_OR_RETURN(const ModelName name, CheckWeightsCall(caller, request));
  FERRY_RETURN_IF_ERROR(VersionSearch::Check(request.selector()));
  FERRY_ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutOf(request));
  absl::StatusOr<Op> op = StoppableOp(
      caller.client->fetches(),
      [caller, name, request, &response](const std::stop_token& stop, Done done) {
        caller.node.weights.fetcher().Find(
            name, request.selector(), stop,
            [caller, stop, describe = request.describe(), &response,
             done = std::move(done)](const absl::StatusOr<v1::Found>& found) mutable {
              if (!found.ok()) return done(found.status());
              *response.mutable_version() = found->manifest().info();
              done(describe ? Describe(caller, *found, stop, response) : absl::OkStatus());
            });
      });
  if (op.ok()) op->timeout = timeout;
  return op;
}

absl::StatusOr<Op> Fetch(const Caller& caller, v1::FetchRequest& request,
                         v1::FetchResponse& response) {
  FERRY_ASSIGN_OR_RETURN(const ModelName name, CheckWeightsCall(caller, request));
  FERRY_RETURN_IF_ERROR(VersionSearch::Check(request.selector()));
  FERRY_ASSIGN_OR_RETURN(const absl::Duration timeout, TimeoutOf(request));
  v1::FetchRequest own;
  own.mutable_want()->Swap(request.mutable_want());
  own.MergeFrom(request);
  absl::StatusOr<Op> op = StoppableOp(
      caller.client->fetches(), [caller, name, timeout, own = std::move(own), &response](
                                    const std::stop_token& stop, Done done) mutable {
        const bool is_prefetch = own.prefetch();
        const bool reports_unavailable = own.report_unavailable();
        caller.node.weights.fetcher().Fetch(
            name, std::move(own), timeout, stop,
            [caller, is_prefetch, reports_unavailable, &response, done = std::move(done)](
                absl::StatusOr<Fetcher::Fetched> fetched, int64_t received_bytes) mutable {
              response.set_received_bytes(received_bytes);
              if (reports_unavailable && absl::IsUnavailable(fetched.status())) {
                *response.mutable_unavailable() = ToProto(fetched.status());
                return done(absl::OkStatus());
              }
              done(HandOver(caller, std::move(fetched), is_prefetch, response));
            });
      });
  if (op.ok()) op->timeout = timeout;
  return op;
}

void ListVersions(const Caller& caller, const v1::ListVersionsRequest& request,
                  Reply<v1::ListVersionsResponse> reply) {
  if (absl::Status named = CheckName("model name", request.model()); !named.ok())
    return reply(named);
  v1::CatalogRequest asked;
  *asked.mutable_list() = request;
  AskCatalog(caller, {caller.client->options().name_space, request.model()}, asked,
             std::move(reply));
}

void DropVersions(const Caller& caller, const v1::DropVersionsRequest& request,
                  Reply<v1::DropVersionsResponse> reply) {
  const absl::StatusOr<ModelName> name = NameModel(caller, request.model());
  if (!name.ok()) return reply(name.status());
  if (request.id() != 0 && (!request.has_version() || request.serial() == 0)) {
    return reply(
        InvalidArgument("the drop has only a version's id; give its label and serial too"));
  }
  v1::CatalogRequest asked;
  *asked.mutable_drop() = request;
  AskCatalog(caller, *name, asked, std::move(reply));
}

}  // namespace ferry::server::ops
