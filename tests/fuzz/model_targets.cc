// What describes a model's weights: a checkpoint's files, and what a reader wants of a version.
#include <algorithm>
#include <cstdlib>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cpp/internal/weights/state_dict.h"
#include "model/layout_file.h"
#include "model/stored_model.h"
#include "plan/transfer_wire.h"
#include "server/in_process_cluster.h"
#include "server/weights/spec/resolved_spec.h"
#include "tests/fuzz/targets.h"
#include "tests/harness/program.h"

namespace ferry::fuzz {
namespace {

ModelConfig TinyConfig() {
  return *ParseModelConfig(R"({"model_type": "llama", "vocab_size": 2, "hidden_size": 4,
      "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 2})");
}

// A header, followed by as many zeros as its tensors take. No fuzzer would find that length.
std::string FileWithHeader(const std::string& header) {
  const size_t last_end = header.find(',', header.rfind("data_offsets")) + 1;
  const auto size = static_cast<uint16_t>(std::strtoul(&header[last_end], nullptr, 10));
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header +
         std::string(size, '\0');
}

// An index or a layout file, which may be empty, and then the header of each file.
bool Checkpoints(const std::string& input) {
  const std::vector<std::string> parts = absl::StrSplit(input, absl::MaxSplits(kSeparator, 3));
  const ScratchFolder folder;
  const bool is_index = absl::StrContains(parts[0], "weight_map");
  folder.Write(is_index ? "model.safetensors.index.json" : kLayoutFileName, parts[0]);
  for (size_t i = 1; i < parts.size(); ++i) {
    folder.Write(absl::StrCat("f", i, ".safetensors"), FileWithHeader(parts[i]));
  }
  const std::string path = folder.Path("");
  const absl::StatusOr<std::vector<SafetensorsFileInfo>> files = InspectCheckpoint(path);
  if (!files.ok()) return false;
  const absl::StatusOr<LayoutSpec> spec = StoredModel::SaidLayout(path, *files);
  if (!spec.ok() || !HasFewRanks(*spec)) return false;
  const auto keeps_within_files = [](const absl::StatusOr<StoredModel>& stored) {
    for (size_t rank = 0; stored.ok() && rank < stored->layout.ranks.size(); ++rank) {
      for (size_t i = 0; const TensorSpec& buffer : stored->layout.ranks[rank].buffers) {
        const auto [file, offset] = stored->buffers.at(rank).at(i++);
        Expect(offset >= 0 && offset + buffer.bytes() <= stored->files.at(file).size,
               "each buffer lies within its file");
      }
    }
    return stored.ok();
  };
  const LayoutSpec without_family = spec->file.empty() ? LayoutSpec{"hf"} : *spec;
  return std::max(
      keeps_within_files(StoredModel::Match(path, *files, TinyConfig(), *spec)),
      keeps_within_files(StoredModel::MatchWithoutFamily(path, *files, without_family)));
}

std::string HeaderOf(const std::vector<TensorSpec>& tensors, const Metadata& metadata) {
  return MakeSafetensorsHeader(tensors, metadata)->bytes.substr(sizeof(uint64_t));
}

Layout TinyLayout(const char* spec) {
  return *MakeLayout(*Model::AsConfigured(TinyConfig(), DType::kBFloat16),
                     *LayoutSpec::Parse(spec));
}

std::vector<std::string> CheckpointSeeds() {
  const std::vector<TensorSpec> whole = TinyLayout("hf").tensors;
  const TensorSpec a = {"a", DType::kFloat16, {2, 3}}, b = {"b", DType::kUInt8, {}};
  const auto join = [](const std::vector<std::string>& parts) {
    return absl::StrJoin(parts, kSeparator);
  };
  return {join({R"({"weight_map": {"a": "f1.safetensors", "b": "./f2.safetensors"}})",
                HeaderOf({a}, {}), HeaderOf({b}, {{"format", "pt"}})}),
          join({*ToLayoutJson(WholeTensors({a})),
                HeaderOf({a}, {{kLayoutKey, kLayoutFileName}, {kRankKey, "0"}})}),
          join({"", HeaderOf(whole, {})}),
          join({"", HeaderOf(TinyLayout("vllm:tp=1").ranks[0].buffers,
                             {{kLayoutKey, "vllm:tp=1"}, {kRankKey, "0"}, {kExtrasKey, "{}"}})})};
}

// The tiny model, published whole by one rank.
server::VersionLayout TinyVersion() {
  const Layout layout = TinyLayout("hf");
  v1::PackedLayout packed;
  *packed.mutable_layout() = ToProto(layout);
  for (int64_t offset = 0; const TensorSpec& buffer : layout.ranks[0].buffers) {
    packed.add_offsets_bytes(std::exchange(offset, offset + buffer.bytes()));
  }
  const auto shard = std::make_shared<const server::ShardLayout>(
      *server::ShardLayout::Parse(packed.SerializeAsString()));
  return *server::VersionLayout::Merge(1, {shard}, {0});
}

// A Want, and then the version's metadata.
bool Wants(const std::string& input) {
  static const server::VersionLayout version = TinyVersion();
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(input, absl::MaxSplits(kSeparator, 1));
  v1::Want want;
  if (!want.ParseFromString(parts.first)) return false;
  server::ResolvedSpec::KeyOf(want, parts.second);
  const auto spec = server::ResolvedSpec::Resolve(want, version, parts.second);
  if (!spec.ok()) return false;
  for (size_t i = 0; const server::ResolvedSpec::Buffer& buffer : spec->buffers) {
    const int64_t count = ElementCount(spec->layout.ranks.at(0).buffers.at(i++).shape);
    Expect(buffer.offset >= 0 && buffer.offset + count * SizeOf(buffer.dtype) <= spec->size_bytes &&
               buffer.scales_offset + 4 * buffer.scale_count <= spec->size_bytes,
           "each buffer and its scales lie within the copy");
  }
  Expect(internal::Contents::Parse(spec->contents, spec->size_bytes).ok(), "a client can read it");
  return true;
}

std::vector<std::string> WantSeeds() {
  const auto seed = [](const char* want, const char* layout_spec, const char* metadata) {
    auto proto = server::FromText<v1::Want>(want);
    if (layout_spec != nullptr) {
      Layout layout = TinyLayout(layout_spec);
      layout.ranks.resize(1);
      proto.set_layout(ToProto(layout).SerializeAsString());
    }
    return proto.SerializeAsString() + kSeparator + metadata;
  };
  return {seed("dtypes {pattern: '*norm*' dtype: DTYPE_FLOAT32} ignore: 'lm_*'", nullptr, "{}"),
          seed("quantization: QUANTIZATION_FP8 whole_model: true", "vllm:tp=2", ""),
          seed("quantization: QUANTIZATION_FP8_BLOCK", nullptr,
               R"({"config": {"quantization_config": {"quant_method": "fp8", "weight_block_size":
               [128, 128], "ignore": ["re:.*up_proj$", "mlp.experts.0", "*.o_proj"]}}})")};
}

}  // namespace

std::vector<Target> ModelTargets() {
  return {{"checkpoints", Checkpoints, CheckpointSeeds()}, {"wants", Wants, WantSeeds()}};
}

}  // namespace ferry::fuzz
