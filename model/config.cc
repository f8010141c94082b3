#include "model/config.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/name_patterns.h"
#include "core/os/text_file.h"
#include "core/text.h"
#include "model/checkpoint_files.h"
#include "model/json_file.h"
#include "model/names.h"
#include "nlohmann/json.hpp"

namespace ferry {
namespace {

using nlohmann::json;

// Limits under which no size overflows.
constexpr int64_t kMostLayers = 4096;
constexpr int64_t kMostParts = 65536;  // Heads or experts.
constexpr int64_t kLargestSize = int64_t{1} << 24;

// The names that one setting goes by.
using Keys = std::initializer_list<const char*>;

std::string Show(const json& value) {
  return value.is_structured() ? std::string("an ") + value.type_name()
                               : Printable(value.dump(), 60);
}

// Looks up settings in several JSON objects in turn. On an error it records the first, and gives 1.
class Settings {
 public:
  explicit Settings(std::vector<const json*> objects) : objects_(std::move(objects)) {}

  const absl::Status& status() const { return status_; }

  std::pair<const char*, const json*> Find(Keys keys) const {
    for (const json* object : objects_) {
      for (const char* key : keys) {
        const auto found = object->find(key);
        if (found != object->end() && !found->is_null()) return {key, &*found};
      }
    }
    return {*keys.begin(), nullptr};
  }

  int64_t Count(Keys keys, int64_t largest, std::optional<int64_t> otherwise = std::nullopt) {
    const auto [key, value] = Find(keys);
    if (value == nullptr && otherwise) return *otherwise;
    const double number = value != nullptr && value->is_number() ? value->get<double>() : 0;
    if (number >= 1 && number <= static_cast<double>(largest) && number == std::floor(number)) {
      return static_cast<int64_t>(number);
    }
    Refuse(key, value, absl::StrFormat("a whole number from 1 to %d", largest));
    return 1;
  }

  bool Flag(const char* key) {
    const json* value = Find({key}).second;
    if (value != nullptr && !value->is_boolean()) Refuse(key, value, "true or false");
    return value != nullptr && *value == true;
  }

  std::string Text(Keys keys) {
    const auto [key, value] = Find(keys);
    if (value != nullptr && !value->is_string()) Refuse(key, value, "a string");
    return value != nullptr && value->is_string() ? value->get<std::string>() : "";
  }

  std::vector<std::string> Texts(Keys keys) {
    const auto [key, value] = Find(keys);
    if (value == nullptr) return {};
    if (value->is_array() && std::all_of(value->begin(), value->end(),
                                         [](const json& item) { return item.is_string(); })) {
      return value->get<std::vector<std::string>>();
    }
    Refuse(key, value, "a list of strings");
    return {};
  }

  void Refuse(const char* key, const json* value, const std::string& wanted) {
    status_.Update(InvalidArgument("%s is %s; give %s", key,
                                   value == nullptr ? "missing" : Show(*value), wanted));
  }

