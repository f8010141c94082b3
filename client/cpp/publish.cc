#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "client/cpp/conveyor.h"
#include "client/cpp/staging.h"
#include "client/cpp/weight_sync.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::internal {
namespace {

// Empty outside of torchrun.
std::string LaunchName() {
  const auto variable = [](const char* name) {
    const char* const value = std::getenv(name);
    return Printable(value == nullptr ? "" : value, 256);
  };
  if (variable("TORCHELASTIC_RUN_ID").empty()) return "";
  return absl::StrCat(variable("TORCHELASTIC_RUN_ID"), "@", variable("MASTER_ADDR"), ":",
                      variable("MASTER_PORT"), "/", variable("TORCHELASTIC_RESTART_COUNT"));
}

absl::Status CheckOptions(const std::string& model, const PublishOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  FERRY_RETURN_IF_ERROR(CheckName("run", options.run));
  FERRY_RETURN_IF_ERROR(CheckName("device", options.device));
  if (options.keep < 1) return InvalidArgument("keep is %d; give 1 or more", options.keep);
  if (std::ssize(options.metadata) > kMaxMetadataBytes || !IsUtf8(options.metadata)) {
    return InvalidArgument("the metadata has %d bytes; give up to %s of UTF-8 text",
                           options.metadata.size(), FormatSize(kMaxMetadataBytes));
  }
  return CheckPackingOptions(options);
}

v1::Call PublishCall(const std::string& model, const PublishOptions& options) {
  v1::Call call;
  v1::PublishRequest& request = *call.mutable_publish();
  request.set_model(model);
  request.set_version(options.version);
  request.set_rank(options.rank);
  request.set_rank_count(options.size);
  request.set_run(options.run);
  request.set_launch(LaunchName());
  request.set_keep(options.keep);
  request.set_metadata(options.metadata);
  *request.mutable_commit_timeout() = ToProto(options.timeout);
  return call;
}

}  // namespace

absl::StatusOr<Task> WeightSync::Publish(const Client& client, const std::string& model,
                                         const StateDict& state, const PublishOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckOptions(model, options));
  Connection& connection = *stager_->connection();
  FERRY_RETURN_IF_ERROR(connection.late_errors().Take());
  const std::vector<int> ties = FindTies(state);
  FERRY_ASSIGN_OR_RETURN(const auto packing,
                         packings_.Get(model, Packing::KeyOf(state, ties, options),
                                       [&] { return Packing::Of(state, ties, options); }));
  Conveyor conveyor(client, *stager_, Conveyor::Direction::kIn);
  for (const auto [entry, offset, dtype] : packing->slots) {
    if (absl::Status added = conveyor.Add(state[entry].tensor, offset, dtype); !added.ok()) {
      return Annotate(added, Quote(state[entry].name));
    }
  }

  v1::Call call;
  v1::ReserveShardRequest& reserve = *call.mutable_reserve_shard();
  reserve.set_model(model);
  reserve.set_rank(options.rank);
  reserve.set_size_bytes(packing->size_bytes);
  reserve.set_keep(options.keep);
  FERRY_ASSIGN_OR_RETURN(*reserve.mutable_device(), connection.gpus().DaemonName(options.device));
  FERRY_ASSIGN_OR_RETURN(const v1::Result reserved, connection.Call(std::move(call)));
  const Tensor shard(stager_->connection(), reserved.reserve_shard().tensor());
  FERRY_RETURN_IF_ERROR(conveyor.Open(shard));
  FERRY_RETURN_IF_ERROR(conveyor.Run());

  call = PublishCall(model, options);
  call.mutable_publish()->set_packed_layout(packing->packed_layout);
  v1::TensorRef ref;
  Staging staging(stager_);  // Orders it behind the copies in the caller's stream.
  staging.Add(shard, Use::kRead, ref);
  FERRY_RETURN_IF_ERROR(staging.Commit(*call.mutable_publish()->mutable_task()));
  call.mutable_publish()->set_tensor_id(ref.id());
  FERRY_ASSIGN_OR_RETURN(const v1::Result published, connection.Call(std::move(call)));
  FERRY_RETURN_IF_ERROR(staging.Finish());

  v1::Call wait;
  wait.mutable_wait_task()->set_task_id(published.publish().commit_task_id());
  return StartTask(std::move(wait));
}

}  // namespace ferry::internal
