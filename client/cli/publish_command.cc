#include <algorithm>
#include <filesystem>

#include "client/cli/commands.h"
#include "client/cli/counted.h"
#include "client/cli/dtype_name.h"
#include "core/os/secret.h"
#include "core/text.h"
#include "model/checkpoint_files.h"
#include "model/json_file.h"
#include "model/names.h"
#include "model/stored_model.h"

namespace ferry::cli {
namespace {

// A checkpoint, mapped, as a state dict for each rank.
struct Loaded {
  std::vector<StateDict> ranks;
  std::optional<Layout> layout;
  std::string metadata;
  SmallFiles files;
  std::vector<std::string> derived;
  std::vector<std::string> other_files;
};

using MappedFiles = std::vector<std::shared_ptr<const std::byte>>;

absl::StatusOr<MappedFiles> MapAll(const std::vector<SafetensorsFileInfo>& files) {
  MappedFiles mapped;
  for (const SafetensorsFileInfo& info : files) {
    FERRY_ASSIGN_OR_RETURN(const File file, info.Reopen());
    FERRY_ASSIGN_OR_RETURN(mapped.emplace_back(), file.Map(0, file.size(), /*populate=*/false));
  }
  return mapped;
}

Weight WeightAt(const TensorSpec& spec, const std::shared_ptr<const std::byte>& file,
                int64_t offset) {
  const std::shared_ptr<std::byte> owner = std::const_pointer_cast<std::byte>(file);
  return {spec.name, Array{.data = owner.get() + offset,
                           .dtype = spec.dtype,
                           .shape = spec.shape,
                           .read_only = true,
                           .owner = owner}};
}

absl::StatusOr<Loaded> Load(const PublishCommand& command) {
  FERRY_ASSIGN_OR_RETURN(auto files, InspectCheckpoint(command.checkpoint));
  FERRY_ASSIGN_OR_RETURN(const MappedFiles mapped, MapAll(files));
  FERRY_ASSIGN_OR_RETURN(const std::string folder, FolderOf(command.checkpoint));
  FERRY_ASSIGN_OR_RETURN(const std::string config_file,
                         FindConfigFile(command.config.empty() ? folder : command.config));
  Loaded loaded;
  if (std::error_code absent; !std::filesystem::is_regular_file(command.checkpoint, absent)) {
    FERRY_ASSIGN_OR_RETURN(SideFiles side, SideFiles::In(folder, files));
    loaded.other_files = std::move(side.others);
    for (const std::string& name : side.companions) {
      FERRY_ASSIGN_OR_RETURN(loaded.files[name], ReadSmallFile(folder + "/" + name));
    }
  }
  std::error_code absent;
  if (std::filesystem::exists(config_file, absent)) {
    FERRY_ASSIGN_OR_RETURN(loaded.files["config.json"], ReadSmallFile(config_file));
  }
  if (command.raw || (command.config.empty() && command.from.empty() &&
                      !std::filesystem::exists(config_file, absent))) {
    StateDict& all = loaded.ranks.emplace_back();
    for (size_t i = 0; i < files.size(); ++i) {
      for (const StoredTensor& tensor : files[i].tensors) {
        all.push_back(WeightAt(tensor, mapped[i], tensor.offset));
      }
    }
    return loaded;
  }

  std::optional<LayoutSpec> from;
  if (!command.from.empty()) {
    FERRY_ASSIGN_OR_RETURN(from, LayoutSpec::Parse(command.from));
  }
  absl::StatusOr<ModelConfig> config = ReadModelConfig(config_file);
  absl::StatusOr<StoredModel> stored =
      config.ok() ? StoredModel::Match(command.checkpoint, std::move(files), *config, from)
                  : config.status();
  if (!stored.ok()) {
    return InvalidArgument("%s; or give --raw, to publish its tensors as they are",
                           stored.status().message());
  }
  for (size_t rank = 0; rank < stored->layout.ranks.size(); ++rank) {
    StateDict& state = loaded.ranks.emplace_back();
    for (size_t i = 0; const auto [file, offset] : stored->buffers[rank]) {
      state.push_back(WeightAt(stored->layout.ranks[rank].buffers[i++], mapped[file], offset));
    }
  }
  loaded.layout = std::move(stored->layout);
  loaded.derived = std::move(stored->derived);
  FERRY_ASSIGN_OR_RETURN(const std::string given, ReadSmallFile(config_file));
  FERRY_ASSIGN_OR_RETURN(const std::string plain, PlainConfig(given));
  loaded.metadata = R"({"config": )" + plain + "}";
  return loaded;
}

}  // namespace

absl::Status RunPublish(ConnectOptions connect, const PublishCommand& command) {
  PublishOptions options = {.run = RandomSecret(), .guest = !command.take_over};
  if (!command.dtype.empty()) {
    FERRY_ASSIGN_OR_RETURN(options.dtype, ParseDType(command.dtype));
  }
  FERRY_ASSIGN_OR_RETURN(const Loaded loaded, Load(command));
  options.size = static_cast<int>(loaded.ranks.size());
  options.layout = loaded.layout ? &*loaded.layout : nullptr;
  options.metadata = loaded.metadata;

  connect.start_daemon = true;
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  FERRY_ASSIGN_OR_RETURN(const auto earlier, client.Versions(command.model));
  const int64_t last = earlier.empty() ? 0 : earlier.back().version();
  options.version = command.version.value_or(last == INT64_MAX ? last : last + 1);
  // Only a guest can ask for the model's own `keep`. A new run keeps as many as there are.
  const int as_many = std::max(options.keep, static_cast<int>(earlier.size()));
  options.keep = command.keep.value_or(options.guest ? 0 : as_many);
  Task commit;
  for (; options.rank < options.size; ++options.rank) {
    options.files = options.rank == 0 ? loaded.files : SmallFiles();
    FERRY_ASSIGN_OR_RETURN(commit,
                           client.Publish(command.model, loaded.ranks[options.rank], options));
  }
  FERRY_ASSIGN_OR_RETURN(const v1::VersionInfo own, commit.WaitForVersion());
  absl::PrintF("published version %d of %s: %s, %s\n", own.version(), Quote(command.model),
               Counted(own.tensor_count(), "tensor"), FormatSize(own.size_bytes()));
  if (!loaded.derived.empty()) {
    absl::PrintF("left out, since they are no weights: %s\n", ListNames(loaded.derived));
  }
  for (const std::string& name : loaded.other_files)
    absl::PrintF("not published: %s\n", Quote(name));
  return absl::OkStatus();
}

}  // namespace ferry::cli
