#include "model/reshard.h"

#include "absl/strings/str_cat.h"
#include "core/name_patterns.h"
#include "core/os/staged_folder.h"
#include "model/checkpoint_files.h"
#include "model/json_file.h"
#include "model/layout_file.h"
#include "model/shard_writer.h"

namespace ferry {
namespace {

// Strips any byte order mark from JSON, since transformers cannot read one.
absl::Status CopyCompanion(const std::string& from, const std::string& to) {
  FERRY_ASSIGN_OR_RETURN(const std::string bytes,
                         from.ends_with(".json") ? ReadSmallText(from) : ReadSmallFile(from));
  return WriteNewFile(to, bytes);
}

struct Conversion {
  StoredModel source;
  Layout target;
  std::string config;  // For the output. Empty if there is none.
};

absl::StatusOr<ModelConfig> ReadNeededConfig(const std::string& file) {
  absl::StatusOr<ModelConfig> config = ReadModelConfig(file);
  if (!absl::IsNotFound(config.status())) return config;
  return absl::NotFoundError(
      absl::StrCat(config.status().message(), "; put the model's config there, or give its path"));
}

absl::StatusOr<Conversion> BetweenPresets(const ReshardOptions& options, const LayoutSpec& from,
                                          std::vector<SafetensorsFileInfo> files,
                                          const std::string& config_file) {
  if (!options.ignore.empty()) {
    return InvalidArgument("--ignore is for layout files, since a preset takes the whole model");
  }
  FERRY_ASSIGN_OR_RETURN(ModelConfig config, ReadNeededConfig(config_file));
  Conversion made;
  FERRY_ASSIGN_OR_RETURN(
      made.source, StoredModel::Match(options.input, std::move(files), std::move(config), from));
  FERRY_ASSIGN_OR_RETURN(made.target, MakeLayout(made.source.model, options.to));
  FERRY_ASSIGN_OR_RETURN(const std::string given, ReadSmallFile(config_file));
  FERRY_ASSIGN_OR_RETURN(made.config, PlainConfig(given));
  return made;
}

// Beside a layout file, hf means whole tensors under their own names, whatever the family.
absl::StatusOr<Conversion> WithLayoutFile(const ReshardOptions& options, const LayoutSpec& from,
                                          std::vector<SafetensorsFileInfo> files,
                                          const std::string& config_file) {
  const LayoutSpec hf = {"hf"};
  Conversion made;
  if (from == hf || !from.file.empty()) {
    FERRY_ASSIGN_OR_RETURN(made.source,
                           StoredModel::MatchWithoutFamily(options.input, std::move(files), from));
  } else {
    FERRY_ASSIGN_OR_RETURN(ModelConfig config, ReadNeededConfig(config_file));
    FERRY_ASSIGN_OR_RETURN(
        made.source, StoredModel::Match(options.input, std::move(files), std::move(config), from));
  }
  const std::vector<TensorSpec>& tensors = made.source.layout.tensors;
  if (options.to == hf) {
    std::vector<TensorSpec> kept = tensors;
    std::erase_if(kept,
                  [&](const TensorSpec& one) { return MatchesAny(options.ignore, one.name); });
    made.target = WholeTensors(std::move(kept));
  } else {
    FERRY_ASSIGN_OR_RETURN(made.target, options.to.file.empty()
                                            ? MakeLayout(config_file, options.to.ToString())
                                            : ReadLayoutFile(options.to.file));
  }
  FERRY_ASSIGN_OR_RETURN(made.target, FitLayout(std::move(made.target), tensors, options.ignore));
  const absl::StatusOr<std::string> config = ReadSmallText(config_file);
  if (!options.config.empty() || !absl::IsNotFound(config.status())) {
    FERRY_ASSIGN_OR_RETURN(made.config, config);
  }
  return made;
}

}  // namespace

absl::StatusOr<ReshardResult> Reshard(const ReshardOptions& options) {
  FERRY_ASSIGN_OR_RETURN(auto inspected, InspectCheckpoint(options.input));
  FERRY_ASSIGN_OR_RETURN(const std::string input_folder, FolderOf(options.input));
  FERRY_ASSIGN_OR_RETURN(const std::string config_file,
                         FindConfigFile(options.config.empty() ? input_folder : options.config));
  FERRY_ASSIGN_OR_RETURN(const LayoutSpec from,
                         options.from ? absl::StatusOr<LayoutSpec>(*options.from)
                                      : StoredModel::SaidLayout(input_folder, inspected));
  const auto prepare =
      from.file.empty() && options.to.file.empty() ? BetweenPresets : WithLayoutFile;
  FERRY_ASSIGN_OR_RETURN(const Conversion conversion,
                         prepare(options, from, std::move(inspected), config_file));
  const auto& [source, target, config] = conversion;
  FERRY_ASSIGN_OR_RETURN(const TransferPlan plan, PlanTransfer(source.layout, target));

  FERRY_ASSIGN_OR_RETURN(SideFiles side, SideFiles::In(input_folder, source.files));
  std::erase(side.others, kLayoutFileName);
  FERRY_ASSIGN_OR_RETURN(StagedFolder folder, StagedFolder::Begin(options.output));
  if (!config.empty()) FERRY_RETURN_IF_ERROR(WriteNewFile(folder.PathOf("config.json"), config));
  if (!options.to.file.empty()) FERRY_RETURN_IF_ERROR(WriteLayoutFile(folder, target));
  for (const std::string& name : side.companions) {
    FERRY_RETURN_IF_ERROR(folder.MakeParentsOf(name));
    FERRY_RETURN_IF_ERROR(CopyCompanion(input_folder + "/" + name, folder.PathOf(name)));
  }
  ReshardResult result = {.from = source.spec,
                          .file_count = static_cast<int>(target.ranks.size()),
                          .derived_tensors = source.derived,
                          .other_files = side.others};
  std::vector<RankFile> files;
  for (int rank = 0; rank < result.file_count; ++rank) {
    FERRY_ASSIGN_OR_RETURN(files.emplace_back(),
                           RankFile::Begin(folder, options.to, rank, result.file_count,
                                           target.ranks[rank].buffers, source.model.extras()));
    for (const TensorSpec& buffer : target.ranks[rank].buffers) result.bytes += buffer.bytes();
  }
  FERRY_RETURN_IF_ERROR(WriteShards(source, target, plan, files, options.progress));
  for (const SafetensorsFileInfo& file : source.files)
    FERRY_RETURN_IF_ERROR(file.Reopen().status());
  FERRY_RETURN_IF_ERROR(folder.Commit());
  return result;
}

}  // namespace ferry
