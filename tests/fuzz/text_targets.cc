// What people write: config.json, layouts, and flags.
#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "core/address.h"
#include "core/name_patterns.h"
#include "core/os/text_file.h"
#include "core/text.h"
#include "model/layout_file.h"
#include "model/presets.h"
#include "plan/reshape.h"
#include "server/device/device_id.h"
#include "server/process/flags.h"
#include "tests/fuzz/targets.h"

namespace ferry::fuzz {
namespace {

// A larger model is valid too, but would take the fuzzer's time.
bool IsSmall(const ModelConfig& config, const LayoutSpec& spec) {
  return config.layers <= 4 && config.experts <= 8 && config.heads <= 64 && HasFewRanks(spec);
}

// A layout's spec on the first line, and then a config.json.
bool Configs(const std::string& input) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(input, absl::MaxSplits('\n', 1));
  const absl::StatusOr<LayoutSpec> spec = LayoutSpec::Parse(parts.first);
  const absl::StatusOr<ModelConfig> config = ParseModelConfig(parts.second);
  PlainConfig(parts.second).IgnoreError();
  if (!spec.ok() || !spec->file.empty() || !config.ok() || !IsSmall(*config, *spec)) return false;
  const absl::StatusOr<Model> model = Model::AsConfigured(*config, std::nullopt);
  if (!model.ok()) return false;
  const absl::StatusOr<Layout> layout = MakeLayout(*model, *spec);
  if (layout.ok()) Expect(CheckLayout(*layout).ok(), "a preset's layout is valid");
  return layout.ok();
}

std::vector<std::string> ConfigSeeds() {
  const std::string sizes = R"("vocab_size": 256, "hidden_size": 64, "intermediate_size": 128,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2)";
  const auto config = [&](const std::string& more) { return "\n{" + more + ", " + sizes + "}"; };
  return {"vllm:tp=2,pp=2" + config(R"("model_type": "llama", "tie_word_embeddings": true)"),
          "megatron:tp=2,ep=2,dp=2" + config(R"("model_type": "mixtral", "num_local_experts": 4)"),
          "fsdp2:dp=3,tp=2" + config(R"("model_type": "qwen3", "head_dim": 8, "dtype": "bfloat16",
          "architectures": ["Qwen3ForSequenceClassification"], "num_labels": 2)"),
          "hf" + config(R"("model_type": "qwen2", "quantization_config": {"quant_method": "fp8",
          "weight_block_size": [16, 16], "modules_to_not_convert": ["lm_head"]})"),
          std::string("zero3:dp=3\n") +
              R"({"model_type": "gpt2", "vocab_size": 9, "n_positions": 4, "n_layer": 1,
          "n_embd": 8, "n_head": 2})"};
}

template <typename Value>
bool ReadsBack(const std::string& input) {
  const absl::StatusOr<Value> value = Value::Parse(input);
  if (!value.ok()) return false;
  const absl::StatusOr<Value> again = Value::Parse(value->ToString());
  Expect(again.ok() && again->ToString() == value->ToString(), "a value reads back");
  return true;
}

bool LayoutFile(const std::string& input) {
  const absl::StatusOr<Layout> layout = ParseLayoutJson(input);
  if (!layout.ok()) return false;
  const absl::StatusOr<std::string> text = ToLayoutJson(*layout);
  Expect(text.ok() && ParseLayoutJson(*text).ok(), "a layout reads back");
  return true;
}

// ferryd's arguments, one on each line.
bool CommandLine(const std::string& input) {
  if (absl::StrContains(input, "file")) return false;  // Such a flag would open any path.
  const std::vector<std::string> words = absl::StrSplit(input, '\n');
  std::vector<const char*> arguments = {"ferryd"};
  for (const std::string& word : words) arguments.push_back(word.c_str());
  return server::ParseFlags(static_cast<int>(arguments.size()), arguments.data()).ok();
}

// Each input goes to every parser.
bool Texts(const std::string& input) {
  Expect(IsUtf8(DecodeText(input).value_or("")), "decoded text is UTF-8");
  const std::string quoted = Quote(input);
  Expect(IsUtf8(quoted) && quoted.find('\n') == std::string::npos, "a quote is one line of UTF-8");
  Expect(MatchesPattern(input, input), "a pattern matches itself");
  const absl::StatusOr<int64_t> size = ParseSize(input);
  const absl::StatusOr<absl::Duration> time = ParseTime(input);
  Expect(size.value_or(0) >= 0, "no size is negative");
  Expect(!time.ok() || *time > absl::ZeroDuration(), "a time is positive");
  return std::max({size.ok(), time.ok(), ReadsBack<HostPort>(input), ReadsBack<Topology>(input),
                   ReadsBack<LayoutSpec>(input), ReadsBack<server::DeviceId>(input),
                   LayoutFile(input), CommandLine(input)});
}

}  // namespace

std::vector<Target> TextTargets() {
  const Layout layout = WholeTensors({{.name = "w", .dtype = DType::kFloat16, .shape = {2, 3}}});
  return {{"configs", Configs, ConfigSeeds()},
          {"texts",
           Texts,
           {"1.5GiB", "500ms", "[::1]:7070", "pp=2,tp=4", "megatron:pp=2,layers=1+3", "cuda:1",
            "--listen=127.0.0.1:1\n--peer_timeout\n2s\n--memory_limit=1G\n--insecure",
            *ToLayoutJson(layout)}}};
}

}  // namespace ferry::fuzz
