#include "server/weights/spec/quantization_config.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/name_patterns.h"
#include "core/scale_grid.h"
#include "core/text.h"
#include "model/json_file.h"
#include "nlohmann/json.hpp"

namespace ferry::server {
namespace {

using nlohmann::json;

bool IsOneOf(absl::string_view text, std::initializer_list<absl::string_view> choices) {
  return std::ranges::count(choices, text) > 0;
}

// The parts of a weight's name, without those that wrappers and lists of modules add.
std::vector<absl::string_view> PlainPath(absl::string_view name) {
  std::vector<absl::string_view> path;
  bool is_adapters_name = false;
  for (const absl::string_view part : absl::StrSplit(name, '.')) {
    if (std::exchange(is_adapters_name, part == "modules_to_save") || is_adapters_name ||
        std::ranges::all_of(part, absl::ascii_isdigit) ||
        IsOneOf(part, {"base_layer", "original_module", "token_adapter", "module", "_orig_mod",
                       "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})) {
      continue;
    }
    path.push_back(part);
  }
  return path;
}

const json& MemberOf(const json& object, const char* key) {
  static const auto* const kNull = new json();
  const auto found = object.find(key);
  return found == object.end() ? *kNull : *found;
}

json ConfigIn(absl::string_view metadata) {
  if (!absl::StrContains(metadata, "quantization_config")) return nullptr;
  const absl::StatusOr<json> parsed = ParseJsonObject(metadata);
  if (!parsed.ok()) return nullptr;
  const json& config = MemberOf(*parsed, "config");
  const json& own = MemberOf(config, "quantization_config");
  return own.is_null() ? MemberOf(MemberOf(config, "text_config"), "quantization_config") : own;
}

std::string Show(absl::string_view key, const json& value) {
  return absl::StrCat(key, " ", Printable(value.dump(), 200));
}

// The first setting whose value is not what our conversion gives, or empty.
std::string FindUnsupported(const json& config) {
  if (!config.is_object()) return Show("the value", config);
  constexpr std::array<std::pair<const char*, const char*>, 7> kSettings = {
      {{"quant_method", "fp8"},
       {"fmt", "e4m3"},
       {"activation_scheme", "dynamic"},
       {"scale_fmt", "float"},
       {"store_dtype", "fp8"},
       {"expert_dtype", "fp8"},
       {"modules_to_convert", ""}}};
  for (const auto& [key, supported] : kSettings) {
    const json& value = MemberOf(config, key);
    if (!value.empty() && value != supported) return Show(key, value);
  }
  return "";
}

// Whether any run of consecutive dotted parts of `name` is in `modules`.
bool HasModule(absl::string_view name, const absl::flat_hash_set<std::string>& modules) {
  for (size_t start = 0; !modules.empty() && start < name.size();) {
    for (size_t end = start; end < name.size();) {
      end = std::min(name.find('.', end + 1), name.size());
      if (modules.contains(name.substr(start, end - start))) return true;
    }
    start = std::min(name.find('.', start), name.size()) + 1;
  }
  return false;
}

}  // namespace

bool IsLinearWeight(const TensorSpec& tensor) {
  if (tensor.shape.size() != 2 && tensor.shape.size() != 3) return false;
  const std::vector<absl::string_view> path = PlainPath(tensor.name);
  const auto is_never = [](absl::string_view part) {
    return absl::StartsWith(part, "lora_") ||
           IsOneOf(part, {"router", "score", "classifier", "v_head", "value_head"});
  };
  if (path.empty() || std::ranges::any_of(path, is_never)) return false;
  if (tensor.shape.size() == 3) {
    return std::ranges::count(path, "experts") > 0 && !absl::EndsWith(path.back(), "bias");
  }
  if (path.back() != "weight") return false;
  const std::string module = absl::AsciiStrToLower(path.size() > 1 ? path.rbegin()[1] : "");
  return !absl::StrContains(module, "emb") && !absl::StrContains(module, "norm") &&
         !absl::EndsWith(module, "_bias") && !absl::EndsWith(module, "_head") &&
         !IsOneOf(module, {"wte", "wpe", "shared", "codebook", "head", "output_layer", "output",
                           "gate", "shared_expert_gate"});
}

std::string QuantizationConfig::TextIn(absl::string_view metadata) {
  const json config = ConfigIn(metadata);
  return config.is_null() ? "" : config.dump();
}

QuantizationConfig::QuantizationConfig(absl::string_view metadata) {
  const json config = ConfigIn(metadata);
  if (config.is_null()) return;
  unsupported_ = FindUnsupported(config);
  const auto refuse = [&](absl::string_view key, const json& value) {
    if (unsupported_.empty()) unsupported_ = Show(key, value);
  };
  const json& block = MemberOf(config, "weight_block_size");
  const auto is_size = [](const json& size) {
    return size.is_number_integer() && size.get<int64_t>() > 0 && size.get<int64_t>() <= INT32_MAX;
  };
  if (block.is_array() && block.size() == 2 && is_size(block[0]) && is_size(block[1])) {
    block_ = {block[0].get<int64_t>(), block[1].get<int64_t>()};
  }
  if (!block.is_null() && block_ != std::array{kFp8Block, kFp8Block}) {
    refuse("weight_block_size", block);
  }
  for (const char* key : {"modules_to_not_convert", "ignored_layers", "ignore", "exclude",
                          "exclude_modules", "excluded_modules"}) {
    // A value that is no list iterates as a list of itself.
    for (const json& entry : MemberOf(config, key)) {
      entry.is_string() ? AddSkipped(entry.get_ref<const std::string&>()) : refuse(key, entry);
    }
  }
}

// transformers takes any entry for a regular expression, and compressed-tensors those after "re:".
// We read those that need no more than a wildcard.
void QuantizationConfig::AddSkipped(absl::string_view entry) {
  absl::string_view rest = entry;
  const bool is_regex = absl::ConsumePrefix(&rest, "re:");
  absl::ConsumePrefix(&rest, "^");
  const bool is_closed = absl::ConsumeSuffix(&rest, "$");
  std::string text = is_regex || absl::StartsWith(rest, ".*") || absl::StrContains(rest, "\\.")
                         ? absl::StrReplaceAll(rest, {{"\\.", "."}, {".*", "*"}})
                         : std::string(rest);
  text = std::string(absl::StripPrefix(absl::StripSuffix(text, "."), "."));
  if (text.find_first_of("\\[](){}|+?^$") != std::string::npos ||
      std::ssize(patterns_) == kMaxPatterns) {
    if (unsupported_.empty()) unsupported_ = "the pattern " + Quote(entry);
  } else if (is_regex) {
    patterns_.push_back(absl::StrCat("*.", text, is_closed ? ".*" : "*"));
  } else if (absl::StrContains(text, '*')) {
    patterns_.push_back(absl::StrCat("*.", text, ".*"));
  } else {
    const size_t at = text.find(".experts.");
    if (at != std::string::npos && absl::ascii_isdigit(text[text.find('.', at + 1) + 1])) {
      stacks_.insert(text.substr(0, text.find('.', at + 1)));
    }
    modules_.insert(std::move(text));
  }
}

absl::Status QuantizationConfig::CheckAllows(v1::Quantization quantization) const {
  if (!unsupported_.empty()) {
    return InvalidArgument(
        "its quantization_config has %s, which quantize cannot honour; fetch it as it is, or give "
        "into, whose FP8 tensors say what to convert",
        unsupported_);
  }
  if (!block_ || quantization == v1::QUANTIZATION_FP8_BLOCK) return absl::OkStatus();
  return InvalidArgument(
      "its quantization_config has a weight_block_size of 128 by 128; quantize to fp8_block");
}

bool QuantizationConfig::Skips(absl::string_view name, bool is_stack) const {
  if (HasModule(name, modules_) || (is_stack && HasModule(name, stacks_))) return true;
  return !patterns_.empty() && MatchesAny(patterns_, absl::StrCat(".", name, "."));
}

}  // namespace ferry::server
