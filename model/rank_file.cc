#include "model/rank_file.h"

#include "absl/strings/str_cat.h"
#include "model/checkpoint_files.h"
#include "model/layout_file.h"
#include "nlohmann/json.hpp"

namespace ferry {

absl::StatusOr<RankFile> RankFile::Begin(const StagedFolder& folder, const LayoutSpec& spec,
                                         int rank, int rank_count,
                                         const std::vector<TensorSpec>& buffers,
                                         absl::Span<const TensorSpec> extras) {
  std::string name = "model.safetensors";
  Metadata metadata = {{"format", "pt"}};
  if (spec.preset != "hf") {
    name = absl::StrFormat("rank-%05d-of-%05d.safetensors", rank, rank_count);
    metadata.insert({{kLayoutKey, spec.file.empty() ? spec.ToString() : kLayoutFileName},
                     {kRankKey, absl::StrCat(rank)}});
    nlohmann::json shapes;
    for (const TensorSpec& extra : extras) shapes[extra.name] = extra.shape;
    if (!extras.empty()) metadata[kExtrasKey] = shapes.dump();
  }
  FERRY_ASSIGN_OR_RETURN(SafetensorsHeader header, MakeSafetensorsHeader(buffers, metadata));
  FERRY_RETURN_IF_ERROR(WriteNewFile(folder.PathOf(name), header.bytes));
  return RankFile{folder.PathOf(name), std::move(header.offsets)};
}

absl::Status WriteLayoutFile(const StagedFolder& folder, const Layout& layout) {
  FERRY_ASSIGN_OR_RETURN(const std::string text, ToLayoutJson(layout));
  return WriteNewFile(folder.PathOf(kLayoutFileName), text);
}

absl::Status WriteNewFile(const std::string& path, const std::string& bytes) {
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(path, File::Mode::kCreate));
  return file.Write(0, bytes.data(), std::ssize(bytes));
}

}  // namespace ferry
