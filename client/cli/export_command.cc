#include <algorithm>
#include <ranges>

#include "client/cli/commands.h"
#include "client/cli/counted.h"
#include "client/cli/export_files.h"
#include "client/cli/progress_bar.h"
#include "client/cli/stop_signals.h"
#include "core/name_patterns.h"
#include "core/text.h"
#include "model/checkpoint_files.h"
#include "model/json_file.h"
#include "model/layout_file.h"
#include "model/matching.h"
#include "model/names.h"
#include "model/rank_file.h"
#include "nlohmann/json.hpp"

namespace ferry::cli {
namespace {

// The versions to try, with the best (the newest whole one) last. Others may still be cached.
absl::StatusOr<std::vector<v1::VersionInfo>> Candidates(const Client& client,
                                                        const ExportCommand& command) {
  if (!command.version.tag.empty()) {
    FERRY_ASSIGN_OR_RETURN(const VersionContents tagged,
                           client.Describe(command.model, command.version));
    return std::vector{tagged.info};
  }
  const std::optional<int64_t> label = command.version.label;
  FERRY_ASSIGN_OR_RETURN(auto versions, client.Versions(command.model));
  std::erase_if(versions, [&](const v1::VersionInfo& info) {
    return info.model() != command.model || label.value_or(info.version()) != info.version();
  });
  std::ranges::stable_partition(
      versions, [](const auto& info) { return !info.unavailable_reason().empty(); });
  if (!versions.empty()) return versions;
  return absl::NotFoundError(absl::StrFormat("model %s has no version%s; see ferry versions",
                                             Quote(command.model),
                                             label ? absl::StrFormat(" %d", *label) : ""));
}

// Empty if there is none.
absl::StatusOr<std::string> FindConfig(const ExportCommand& command, const v1::VersionInfo& info,
                                       const SmallFiles& files) {
  if (!command.config.empty()) {
    FERRY_ASSIGN_OR_RETURN(const std::string file, FindConfigFile(command.config));
    return ReadSmallText(file);
  }
  const absl::StatusOr<nlohmann::json> metadata = ParseJsonObject(info.metadata());
  const bool has_one = metadata.ok() && metadata->contains("config") &&
                       metadata->at("config").contains("model_type");
  if (has_one) return metadata->at("config").dump(2) + "\n";
  return files.contains(kConfigFile) ? files.at(kConfigFile) : "";
}

// What an export writes.
struct Output {
  // Its tensors are all of the version's, so a fetch finds each one accounted for. Those that are
  // ignored have no pieces.
  Layout layout;
  std::vector<TensorSpec> extras;
  std::string config;
  std::vector<std::string> notes;
};

absl::StatusOr<Fetched> FetchFrom(const Client& client, const v1::VersionInfo& info,
                                  FetchOptions options) {
  options.id = info.id();
  options.timeout = absl::ZeroDuration();
  options.applied = false;
  return client.Fetch(info.model(), options);
}

// Calls `use` with the offset and the bytes of each chunk.
absl::Status ReadInChunks(const Tensor& tensor,
                          absl::FunctionRef<absl::Status(int64_t, const std::string&)> use) {
  std::string chunk;
  for (int64_t done = 0; done < tensor.nbytes(); done += std::ssize(chunk)) {
    chunk.resize(std::min(8 * kMiB, tensor.nbytes() - done));
    FERRY_ASSIGN_OR_RETURN(const Tensor part,
                           tensor.View(done, {std::ssize(chunk)}, DType::kUInt8));
    FERRY_RETURN_IF_ERROR(part.Read(chunk.data(), std::ssize(chunk)));
    FERRY_RETURN_IF_ERROR(use(done, chunk));
  }
  return absl::OkStatus();
}

// Only one of two tied tensors is written, but a trainer may have published copies that differ.
absl::Status CheckTie(const Client& client, const VersionContents& version,
                      const TensorSpec& embedding, const TensorSpec& head) {
  const auto origin = [&](const TensorSpec& tensor) {
    const auto found = std::ranges::find(version.tensors, tensor.name, &TensorSpec::name);
    return version.tied_to[found - version.tensors.begin()];
  };
  if (origin(embedding) == origin(head)) return absl::OkStatus();
  const auto differs = [&] {
    return InvalidArgument("%s differs from %s, and the config has tie_word_embeddings",
                           Quote(head.name), Quote(embedding.name));
  };
  if (embedding.dtype != head.dtype || embedding.shape != head.shape) return differs();
  FERRY_ASSIGN_OR_RETURN(const Fetched both,
                         FetchFrom(client, version.info, {.names = {embedding.name, head.name}}));
  FERRY_ASSIGN_OR_RETURN(const Tensor first, both.Get(embedding.name));
  FERRY_ASSIGN_OR_RETURN(const Tensor second, both.Get(head.name));
  return ReadInChunks(first, [&](int64_t offset, const std::string& ours) -> absl::Status {
    std::string theirs(ours.size(), '\0');
    FERRY_ASSIGN_OR_RETURN(const Tensor part,
                           second.View(offset, {std::ssize(theirs)}, DType::kUInt8));
    FERRY_RETURN_IF_ERROR(part.Read(theirs.data(), std::ssize(theirs)));
    return ours == theirs ? absl::OkStatus() : differs();
  });
}

absl::Status Arrange(const Client& client, const VersionContents& version, const Listing& kept,
                     const ModelConfig& config, const LayoutSpec& spec, Output& output) {
  FERRY_ASSIGN_OR_RETURN(const MatchedModel matched, MatchedModel::Of(config, {"hf"}, {kept}));
  FERRY_ASSIGN_OR_RETURN(const Layout target, MakeLayout(matched.model, spec));
  for (const MatchedModel::Tie tie : matched.ties) {
    FERRY_RETURN_IF_ERROR(
        CheckTie(client, version, kept.tensors[tie.embedding], kept.tensors[tie.head]));
  }
  output.layout = InTermsOfListing(target, matched, kept);
  output.extras.assign(matched.model.extras().begin(), matched.model.extras().end());
  if (config.fp8 && !matched.model.HasFp8()) {
    FERRY_ASSIGN_OR_RETURN(output.config, PlainConfig(output.config));
  }
  return absl::OkStatus();
}

// A tensor that is tied to one of the layout's is no loss.
absl::StatusOr<Layout> ReadLayoutFor(const VersionContents& version, const std::string& file,
                                     std::vector<std::string> ignore) {
  FERRY_ASSIGN_OR_RETURN(Layout layout, ReadLayoutFile(file));
  for (size_t i = 0; i < version.tensors.size(); ++i) {
    const TensorSpec& first = version.tensors[version.tied_to[i]];
    if (&first == &version.tensors[i]) continue;
    for (const auto& [taken, twin] :
         {std::pair(&first, &version.tensors[i]), std::pair(&version.tensors[i], &first)}) {
      if (std::ranges::count(layout.tensors, taken->name, &TensorSpec::name) > 0)
        ignore.push_back(twin->name);
    }
  }
  return FitLayout(std::move(layout), version.tensors, ignore);
}

absl::StatusOr<Output> Prepare(const Client& client, const ExportCommand& command,
                               const VersionContents& version, const SmallFiles& files,
                               const LayoutSpec& spec) {
  Listing kept;
  std::vector<TensorSpec> ignored;
  std::vector<std::string> ignored_names;
  for (const TensorSpec& tensor : version.tensors) {
    if (MatchesAny(command.ignore, tensor.name)) {
      ignored.push_back(tensor);
      ignored_names.push_back(tensor.name);
    } else {
      kept.tensors.push_back({tensor});
    }
  }
  if (kept.tensors.empty()) return InvalidArgument("--ignore leaves no tensor; narrow it");

  Output output;
  if (!ignored.empty()) output.notes.push_back("ignored: " + ListNames(ignored_names));
  FERRY_ASSIGN_OR_RETURN(output.config, FindConfig(command, version.info, files));
  if (!spec.file.empty()) {
    FERRY_ASSIGN_OR_RETURN(output.layout, ReadLayoutFor(version, spec.file, command.ignore));
    return output;
  }
  if (output.config.empty() && !command.to.empty()) {
    return InvalidArgument(
        "--to needs the model's config, which its metadata lacks; give --config");
  }
  const absl::StatusOr<ModelConfig> config = ParseModelConfig(output.config);
  if (command.raw || (!config.ok() && command.to.empty() && command.config.empty())) {
    output.layout = WholeTensors({kept.tensors.begin(), kept.tensors.end()});
  } else {
    FERRY_RETURN_IF_ERROR(Annotate(config.status(), "the config"));
    if (!command.config.empty()) {
      FERRY_ASSIGN_OR_RETURN(output.config, PlainConfig(output.config));
    }
    const absl::Status arranged = Arrange(client, version, kept, *config, spec, output);
    if (absl::IsInvalidArgument(arranged)) {
      return InvalidArgument(
          "version %d of %s: %s; --ignore leaves tensors out, and --raw writes all as they are",
          version.info.version(), Quote(command.model), arranged.message());
    }
    FERRY_RETURN_IF_ERROR(arranged);
  }
  output.layout.tensors.insert(output.layout.tensors.end(), ignored.begin(), ignored.end());
  return output;
}

absl::Status WriteRank(const Fetched& fetched, const std::vector<TensorSpec>& buffers,
                       const RankFile& rank_file,
                       absl::FunctionRef<absl::Status(int64_t)> on_written) {
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(rank_file.path, File::Mode::kWrite));
  for (size_t i = 0; i < buffers.size(); ++i) {
    FERRY_ASSIGN_OR_RETURN(const Tensor tensor, fetched.Get(buffers[i].name));
    FERRY_RETURN_IF_ERROR(ReadInChunks(tensor, [&](int64_t offset, const std::string& chunk) {
      const absl::Status status =
          file.Write(rank_file.offsets[i] + offset, chunk.data(), std::ssize(chunk));
      return status.ok() ? on_written(std::ssize(chunk)) : status;
    }));
  }
  return absl::OkStatus();
}

absl::Status ExportVersion(const Client& client, const ExportCommand& command,
                           const v1::VersionInfo& info) {
  FERRY_ASSIGN_OR_RETURN(const LayoutSpec spec,
                         LayoutSpec::Parse(command.to.empty() ? "hf" : command.to));
  FERRY_ASSIGN_OR_RETURN(const VersionContents version,
                         client.Describe(command.model, info, absl::ZeroDuration()));
  FERRY_ASSIGN_OR_RETURN(SmallFiles files,
                         client.FetchFiles(command.model, info, absl::ZeroDuration()));
  FERRY_ASSIGN_OR_RETURN(Output output, Prepare(client, command, version, files, spec));
  if (!output.config.empty()) {
    files[kConfigFile] = FitConfigToWeights(output.config, output.layout, output.notes);
  }
  AddFilesOfMetadata(info.metadata(), files);
  if (!spec.file.empty()) files.erase(kLayoutFileName);
  FERRY_ASSIGN_OR_RETURN(StagedFolder folder, StagedFolder::Begin(command.folder));
  FERRY_RETURN_IF_ERROR(WriteFiles(files, folder));
  if (!spec.file.empty()) FERRY_RETURN_IF_ERROR(WriteLayoutFile(folder, output.layout));

  const int rank_count = static_cast<int>(output.layout.ranks.size());
  int64_t expected = 0;
  for (const RankLayout& rank : output.layout.ranks) {
    for (const TensorSpec& buffer : rank.buffers) expected += buffer.bytes();
  }
  int64_t written = 0;
  for (ProgressBar bar; const int rank : std::views::iota(0, rank_count)) {
    const std::vector<TensorSpec>& buffers = output.layout.ranks[rank].buffers;
    bar.Show(written, expected);
    FERRY_ASSIGN_OR_RETURN(const RankFile file,
                           RankFile::Begin(folder, spec, rank, rank_count, buffers, output.extras));
    FERRY_ASSIGN_OR_RETURN(
        const Fetched fetched,
        FetchFrom(client, info,
                  {.layout = &output.layout, .rank = rank, .ignore = command.ignore}));
    FERRY_RETURN_IF_ERROR(WriteRank(fetched, buffers, file, [&](int64_t size) {
      bar.Show(written += size, expected);
      return CheckStopSignals();
    }));
  }
  if (spec.preset == "hf" && files.contains(kAdapterConfigFile) && !files.contains(kConfigFile)) {
    FERRY_RETURN_IF_ERROR(NameAsAdapter(folder));
  }
  FERRY_RETURN_IF_ERROR(folder.Commit());
  absl::PrintF("exported version %d of %s: %s in %s\n", info.version(), Quote(command.model),
               FormatSize(written), Counted(rank_count, "file"));
  for (const std::string& note : output.notes) absl::PrintF("%s\n", note);
  return absl::OkStatus();
}

absl::Status Export(const Client& client, const ExportCommand& command) {
  FERRY_ASSIGN_OR_RETURN(const std::vector<v1::VersionInfo> versions, Candidates(client, command));
  absl::Status first;
  for (const v1::VersionInfo& info : versions | std::views::reverse) {
    absl::Status status = ExportVersion(client, command, info);
    if (!absl::IsUnavailable(status) && (status.ok() || first.ok())) return status;
    first.Update(status);
  }
  return first;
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
