// Tags, rollbacks, and the wait for a version's files.
#include "core/text.h"
#include "server/ops/blocking_op.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

// The steps of one such op. They block.
class VersionCall {
 public:
  VersionCall(const Caller& caller, ModelName name, std::stop_token stop)
      : caller_(caller), name_(std::move(name)), stop_(std::move(stop)) {}

  // A trainer may name the version that it has just published, without waiting for the commit.
  absl::StatusOr<v1::VersionInfo> Find(const v1::VersionSelector& selector) const {
    Weights& weights = caller_.node.weights;
    if (selector.tag().empty() && selector.id() == 0) {
      const auto label = selector.has_version() ? std::optional(selector.version()) : std::nullopt;
      FERRY_RETURN_IF_ERROR(weights.shards().AwaitCommits(*caller_.client, name_, label, stop_));
    }
    const Future<absl::StatusOr<v1::Found>> future;
    weights.fetcher().Find(name_, selector, stop_, future.Setter());
    FERRY_ASSIGN_OR_RETURN(const v1::Found found, future.Await(stop_));
    return found.manifest().info();
  }

  // An empty tag means a rollback. The answer has one version.
  absl::StatusOr<v1::WeightsResponse> Mark(const v1::VersionInfo& version,
                                           const std::string& tag) const {
    v1::CatalogRequest request;
    request.mutable_add_mark()->set_version_id(version.id());
    request.mutable_add_mark()->set_tag(tag);
    FERRY_ASSIGN_OR_RETURN(v1::WeightsResponse answer, Ask(request));
    if (answer.versions_size() == 1) return answer;
    return absl::DataLossError("the coordinator's answer is malformed");
  }

  absl::Status Untag(const std::string& tag, uint64_t replaced_by_serial = 0) const {
    v1::CatalogRequest request;
    request.mutable_untag()->set_tag(tag);
    request.mutable_untag()->set_replaced_by_serial(replaced_by_serial);
    return Ask(request).status();
  }

  absl::StatusOr<v1::VersionInfo> AwaitDisk(const v1::VersionInfo& version) const {
    v1::CatalogRequest request;
    request.mutable_await_disk()->set_version_id(version.id());
    *request.mutable_await_disk()->mutable_hold() = ToProto(peer_timeout() / 4);
    while (true) {
      FERRY_ASSIGN_OR_RETURN(const v1::WeightsResponse answer, Ask(request));
      FERRY_RETURN_IF_ERROR(Annotate(FromProto(answer.refusal()),
                                     name_.ToString(version.version()) + " is not on disk"));
      if (!answer.versions().empty()) return answer.versions(0);
    }
  }

  // A mark outlasts a crash only with its version's files. Nodes with no disk promise neither.
  absl::StatusOr<v1::VersionInfo> MakeDurable(const v1::VersionInfo& version,
                                              const std::string& mark) const {
    absl::StatusOr<v1::VersionInfo> stored = AwaitDisk(version);
    if (stored.ok()) return stored;
    if (absl::IsInvalidArgument(stored.status())) return version;
    return Annotate(stored.status(), mark + " is set, but is not durable");
  }

 private:
  absl::Duration peer_timeout() const { return caller_.node.cluster.peer_timeout(); }

  // The coordinator may itself wait a peer timeout for a silent holder.
  absl::StatusOr<v1::WeightsResponse> Ask(v1::CatalogRequest request) const {
    return caller_.node.weights.peers().AskCoordinator(ForCatalog(name_.WriteTo(request)), stop_,
                                                       3 * peer_timeout());
  }

  const Caller& caller_;
  const ModelName name_;
  const std::stop_token stop_;
};

// An op that finds the selector's version, and answers with what `act` makes of it.
template <typename Request, typename Response, typename Act>
absl::StatusOr<Op> VersionOp(const Caller& caller, const Request& request, Response& response,
                             Act act) {
  FERRY_ASSIGN_OR_RETURN(const ModelName name, CheckWeightsCall(caller, request));
  FERRY_RETURN_IF_ERROR(VersionSearch::Check(request.selector()));
  return BlockingOp(caller,
                    [caller, name, selector = request.selector(), &response,
                     act](const std::stop_token& stop) -> absl::Status {
                      const VersionCall call(caller, name, stop);
                      FERRY_ASSIGN_OR_RETURN(const v1::VersionInfo found, call.Find(selector));
                      FERRY_ASSIGN_OR_RETURN(*response.mutable_version(), act(call, found));
                      return absl::OkStatus();
                    });
}

absl::Status CheckTag(const std::string& tag) {
  return tag.empty() ? InvalidArgument("the tag is empty; give a name") : CheckName("tag", tag);
}

}  // namespace

absl::StatusOr<Op> TagVersion(const Caller& caller, v1::TagVersionRequest& request,
                              v1::TagVersionResponse& response) {
  FERRY_RETURN_IF_ERROR(CheckTag(request.tag()));
  const auto act = [tag = request.tag()](
                       const VersionCall& call,
                       const v1::VersionInfo& found) -> absl::StatusOr<v1::VersionInfo> {
    FERRY_ASSIGN_OR_RETURN(const v1::WeightsResponse marked, call.Mark(found, tag));
    FERRY_ASSIGN_OR_RETURN(const v1::VersionInfo stored,
                           call.MakeDurable(marked.versions(0), "the tag " + Quote(tag)));
    // Last, so that a crash cannot lose both the new version and the one that had the tag.
    FERRY_RETURN_IF_ERROR(call.Untag(tag, marked.mark_serial()));
    return stored;
  };
  return VersionOp(caller, request, response, act);
}

absl::StatusOr<Op> UntagVersion(const Caller& caller, v1::UntagVersionRequest& request,
                                v1::UntagVersionResponse&) {
  FERRY_ASSIGN_OR_RETURN(const ModelName name, CheckWeightsCall(caller, request));
  FERRY_RETURN_IF_ERROR(CheckTag(request.tag()));
  return BlockingOp(caller, [caller, name, tag = request.tag()](const std::stop_token& stop) {
    return VersionCall(caller, name, stop).Untag(tag);
  });
}

absl::StatusOr<Op> RollBack(const Caller& caller, v1::RollBackRequest& request,
                            v1::RollBackResponse& response) {
  const auto act = [](const VersionCall& call,
                      const v1::VersionInfo& found) -> absl::StatusOr<v1::VersionInfo> {
    FERRY_ASSIGN_OR_RETURN(const v1::WeightsResponse marked, call.Mark(found, /*tag=*/""));
    return call.MakeDurable(marked.versions(0), "the rollback");
  };
  return VersionOp(caller, request, response, act);
}

absl::StatusOr<Op> WaitForDisk(const Caller& caller, v1::WaitForDiskRequest& request,
                               v1::WaitForDiskResponse& response) {
  return VersionOp(caller, request, response, std::mem_fn(&VersionCall::AwaitDisk));
}

}  // namespace ferry::server::ops