 private:
  std::vector<const json*> objects_;
  absl::Status status_;
};

absl::StatusOr<const Family*> FindFamily(const std::string& model_type) {
  const auto found = std::ranges::find(Families(), model_type, &Family::model_type);
  if (found != Families().end()) return &*found;
  std::vector<std::string> known;
  for (const Family& family : Families()) known.push_back(family.model_type);
  return InvalidArgument(
      "model_type is %s; the known families are %s. For any other, give a layout file in place of "
      "a preset: `python -m tensorferry.vllm layout` writes that of a vLLM server, and "
      "tensorferry.torch.trace learns one from any load_weights",
      model_type.empty() ? "missing" : Quote(model_type), absl::StrJoin(known, ", "));
}

// `usual_kv_heads` is for a config with no such key. A null there means one for each head.
void ReadAttention(Settings& given, Settings& assumed, int64_t usual_kv_heads,
                   ModelConfig& config) {
  config.kv_heads = given.Count({"num_key_value_heads"}, kMostParts,
                                config.heads % usual_kv_heads == 0 ? usual_kv_heads : config.heads);
  config.head_size = assumed.Count({"head_dim"}, kMostParts, config.hidden / config.heads);
  if (config.head_size == 0 || config.heads % config.kv_heads != 0) {
    const json heads = config.heads;
    given.Refuse("num_attention_heads", &heads,
                 "a multiple of num_key_value_heads that is at most hidden_size");
  }
}

void ReadMlps(Settings& required, Settings& assumed, ModelConfig& config) {
  const Naming& modules = config.family->modules;
  config.has_experts.assign(config.layers, modules.contains(Role::kRouter));
  if (modules.contains(Role::kRouter) && modules.contains(Role::kUp)) {
    const int64_t step = assumed.Count({"decoder_sparse_step"}, kMostLayers, 1);
    const auto [key, dense] = assumed.Find({"mlp_only_layers"});
    if (dense != nullptr && !dense->is_array()) assumed.Refuse(key, dense, "a list of layers");
    for (int64_t layer = 0; layer < config.layers; ++layer) {
      config.has_experts[layer] =
          (layer + 1) % step == 0 &&
          (dense == nullptr || std::find(dense->begin(), dense->end(), layer) == dense->end());
    }
  }
  if (std::ranges::count(config.has_experts, false) > 0) {
    config.intermediate = modules.contains(Role::kGate)
                              ? required.Count({"intermediate_size"}, kLargestSize)
                              : assumed.Count({"n_inner"}, kLargestSize, 4 * config.hidden);
  }
  if (std::ranges::count(config.has_experts, true) > 0) {
    config.experts = assumed.Count({"num_experts", "num_local_experts"}, kMostParts);
    config.expert_intermediate = modules.contains(Role::kUp)
                                     ? assumed.Count({"moe_intermediate_size"}, kLargestSize)
                                     : required.Count({"intermediate_size"}, kLargestSize);
  }
}

DType ReadDType(Settings& settings) {
  const std::string name = settings.Text({"dtype", "torch_dtype"});
  for (const DType dtype : AllDTypes()) {
    if (NameOf(dtype) == absl::StripPrefix(name, "torch.")) return dtype;
  }
  return DType::kFloat32;
}

absl::StatusOr<std::optional<Fp8Config>> ReadQuantization(const Settings& outer) {
  const auto [name, given] = outer.Find({"quantization_config", "compression_config"});
  if (given == nullptr || given->empty()) return std::nullopt;
  Settings settings({given});
  if (const std::string method = settings.Text({"quant_method"}); method != "fp8") {
    return InvalidArgument(
        "%s has %s, and the layouts know only 'fp8'; give the unquantized model", name,
        method.empty() ? "no quant_method" : "the quant_method " + Quote(method));
  }
  for (const auto& [key, usual] : {std::pair("fmt", "e4m3"), std::pair("expert_dtype", "fp8")}) {
    const json* value = settings.Find({key}).second;
    if (value != nullptr && *value != usual) settings.Refuse(key, value, Quote(usual));
  }
  Fp8Config fp8;
  if (const auto [key, block] = settings.Find({"weight_block_size"}); block != nullptr) {
    const auto is_size = [](const json& size) {
      return size.is_number_integer() && size >= 1 && size <= kLargestSize;
    };
    if (block->is_array() && block->size() == 2 && is_size((*block)[0]) && is_size((*block)[1])) {
      fp8.block = block->get<BlockSize>();
    } else {
      settings.Refuse(key, block, "rows and columns, like [128, 128]");
    }
  }
  if (settings.Text({"scale_fmt"}) == "ue8m0") fp8.scale_dtype = DType::kFloat8E8M0FNU;
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    for (const std::string& module : settings.Texts({key})) {
      // A multimodal config's names start at the outer model.
      fp8.skipped_modules.push_back(absl::StrReplaceAll(module, {{"language_model.", ""}}));
    }
  }
  FERRY_RETURN_IF_ERROR(Annotate(settings.status(), name));
  return fp8;
}

void ReadHeads(Settings& given, ModelConfig& config) {
  const std::vector<std::string> classes = given.Texts({"architectures"});
  if (classes.empty()) return;
  const std::string& name = classes[0];
  const auto ends_in = [&](std::initializer_list<absl::string_view> ends) {
    return std::ranges::any_of(ends, [&](auto end) { return absl::EndsWith(name, end); });
  };
  const bool is_trunk = absl::EqualsIgnoreCase(
      name, absl::StrReplaceAll(config.family->model_type, {{"_", ""}}) + "Model");
  config.has_head =
      !is_trunk && !ends_in({"Classification", "ForQuestionAnswering", "RewardModel"});
  if (ends_in({"ForSequenceClassification"})) {
    const json* names = given.Find({"id2label"}).second;
    config.labels = given.Count({"num_labels"}, kLargestSize, names ? names->size() : 2);
  } else if (!is_trunk && !ends_in({"ForCausalLM", "LMHeadModel", "ForConditionalGeneration"})) {
    config.unknown_parts.push_back("any head of " + Quote(name));
  }
}

void ReadUnknownParts(const Settings& given, ModelConfig& config) {
  if (config.is_nested) config.unknown_parts.emplace_back("all that is outside text_config");
  for (const char* key : {"vision_config", "audio_config", "mm_vision_tower"}) {
    if (given.Find({key}).second == nullptr) continue;
    config.unknown_parts.push_back(absl::StrCat("the encoder of ", key));
  }
  for (const char* key : {"num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers"}) {
    const json* count = given.Find({key}).second;
    if (count == nullptr || *count == 0) continue;
    config.unknown_parts.push_back(absl::StrCat("the MTP layers of ", key));
  }
  if (const json* cross = given.Find({"add_cross_attention"}).second; cross && *cross == true) {
    config.unknown_parts.emplace_back("the modules of add_cross_attention");
  }
}

}  // namespace

