#include <ranges>

#include "client/cli/commands.h"
#include "client/cli/progress_bar.h"
#include "client/cli/stop_signals.h"
#include "core/text.h"
#include "model/checkpoint_files.h"
#include "model/json_file.h"
#include "model/presets.h"
#include "model/rank_file.h"
#include "nlohmann/json.hpp"

namespace ferry::cli {
namespace {

absl::StatusOr<v1::VersionInfo> Choose(const Client& client, const ExportCommand& command) {
  FERRY_ASSIGN_OR_RETURN(auto versions, client.Versions(command.model));
  std::erase_if(versions, [&](const v1::VersionInfo& info) {
    return info.model() != command.model ||
           command.version.value_or(info.version()) != info.version();
  });
  // If none is whole, fetching the newest says why.
  std::ranges::stable_partition(
      versions, [](const auto& info) { return !info.unavailable_reason().empty(); });
  if (!versions.empty()) return versions.back();
  return absl::NotFoundError(
      absl::StrFormat("model %s has no version%s; see ferry versions", Quote(command.model),
                      command.version ? absl::StrFormat(" %d", *command.version) : ""));
}

// Empty if there is none.
absl::StatusOr<std::string> FindConfig(const ExportCommand& command, const v1::VersionInfo& info) {
  if (!command.config.empty()) {
    FERRY_ASSIGN_OR_RETURN(const std::string given, ReadSmallFile(FindConfigFile(command.config)));
    return PlainConfig(given);
  }
  const absl::StatusOr<nlohmann::json> metadata = ParseJsonObject(info.metadata());
  const bool has_one = metadata.ok() && metadata->contains("config") &&
                       metadata->at("config").contains("model_type");
  return has_one ? metadata->at("config").dump(2) + "\n" : "";
}

absl::StatusOr<Layout> LayoutFor(const std::string& config, const LayoutSpec& spec) {
  if (config.empty()) {
    return InvalidArgument(
        "--to needs the model's config, which its metadata lacks; give --config");
  }
  FERRY_ASSIGN_OR_RETURN(ModelConfig parsed, ParseModelConfig(config));
  FERRY_ASSIGN_OR_RETURN(const Model model, Model::Of(std::move(parsed)));
  return MakeLayout(model, spec);
}

absl::Status WriteRank(const Fetched& fetched, const RankFile& rank_file,
                       absl::FunctionRef<absl::Status(int64_t)> on_written) {
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(rank_file.path, File::Mode::kWrite));
  std::vector<std::byte> chunk(8 * kMiB);
  for (size_t i = 0; const TensorSpec& buffer : fetched.buffers()) {
    FERRY_ASSIGN_OR_RETURN(const Tensor tensor, fetched.Get(buffer.name));
    for (int64_t done = 0; done < buffer.bytes(); done += std::ssize(chunk)) {
      const int64_t size = std::min<int64_t>(std::ssize(chunk), buffer.bytes() - done);
      FERRY_ASSIGN_OR_RETURN(const Tensor part, tensor.View(done, {size}, DType::kUInt8));
      FERRY_RETURN_IF_ERROR(part.Read(chunk.data(), size));
      FERRY_RETURN_IF_ERROR(file.Write(rank_file.offsets[i] + done, chunk.data(), size));
      FERRY_RETURN_IF_ERROR(on_written(size));
    }
    ++i;
  }
  return absl::OkStatus();
}

absl::Status Export(const Client& client, const ExportCommand& command) {
  FERRY_ASSIGN_OR_RETURN(const LayoutSpec spec,
                         LayoutSpec::Parse(command.to.empty() ? "hf" : command.to));
  FERRY_ASSIGN_OR_RETURN(const v1::VersionInfo info, Choose(client, command));
  FERRY_ASSIGN_OR_RETURN(const std::string config, FindConfig(command, info));
  std::optional<Layout> layout;
  if (!command.to.empty() || (!config.empty() && ParseModelConfig(config).ok())) {
    FERRY_ASSIGN_OR_RETURN(layout, LayoutFor(config, spec));
  }
  FERRY_ASSIGN_OR_RETURN(StagedFolder folder, StagedFolder::Begin(command.folder));
  if (!config.empty()) FERRY_RETURN_IF_ERROR(WriteNewFile(folder.PathOf("config.json"), config));

  const int rank_count = layout ? static_cast<int>(layout->ranks.size()) : 1;
  int64_t written = 0;
  for (ProgressBar bar; const int rank : std::views::iota(0, rank_count)) {
    FERRY_ASSIGN_OR_RETURN(const Fetched fetched,
                           client.Fetch(command.model, {.version = info.version(),
                                                        .layout = layout ? &*layout : nullptr,
                                                        .rank = rank,
                                                        .timeout = absl::ZeroDuration()}));
    if (fetched.info().id() != info.id()) {
      return absl::AbortedError(
          absl::StrFormat("version %d has been replaced; export it again", info.version()));
    }
    FERRY_ASSIGN_OR_RETURN(const RankFile file,
                           RankFile::Begin(folder, spec, rank, rank_count, fetched.buffers()));
    int64_t expected = written;
    for (const TensorSpec& buffer : fetched.buffers())
      expected += buffer.bytes() * (rank_count - rank);
    FERRY_RETURN_IF_ERROR(WriteRank(fetched, file, [&](int64_t size) {
      bar.Show(written += size, expected);
      return CheckStopSignals();
    }));
  }
  FERRY_RETURN_IF_ERROR(folder.Commit());
  absl::PrintF("exported version %d of %s: %s in %d %s\n", info.version(), Quote(command.model),
               FormatSize(written), rank_count, rank_count == 1 ? "file" : "files");
  return absl::OkStatus();
}

}  // namespace

absl::Status RunExport(ConnectOptions connect, const ExportCommand& command) {
  DeferStopSignals();
  connect.interrupted = [] { return !CheckStopSignals().ok(); };
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  const absl::Status status = Export(client, command);
  if (!status.ok()) ObeyStopSignals();
  return status;
}

}  // namespace ferry::cli
