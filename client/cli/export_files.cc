#include "client/cli/export_files.h"

#include <algorithm>
#include <cstdio>
#include <map>

#include "absl/strings/str_cat.h"
#include "core/status.h"
#include "core/text.h"
#include "model/json_file.h"
#include "model/rank_file.h"
#include "nlohmann/json.hpp"

namespace ferry::cli {
namespace {

// Quantized weights are packed into at most 32 bits. Masks and position ids are bool and int64.
bool MayBeQuantized(const TensorSpec& tensor) {
  return tensor.shape.size() > 1 && !IsModelFloat(tensor.dtype) && tensor.dtype != DType::kBool &&
         tensor.dtype != DType::kInt64;
}

// That of most elements. Norms and routers often stay in float32.
std::optional<DType> MainDType(const Layout& layout) {
  std::map<DType, int64_t> counts;
  for (const RankLayout& rank : layout.ranks) {
    for (const TensorSpec& buffer : rank.buffers) {
      if (!IsModelFloat(buffer.dtype) || !NameScaledBy(buffer.name).empty()) continue;
      counts[buffer.dtype] += ElementCount(buffer.shape);
    }
  }
  if (counts.empty()) return std::nullopt;
  return std::ranges::max_element(counts, {}, [](const auto& one) { return one.second; })->first;
}

// transformers 5 calls it dtype, and earlier releases torch_dtype. A multimodal config has one for
// each of its parts too.
void SetDType(nlohmann::json& config, const std::string& dtype) {
  bool has_one = false;
  const auto set_in = [&](nlohmann::json& part) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (!part.contains(key) || !part[key].is_string()) continue;
      part[key] = dtype;
      has_one |= &part == &config;
    }
  };
  set_in(config);
  for (nlohmann::json& part : config) {
    if (part.is_object() && part.contains("model_type")) set_in(part);
  }
  if (!has_one) config["dtype"] = dtype;
}

}  // namespace

std::string FitConfigToWeights(const std::string& config, const Layout& layout,
                               std::vector<std::string>& notes) {
  const absl::StatusOr<nlohmann::json> given = ParseJsonObject(config);
  if (!given.ok()) return config;
  nlohmann::json fitted = *given;
  const bool is_quantized = std::ranges::any_of(layout.ranks, [](const RankLayout& rank) {
    return std::ranges::any_of(rank.buffers, MayBeQuantized);
  });
  if (!is_quantized && fitted.erase("quantization_config") > 0) {
    notes.emplace_back("config.json has no quantization_config, since no weight is quantized");
  }
  if (const std::optional<DType> dtype = MainDType(layout)) {
    SetDType(fitted, std::string(NameOf(*dtype)));
  }
  return fitted == *given ? config : fitted.dump(2) + "\n";
}

void AddFilesOfMetadata(const std::string& metadata, SmallFiles& files) {
  const absl::StatusOr<nlohmann::json> entries = ParseJsonObject(metadata);
  for (const char* key : {"generation_config", "adapter_config"}) {
    if (!entries.ok() || !entries->contains(key) || !entries->at(key).is_object()) continue;
    files[absl::StrCat(key, ".json")] = entries->at(key).dump(2) + "\n";
  }
}

absl::Status WriteFiles(const SmallFiles& files, const StagedFolder& folder) {
  for (const auto& [name, bytes] : files) {
    FERRY_RETURN_IF_ERROR(folder.MakeParentsOf(name));
    FERRY_RETURN_IF_ERROR(WriteNewFile(folder.PathOf(name), bytes));
  }
  return absl::OkStatus();
}

absl::Status NameAsAdapter(const StagedFolder& folder) {
  const std::string path = folder.PathOf("adapter_model.safetensors");
  return std::rename(folder.PathOf("model.safetensors").c_str(), path.c_str()) == 0
             ? absl::OkStatus()
             : ErrnoError("cannot make " + Quote(path));
}

}  // namespace ferry::cli
