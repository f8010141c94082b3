#include <unistd.h>

#include <thread>

#include "absl/strings/str_cat.h"
#include "client/cpp/internal/staging/staging.h"
#include "client/cpp/internal/weights/fill_shard.h"
#include "client/cpp/internal/weights/launcher.h"
#include "client/cpp/internal/weights/torchrun.h"
#include "client/cpp/internal/weights/weight_sync.h"
#include "core/os/secret.h"
#include "core/text.h"
#include "core/wire.h"
#include "kernels/checksum/checksum.h"

namespace ferry::internal {
namespace {

// Has no name if `run` is given, or if a lone rank is its own run.
absl::StatusOr<LaunchId> FindLaunch(const PublishOptions& options) {
  if (!options.run.empty()) return LaunchId();
  LaunchId launch = options.launch ? *options.launch : OwnLaunch(options.size);
  if (const TorchrunWorker* const worker = TorchrunWorker::Own();
      worker && launch.is_reused && options.size > 1) {
    FERRY_RETURN_IF_ERROR(worker->CheckNotOrphaned(options.rank));
    if (!options.launch) {
      FERRY_ASSIGN_OR_RETURN(const std::string store, worker->NameOfStore());
      launch.name += store;
    }
  }
  FERRY_RETURN_IF_ERROR(CheckName("launch", launch.name));
  if (!launch.name.empty() || options.size <= 1) return launch;
  return InvalidArgument(
      "the size is %d, and nothing says which job these ranks belong to, so two jobs' shards could "
      "mix; give run= a name that is the same on all ranks and new for each launch, or initialize "
      "torch.distributed, or start each rank with torchrun, srun or Open MPI's mpirun",
      options.size);
}

absl::Status CheckOptions(const std::string& model, const PublishOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  FERRY_RETURN_IF_ERROR(CheckName("run", options.run));
  FERRY_RETURN_IF_ERROR(CheckName("device", options.device));
  if (options.keep < (options.guest ? 0 : 1)) {
    return InvalidArgument("keep is %d; give 1 or more", options.keep);
  }
  if (std::ssize(options.metadata) > kMaxMetadataBytes || !IsUtf8(options.metadata)) {
    return InvalidArgument("the metadata has %d bytes; give up to %s of UTF-8 text",
                           options.metadata.size(), FormatSize(kMaxMetadataBytes));
  }
  return CheckPackingOptions(options);
}

// The same for all of this process's clients under that launch, and new after a fork.
uint64_t OwnProcessId(const LaunchId& launch) {
  static const uint64_t kSeed = RandomId();
  return ChecksumOfText(absl::StrCat(getpid(), " ", launch.name), kSeed) | 1;
}

// A process can outlive the worker that torchrun has stopped, as under timeout(1). While its shard
// is pending it would answer the roll call of the next attempt, so its client dies instead.
template <typename Outcome>
void LeaveIfOrphaned(const TorchrunWorker& worker, std::weak_ptr<Connection> connection,
                     std::shared_future<Outcome> end) {
  try {
    std::thread([&worker, connection = std::move(connection), end = std::move(end)] {
      while (end.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
        if (!worker.IsOrphaned()) continue;
        if (const auto open = connection.lock()) open->Close(/*has_finished=*/false);
        return;
      }
    }).detach();
  } catch (const std::system_error&) {
    // The coordinator still refuses a worker that is much older than the others.
  }
}

StateDict AsWeights(const SmallFiles& files) {
  StateDict weights;
  for (const auto& [name, bytes] : files) {
    weights.push_back({name, Array{.data = const_cast<char*>(bytes.data()),
                                   .dtype = DType::kUInt8,
                                   .shape = {std::ssize(bytes)},
                                   .read_only = true}});
  }
  return weights;
}

v1::Call PublishCall(const std::string& model, const PublishOptions& options,
                     const LaunchId& launch) {
  v1::Call call;
  v1::PublishRequest& request = *call.mutable_publish();
  request.set_model(model);
  request.set_version(options.version);
  request.set_rank(options.rank);
  request.set_rank_count(options.size);
  request.set_run(options.run);
  request.set_launch(launch.name);
  if (launch.is_reused) {
    request.set_process_id(OwnProcessId(launch));
    *request.mutable_process_age() = ToProto(AgeOfOwnProcess());
  }
  if (const TorchrunWorker* const worker = TorchrunWorker::Own(); worker && launch.is_reused) {
    *request.mutable_worker_age() = ToProto(worker->Age());
  }
  request.set_guest(options.guest);
  request.set_keep(options.keep);
  request.set_metadata(options.metadata);
  *request.mutable_commit_timeout() = ToProto(options.timeout);
  return call;
}

}  // namespace

absl::StatusOr<Task> WeightSync::Publish(const Client& client, const std::string& model,
                                         const StateDict& state, const PublishOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckOptions(model, options));
  FERRY_ASSIGN_OR_RETURN(const LaunchId launch, FindLaunch(options));
  Connection& connection = *stager_->connection();
  FERRY_RETURN_IF_ERROR(connection.CheckProcess());
  FERRY_RETURN_IF_ERROR(connection.late_errors().Take());
  FERRY_RETURN_IF_ERROR(connection.publishes().CheckBeforePublish(model, options.version));
  const std::vector<int> ties = FindTies(state);
  FERRY_ASSIGN_OR_RETURN(const auto packing,
                         packings_.Get(model, Packing::KeyOf(state, ties, options),
                                       [&] { return Packing::Of(state, ties, options); }));
  PackedState packed(client, *stager_, PackedState::Use::kPublish, packing->slots.size());
  const StateDict files = AsWeights(options.files);
  for (const auto [entry, offset, dtype] : packing->slots) {
    const Weight& weight = entry < std::ssize(state) ? state[entry] : files[entry - state.size()];
    if (absl::Status added = packed.Add(weight.tensor, offset, dtype); !added.ok()) {
      return Annotate(added, Quote(weight.name));
    }
  }

