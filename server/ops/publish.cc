#include "core/mutex.h"
#include "core/wire.h"
#include "server/ops/blocking_op.h"
#include "server/ops/ops.h"
#include "server/weights/common/pages.h"

namespace ferry::server::ops {
namespace {

absl::StatusOr<int> CheckKeep(int keep) {
  if (keep >= 0 && keep <= kMaxKeptVersions) return keep == 0 ? kDefaultKeep : keep;
  return InvalidArgument("keep is %d; give 1 to %d", keep, kMaxKeptVersions);
}

absl::Status CheckRank(int rank, int rank_count) {
  if (rank_count < 1 || rank_count > kMaxRanks) {
    return InvalidArgument("the size is %d; give 1 to %d", rank_count, kMaxRanks);
  }
  if (rank >= 0 && rank < rank_count) return absl::OkStatus();
  return InvalidArgument("the rank is %d; give 0 to %d", rank, rank_count - 1);
}

absl::StatusOr<v1::ShardOffer> OfferOf(const Client& client, const v1::PublishRequest& request) {
  FERRY_RETURN_IF_ERROR(CheckRank(request.rank(), request.rank_count()));
  FERRY_RETURN_IF_ERROR(CheckName("run", request.run()));
  FERRY_RETURN_IF_ERROR(CheckName("launch", request.launch()));
  if (request.launch().find('\n') != std::string::npos) {
    return InvalidArgument("the launch %s has a line break; give one line",
                           Quote(request.launch()));
  }
  if (request.rank_count() > 1 && request.run().empty() &&
      (request.launch().empty() || request.guest())) {
    return InvalidArgument(
        "nothing tells these %d ranks from another job's; give run= a name that is new for each "
        "launch, and the same on all ranks",
        request.rank_count());
  }
  FERRY_ASSIGN_OR_RETURN(const int keep, CheckKeep(request.keep()));
  if (std::ssize(request.metadata()) > kMaxMetadataBytes) {
    return InvalidArgument("the metadata has %d bytes, and the limit is %s; publish it as a tensor",
                           request.metadata().size(), FormatSize(kMaxMetadataBytes));
  }
  absl::Duration timeout = kDefaultTimeout;
  if (request.has_commit_timeout()) {
    FERRY_ASSIGN_OR_RETURN(timeout, FromProto(request.commit_timeout()));
  }
  v1::ShardOffer offer;
  offer.set_version(request.version());
  offer.set_rank(request.rank());
  offer.set_rank_count(request.rank_count());
  offer.set_run(request.run());
  offer.set_launch(request.launch());
  offer.set_keep(request.guest() ? request.keep() : keep);
  offer.set_guest(request.guest());
  offer.set_publisher_id(Raw(client.id()));
  offer.set_process_id(request.process_id());
  *offer.mutable_process_age() = request.process_age();
  *offer.mutable_publisher_age() = ToDurationProto(EventLoop::Clock::now() - client.connected());
  if (request.has_worker_age()) *offer.mutable_worker_age() = request.worker_age();
  offer.set_metadata(request.metadata());
  *offer.mutable_timeout() = ToProto(timeout);
  return offer;
}

// Passes the commit's outcome to its task. Settle() and Notify() may come in either order.
class Commit {
 public:
  void Settle(const absl::Status& outcome) {
    Deferred after;
    const MutexLock lock(mutex_);
    if (!outcome_) outcome_ = outcome;
    if (done_) after.Reply(std::exchange(done_, nullptr), *outcome_);
  }
  void Notify(Done done) {
    Deferred after;
    const MutexLock lock(mutex_);
    if (outcome_) return after.Reply(std::move(done), *outcome_);
    done_ = std::move(done);
  }

 private:
  Mutex mutex_;
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mutex_);
  Done done_ ABSL_GUARDED_BY(mutex_);
};

// The coordinator keeps the real deadline, since it knows who is late.
absl::StatusOr<TaskId> AddCommitTask(const Caller& caller, const std::shared_ptr<Commit>& commit,
                                     absl::Duration timeout) {
  Op op = {.stream = StreamId::kNone,
           .timeout = timeout + caller.node.cluster.peer_timeout(),
           .start = [commit](const Launcher&, Done done) { commit->Notify(std::move(done)); },
           .interrupt =
               [commit](const absl::Status& reason) {
                 commit->Settle(absl::IsDeadlineExceeded(reason)
                                    ? absl::DeadlineExceededError(
                                          "the coordinator has not answered, so the version is "
                                          "still pending; check that it runs")
                                    : reason);
               }};
  Done awaited_later;
  return caller.client->tasks().Enqueue(op, awaited_later);
}

absl::StatusOr<std::shared_ptr<Storage>> ReserveOnHost(const Caller& caller,
                                                       const std::string& model, int rank,
                                                       int64_t bytes, int keep,
                                                       ShardSlots::Writer writer,
                                                       const std::stop_token& stop) {
  FERRY_ASSIGN_OR_RETURN(
      const ShardSlots::Taken taken,
      caller.node.weights.shards().Reserve(*caller.client, model, rank, bytes, keep, writer, stop));
  if (taken.lacks_pages) FERRY_RETURN_IF_ERROR(FaultInAndWait(*taken.storage, stop));
  return taken.storage;
}

}  // namespace

