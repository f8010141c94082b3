#include "model/reshard.h"

#include "absl/strings/str_cat.h"
#include "core/staged_folder.h"
#include "model/checkpoint_files.h"
#include "model/json_file.h"
#include "model/shard_writer.h"

namespace ferry {
namespace {

// transformers reads no byte order mark in JSON.
absl::Status CopyCompanion(const std::string& from, const std::string& to) {
  FERRY_ASSIGN_OR_RETURN(const std::string bytes,
                         from.ends_with(".json") ? ReadSmallText(from) : ReadSmallFile(from));
  return WriteNewFile(to, bytes);
}

}  // namespace

absl::StatusOr<ReshardResult> Reshard(const ReshardOptions& options) {
  FERRY_ASSIGN_OR_RETURN(auto inspected, InspectCheckpoint(options.input));
  FERRY_ASSIGN_OR_RETURN(const std::string input_folder, FolderOf(options.input));
  FERRY_ASSIGN_OR_RETURN(const std::string config_file,
                         FindConfigFile(options.config.empty() ? input_folder : options.config));
  absl::StatusOr<ModelConfig> config = ReadModelConfig(config_file);
  if (absl::IsNotFound(config.status())) {
    return absl::NotFoundError(absl::StrCat(config.status().message(),
                                            "; put the model's config there, or give its path"));
  }
  FERRY_RETURN_IF_ERROR(config.status());
  FERRY_ASSIGN_OR_RETURN(
      const StoredModel source,
      StoredModel::Match(options.input, std::move(inspected), *std::move(config), options.from));
  FERRY_ASSIGN_OR_RETURN(const Layout target, MakeLayout(source.model, options.to));
  FERRY_ASSIGN_OR_RETURN(const TransferPlan plan, PlanTransfer(source.layout, target));

  FERRY_ASSIGN_OR_RETURN(const SideFiles side, SideFiles::In(input_folder, source.files));
  FERRY_ASSIGN_OR_RETURN(StagedFolder folder, StagedFolder::Begin(options.output));
  FERRY_ASSIGN_OR_RETURN(const std::string given_config, ReadSmallFile(config_file));
  FERRY_ASSIGN_OR_RETURN(const std::string plain_config, PlainConfig(given_config));
  FERRY_RETURN_IF_ERROR(WriteNewFile(folder.PathOf("config.json"), plain_config));
  for (const std::string& name : side.companions) {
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