// As in transformers, an entry matches a module's name, a parent module, or the end of the name.
bool Fp8Config::Skips(const std::string& name) const {
  const std::string module(absl::StripSuffix(name, ".weight"));
  return std::ranges::any_of(skipped_modules, [&](const std::string& entry) {
    return MatchesPattern("*" + entry, module) || MatchesPattern(entry + ".*", name);
  });
}

absl::StatusOr<ModelConfig> ParseModelConfig(absl::string_view bytes) {
  FERRY_ASSIGN_OR_RETURN(const json outer, ParseJsonObject(bytes));
  const auto nested = outer.find("text_config");
  const bool is_nested = nested != outer.end() && nested->is_object();
  const json& text = is_nested ? *nested : outer;
  Settings given({&text, &outer});
  ModelConfig config;
  FERRY_ASSIGN_OR_RETURN(config.family, FindFamily(given.Text({"model_type"})));

  const json defaults = json::parse(config.family->defaults);
  Settings assumed({&text, &outer, &defaults});
  // transformers leaves the sizes that are at their defaults out of a nested config.
  Settings& required = is_nested ? assumed : given;
  config.dtype = ReadDType(given);
  config.vocabulary = required.Count({"vocab_size"}, kLargestSize);
  config.hidden = required.Count({"hidden_size", "n_embd"}, kLargestSize);
  config.layers = required.Count({"num_hidden_layers", "n_layer"}, kMostLayers);
  config.heads = required.Count({"num_attention_heads", "n_head"}, kMostParts);
  if (config.family->modules.contains(Role::kPositions)) {
    config.positions = assumed.Count({"n_positions", "max_position_embeddings"}, kLargestSize);
  }
  constexpr char kKvHeads[] = "num_key_value_heads";
  ReadAttention(given, assumed,
                text.contains(kKvHeads) ? config.heads : defaults.value(kKvHeads, config.heads),
                config);
  ReadMlps(required, assumed, config);
  config.tied = assumed.Flag("tie_word_embeddings");
  config.attention_bias = assumed.Flag("attention_bias");
  config.mlp_bias = assumed.Flag("mlp_bias");
  config.is_nested = is_nested;
  ReadUnknownParts(given, config);
  ReadHeads(given, config);
  FERRY_ASSIGN_OR_RETURN(config.fp8, ReadQuantization(given));
  FERRY_RETURN_IF_ERROR(given.status());
  FERRY_RETURN_IF_ERROR(assumed.status());
  return config;
}

absl::StatusOr<std::string> PlainConfig(absl::string_view bytes) {
  FERRY_ASSIGN_OR_RETURN(const ModelConfig config, ParseModelConfig(bytes));
  FERRY_ASSIGN_OR_RETURN(const json given, ParseJsonObject(bytes));
  json plain = given;
  if (given.contains("text_config") && given["text_config"].is_object()) {
    plain = given["text_config"];
    plain.update({{"model_type", config.family->model_type},
                  {"dtype", std::string(NameOf(config.dtype))},
                  {"vocab_size", config.vocabulary},
                  {"tie_word_embeddings", config.tied}});
    if (config.fp8 && given.contains("quantization_config")) {
      plain.emplace("quantization_config", given["quantization_config"]);
    }
  }
  const auto is_null = [&](const char* key) { return plain.contains(key) && plain[key].is_null(); };
  if (is_null("num_key_value_heads")) plain["num_key_value_heads"] = config.kv_heads;
  for (const char* key :
       {"head_dim", "attention_bias", "mlp_bias", "tie_word_embeddings", "n_positions",
        "decoder_sparse_step", "moe_intermediate_size", "num_experts", "num_local_experts"}) {
    if (is_null(key)) plain.erase(key);
  }
  if (plain == given) return DecodeText(bytes);
  return plain.dump(2) + "\n";
}

absl::StatusOr<ModelConfig> ReadModelConfig(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const std::string file, FindConfigFile(path));
  FERRY_ASSIGN_OR_RETURN(const std::string bytes, ReadSmallFile(file));
  absl::StatusOr<ModelConfig> config = ParseModelConfig(bytes);
  FERRY_RETURN_IF_ERROR(Annotate(config.status(), Quote(file)));
  return config;
}

}  // namespace ferry