absl::StatusOr<Op> ReserveShard(const Caller& caller, v1::ReserveShardRequest& request,
                                v1::ReserveShardResponse& response) {
  FERRY_RETURN_IF_ERROR(CheckWeightsCall(caller, request).status());
  FERRY_RETURN_IF_ERROR(CheckRank(request.rank(), kMaxRanks));
  FERRY_RETURN_IF_ERROR(CheckShape({request.size_bytes()}));
  FERRY_ASSIGN_OR_RETURN(const int keep, CheckKeep(request.keep()));
  FERRY_ASSIGN_OR_RETURN(const DeviceId device, DeviceId::Parse(request.device()));
  return BlockingOp(caller, [=, &response](const std::stop_token& stop) -> absl::Status {
    Tensor tensor = {.shape = {request.size_bytes()}};
    if (device.is_gpu()) {
      FERRY_ASSIGN_OR_RETURN(tensor,
                             caller.client->tensors().Allocate(device, tensor.dtype, tensor.shape));
    } else {
      FERRY_ASSIGN_OR_RETURN(
          tensor.storage,
          ReserveOnHost(caller, request.model(), request.rank(), request.size_bytes(), keep,
                        request.sealable() ? ShardSlots::Writer::kClient
                                           : ShardSlots::Writer::kClientUnsealed,
                        stop));
    }
    FERRY_ASSIGN_OR_RETURN(*response.mutable_tensor(), Register(*caller.client, tensor));
    return absl::OkStatus();
  });
}

absl::StatusOr<Op> Publish(const Caller& caller, v1::PublishRequest& request,
                           v1::PublishResponse& response) {
  FERRY_RETURN_IF_ERROR(CheckWeightsCall(caller, request).status());
  FERRY_ASSIGN_OR_RETURN(const v1::ShardOffer offer, OfferOf(*caller.client, request));
  FERRY_ASSIGN_OR_RETURN(const Tensor tensor, caller.client->tensors().Find(request.tensor_id()));
  if (tensor.read_only) return ReadOnlyError();

  const auto take_over = [caller, offer, tensor, &response](
                             v1::PublishRequest& own, const std::stop_token& stop) -> absl::Status {
    Weights& weights = caller.node.weights;
    ShardStore::Publication publication = {own.model(), offer, nullptr, tensor.storage};
    FERRY_RETURN_IF_ERROR(weights.shards().CheckNotFenced(*caller.client, publication));
    // Charge for the shard's metadata. A parsed layout is several times the size of its message.
    const int64_t records =
        4 * kKiB + 8 * std::ssize(own.packed_layout()) + 4 * std::ssize(own.metadata());
    FERRY_ASSIGN_OR_RETURN(publication.charge,
                           caller.node.memory.overhead_budget().Reserve(records));
    FERRY_ASSIGN_OR_RETURN(publication.layout,
                           weights.layouts().Add(std::move(*own.mutable_packed_layout())));
    if (publication.layout->size_bytes > tensor.bytes()) {
      return InvalidArgument("the layout takes %d bytes, and %s has %d; give a larger tensor",
                             publication.layout->size_bytes, tensor.ToString(), tensor.bytes());
    }
    if (tensor.device().id().is_gpu()) {
      publication.on_gpu = tensor.storage;
      FERRY_ASSIGN_OR_RETURN(publication.storage,
                             ReserveOnHost(caller, own.model(), offer.rank(), tensor.bytes(),
                                           offer.keep(), ShardSlots::Writer::kDaemon, stop));
    }
    if (const Storage& storage = *publication.storage;
        storage.protection == Protection::kSealable) {
      FERRY_RETURN_IF_ERROR(storage.arena->Seal());
      if (own.has_checksums() && publication.on_gpu == nullptr) {
        const auto* const end = reinterpret_cast<uint64_t*>(storage.data + storage.arena_size);
        publication.checksums.assign(end - StretchCount(storage.size), end);
      }
    }
    const auto commit = std::make_shared<Commit>();
    FERRY_ASSIGN_OR_RETURN(const TaskId task,
                           AddCommitTask(caller, commit, *FromProto(offer.timeout())));
    response.set_commit_task_id(Raw(task));
    if (absl::Status taken = caller.client->tensors().Remove(own.tensor_id()); !taken.ok()) {
      commit->Settle(taken);
      return taken;
    }
    weights.shards().Publish(*caller.client, std::move(publication),
                             [commit, task, client = std::weak_ptr(caller.client)](
                                 const absl::StatusOr<ManifestPointer>& result) {
                               if (const auto own = result.ok() ? client.lock() : nullptr) {
                                 own->NoteCommit(task, {*result, &(*result)->info()});
                               }
                               commit->Settle(result.status());
                             });
    return absl::OkStatus();
  };
  absl::StatusOr<Op> op =
      BlockingOp(caller, [take_over, own = std::move(request)](
                             const std::stop_token& stop) mutable { return take_over(own, stop); });
  if (op.ok()) op->writes = {tensor};
  return op;
}

}  // namespace ferry::server::ops
