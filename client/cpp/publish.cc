#include <cstdlib>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/conveyor.h"
#include "client/cpp/staging.h"
#include "client/cpp/weight_sync.h"
#include "core/rounding.h"
#include "core/text.h"
#include "core/wire.h"
#include "plan/transfer_wire.h"

namespace ferry::internal {
namespace {

using Packing = WeightSync::Packing;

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
  if (options.dtype && !IsModelFloat(*options.dtype)) {
    return InvalidArgument(
        "the dtype is %s; give float32, float16 or bfloat16, and have readers "
        "quantize",
        NameOf(*options.dtype));
  }
  if (std::ssize(options.metadata) > kMaxMetadataBytes || !IsUtf8(options.metadata)) {
    return InvalidArgument("the metadata has %d bytes; give up to %s of UTF-8 text",
                           options.metadata.size(), FormatSize(kMaxMetadataBytes));
  }
  if (options.layout == nullptr) return absl::OkStatus();
  if (options.size != std::ssize(options.layout->ranks)) {
    return InvalidArgument("the size is %d, and the layout has %d ranks; give the same",
                           options.size, options.layout->ranks.size());
  }
  return CheckRankOf(*options.layout, options.rank);
}

absl::StatusOr<Description> Describe(const StateDict& state, const std::vector<int>& ties,
                                     const PublishOptions& options) {
  std::vector<int> all(state.size());
  std::iota(all.begin(), all.end(), 0);
  if (options.layout == nullptr) return DescribeShards(state, all);
  FERRY_ASSIGN_OR_RETURN(Description description,
                         DescribeBuffers(state, all, ties, *options.layout, options.rank));
  const std::vector<TensorSpec>& needed = options.layout->ranks[options.rank].buffers;
  const std::vector<TensorSpec>& given = description.layout.ranks[0].buffers;
  const auto lacking =
      std::ranges::mismatch(needed, given, {}, &TensorSpec::name, &TensorSpec::name);
  if (lacking.in1 == needed.end()) return description;
  return InvalidArgument("the state dict lacks %s, which rank %d of the layout has; check both",
                         Quote(lacking.in1->name), options.rank);
}

absl::StatusOr<Packing> Pack(const StateDict& state, const std::vector<int>& ties,
                             const PublishOptions& options) {
  constexpr int64_t kAlignment = 64;
  FERRY_ASSIGN_OR_RETURN(Description description, Describe(state, ties, options));
  Layout& layout = description.layout;
  for (std::vector<TensorSpec>* specs : {&layout.tensors, &layout.ranks[0].buffers}) {
    absl::flat_hash_set<absl::string_view> in_fp8;
    for (const TensorSpec& spec : *specs) {
      if (IsFloat8(spec.dtype)) in_fp8.insert(spec.name);
    }
    for (TensorSpec& spec : *specs) {
      const bool is_float = IsModelFloat(spec.dtype) || spec.dtype == DType::kFloat64;
      if (is_float && !in_fp8.contains(NameScaledBy(spec.name)))
        spec.dtype = options.dtype.value_or(spec.dtype);
    }
  }
  FERRY_RETURN_IF_ERROR(CheckLayout(layout));

  Packing packing;
  v1::PackedLayout proto;
  absl::flat_hash_map<int, int64_t> offsets;  // By the first of the tied.
  for (size_t i = 0; const TensorSpec& buffer : layout.ranks[0].buffers) {
    const int entry = description.entries[i++];
    const auto [offset, is_new] = offsets.try_emplace(ties[entry], packing.size_bytes);
    proto.add_offsets_bytes(offset->second);
    if (!is_new) continue;
    packing.slots.push_back({entry, packing.size_bytes, buffer.dtype});
    packing.size_bytes += RoundUp(buffer.bytes(), kAlignment);
    FERRY_RETURN_IF_ERROR(CheckShape({packing.size_bytes}));
  }
  *proto.mutable_layout() = ToProto(layout);
  packing.packed_layout = proto.SerializeAsString();
  FERRY_RETURN_IF_ERROR(CheckFitsInMessage(packing.packed_layout.size()));
  return packing;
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
  std::string key = KeyOf(state, ties, options.layout, options.rank);
  absl::StrAppend(&key, options.dtype ? NameOf(*options.dtype) : "");
  FERRY_ASSIGN_OR_RETURN(const auto packing,
                         packings_.Get(model, key, [&] { return Pack(state, ties, options); }));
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