  v1::Call call;
  v1::ReserveShardRequest& reserve = *call.mutable_reserve_shard();
  reserve.set_model(model);
  reserve.set_rank(options.rank);
  reserve.set_size_bytes(packing->size_bytes);
  reserve.set_keep(options.keep);
  reserve.set_sealable(true);
  FERRY_ASSIGN_OR_RETURN(*reserve.mutable_device(), connection.gpus().DaemonName(options.device));
  FERRY_ASSIGN_OR_RETURN(const v1::Result reserved, connection.Call(std::move(call)));
  const Tensor shard(stager_->connection(), reserved.reserve_shard().tensor());
  FERRY_ASSIGN_OR_RETURN(const bool has_checksums, FillShard(packed, shard));

  call = PublishCall(model, options, launch);
  call.mutable_publish()->set_packed_layout(packing->packed_layout);
  call.mutable_publish()->set_has_checksums(has_checksums);
  v1::TensorRef ref;
  Staging staging(stager_);  // Orders it behind the copies in the caller's stream.
  staging.Add(shard, Use::kRead, ref);
  FERRY_RETURN_IF_ERROR(staging.Commit(*call.mutable_publish()->mutable_task()));
  call.mutable_publish()->set_tensor_id(ref.id());
  FERRY_ASSIGN_OR_RETURN(const v1::Result published, connection.Call(std::move(call)));
  FERRY_RETURN_IF_ERROR(staging.Finish());

  v1::Call wait;
  wait.mutable_wait_task()->set_task_id(published.publish().commit_task_id());
  Task task = StartTask(std::move(wait), connection.publishes().Add(model, options.version,
                                                                    options.rank, options.size));
  if (const TorchrunWorker* const worker = TorchrunWorker::Own();
      worker && launch.is_reused && !connection.publishes().HasCommitted(model)) {
    LeaveIfOrphaned(*worker, stager_->connection(), task.running_->end->future());
  }
  return task;
}

}  // namespace ferry::internal
