#include <sys/stat.h>

#include <cmath>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/bench/bench_timer.h"
#include "client/cli/bench/layout_benches.h"
#include "client/cli/reference.h"
#include "core/os/subprocess.h"
#include "core/text.h"
#include "model/presets.h"
#include "model/safetensors.h"

namespace ferry::cli {
namespace {

struct Case {
  const char* family;
  const char* from;
  const char* to;
};

constexpr auto kCases = std::to_array<Case>({{"llama", "hf", "vllm:tp=4"},
                                             {"llama", "vllm:tp=4", "hf"},
                                             {"llama", "fsdp2:dp=8", "megatron:tp=2,pp=2"},
                                             {"mixtral", "megatron:tp=4,ep=4,etp=1", "vllm:tp=4"},
                                             {"gpt2", "hf", "vllm:tp=2"}});

// Eight layers, of about this many parameters in all.
std::string ConfigOf(const std::string& family, int64_t elements) {
  const auto head_size =
      std::max<int64_t>(std::llround(std::sqrt(static_cast<double>(elements) / 100) / 16), 1);
  return absl::StrFormat(
      R"({"model_type": "%s", "dtype": "bfloat16", "num_hidden_layers": 8, "hidden_size": %d,
          "num_attention_heads": 16, "num_key_value_heads": %d, "vocab_size": %d,
          "intermediate_size": %d, "num_experts": 4})",
      family, 16 * head_size, family == "gpt2" ? 16 : 4, 64 * head_size + 1,
      (family == "mixtral" ? 12 : 48) * head_size);
}

// Returns the bytes of its tensors.
absl::StatusOr<int64_t> WriteCheckpoint(const std::string& folder, const std::string& config) {
  if (mkdir(folder.c_str(), 0700) != 0) return ErrnoError("cannot make " + Quote(folder));
  FERRY_ASSIGN_OR_RETURN(const File json, File::Open(folder + "/config.json", File::Mode::kCreate));
  FERRY_RETURN_IF_ERROR(json.Write(0, config.data(), std::ssize(config)));
  FERRY_ASSIGN_OR_RETURN(const Layout layout, MakeLayout(folder, "hf"));
  const std::vector<TensorSpec>& tensors = layout.ranks[0].buffers;
  FERRY_ASSIGN_OR_RETURN(const SafetensorsHeader header,
                         MakeSafetensorsHeader(tensors, {{"format", "pt"}}));
  FERRY_ASSIGN_OR_RETURN(const File file,
                         File::Open(folder + "/model.safetensors", File::Mode::kCreate));
  FERRY_RETURN_IF_ERROR(file.Write(0, header.bytes.data(), std::ssize(header.bytes)));
  int64_t total = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    std::vector<std::byte> weights(tensors[i].bytes());
    FillWithWeights(tensors[i].dtype, i, absl::MakeSpan(weights));
    FERRY_RETURN_IF_ERROR(file.Write(header.offsets[i], weights.data(), std::ssize(weights)));
    total += std::ssize(weights);
  }
  return total;
}

// Returns its seconds.
absl::StatusOr<double> Time(const std::vector<std::string>& command) {
  const absl::Time start = absl::Now();
  FERRY_ASSIGN_OR_RETURN(const auto process, Subprocess::Start(command, {.capture_errors = true}));
  FERRY_ASSIGN_OR_RETURN(const std::string output, process->ReadAll(absl::InfiniteFuture()));
  const double seconds = absl::ToDoubleSeconds(absl::Now() - start);
  FERRY_ASSIGN_OR_RETURN(const int exit_code, process->Wait(absl::InfiniteFuture()));
  if (exit_code == 0) return seconds;
  return absl::InternalError(absl::StrCat(command[0], " failed: ", Printable(output, 500)));
}

void Remove(const std::string& path) {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

absl::Status Run(const Case& row, const BenchOptions& options) {
  std::string folder = "/dev/shm/ferry-bench-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return ErrnoError("cannot make a folder in /dev/shm");
  const absl::Cleanup remove = [&] { Remove(folder); };
  const std::string original = folder + "/original";
  const std::string input = folder + "/input";
  const std::string output = folder + "/output";
  FERRY_ASSIGN_OR_RETURN(const std::string ferry, OwnExecutable());
  FERRY_ASSIGN_OR_RETURN(const int64_t bytes,
                         WriteCheckpoint(original, ConfigOf(row.family, options.elements)));
  FERRY_RETURN_IF_ERROR(Time({ferry, "reshard", original, input, "--to", row.from}).status());

  std::vector<double> ours;
  std::vector<double> copies;
  for (int run = 0; run < options.repeats; ++run) {
    Remove(output);
    FERRY_ASSIGN_OR_RETURN(copies.emplace_back(), Time({"cp", "-r", input, output}));
    Remove(output);
    FERRY_ASSIGN_OR_RETURN(ours.emplace_back(),
                           Time({ferry, "reshard", input, output, "--to", row.to}));
  }
  Remove(input);
  FERRY_RETURN_IF_ERROR(Time({ferry, "reshard", output, input, "--to", "hf"}).status());
  FERRY_RETURN_IF_ERROR(
      Time({"cmp", original + "/model.safetensors", input + "/model.safetensors"}).status());
  absl::PrintF("%-8s %-48s %8.1f %9.1f %9.1f %7.2f\n", "reshard",
               absl::StrCat(row.family, ", ", row.from, " to ", row.to),
               static_cast<double>(bytes) / 1e6, Median(ours) * 1e3, Median(copies) * 1e3,
               Median(ours) / Median(copies));
  std::fflush(stdout);
  return absl::OkStatus();
}

}  // namespace

absl::Status BenchReshard(const BenchOptions& options) {
  absl::PrintF(
      "# Medians of %d runs of ferry reshard and of cp -r, by turns, in /dev/shm. Each result is\n"
      "# taken back to hf, and compared with the original file.\n",
      options.repeats);
  absl::PrintF("%-8s %-48s %8s %9s %9s %7s\n", "# op", "case", "MB", "ms", "cp ms", "ratio");
  for (const Case& row : kCases) FERRY_RETURN_IF_ERROR(Run(row, options));
  return absl::OkStatus();
}

}  // namespace ferry::cli
