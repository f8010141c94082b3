#include "model/stored_model.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/text.h"
#include "model/byte_checks.h"
#include "model/json_file.h"
#include "model/layout_file.h"
#include "model/matching.h"
#include "nlohmann/json.hpp"

namespace ferry {
namespace {

// Whether a tensor is one that checkpoints store but frameworks recompute, and so can be left out.
bool IsDerived(absl::string_view name) {
  return absl::EndsWith(name, ".attn.bias") || absl::EndsWith(name, ".attn.masked_bias") ||
         absl::StrContains(name, "rotary_emb.") || absl::EndsWith(name, "._extra_state");
}

// The files' tensors, by rank.
struct Contents {
  std::vector<Listing> listings;
  std::vector<std::vector<StoredModel::Location>> locations;
  std::set<std::string> derived;
};

// Each file is a rank, unless all are `of_one_rank`.
absl::StatusOr<Contents> ContentsOf(const std::string& path,
                                    const std::vector<SafetensorsFileInfo>& files, bool of_one_rank,
                                    bool keep_derived = false) {
  Contents contents;
  std::map<std::string, int> seen;  // The file of each tensor of this rank.
  for (int i = 0; i < std::ssize(files); ++i) {
    const SafetensorsFileInfo& file = files[i];
    if (i == 0 || !of_one_rank) {
      contents.listings.push_back({of_one_rank && files.size() > 1 ? path : file.path});
      contents.locations.emplace_back();
      seen.clear();
    }
    for (const StoredTensor& tensor : file.tensors) {
      if (!keep_derived && IsDerived(tensor.name)) {
        contents.derived.insert(tensor.name);
        continue;
      }
      if (const auto [first, is_new] = seen.try_emplace(tensor.name, i); !is_new) {
        return InvalidArgument(
            "%s in %s is in %s too; give one checkpoint's files, and their layout",
            Quote(tensor.name), Quote(files[first->second].path), Quote(file.path));
      }
      contents.listings.back().tensors.push_back({tensor, file.path});
      contents.locations.back().push_back({i, tensor.offset});
    }
  }
  return contents;
}

absl::Status CheckTie(const StoredModel& stored, const Contents& contents, MatchedModel::Tie tie) {
  const ListedTensor& embedding = contents.listings[tie.rank].tensors[tie.embedding];
  const ListedTensor& head = contents.listings[tie.rank].tensors[tie.head];
  if (head.dtype == embedding.dtype && head.shape == embedding.shape) {
    const auto& locations = contents.locations[tie.rank];
    FERRY_ASSIGN_OR_RETURN(const bool equal, HaveEqualBytes(stored, locations[tie.embedding],
                                                            locations[tie.head], head.bytes()));
    if (equal) return absl::OkStatus();
  }
  return InvalidArgument("%s differs from %s; set tie_word_embeddings to false in config.json",
                         head.ToString(), Quote(embedding.name));
}

std::string Said(const SafetensorsFileInfo& file, const std::string& key) {
  const auto found = file.metadata.find(key);
  return found == file.metadata.end() ? "" : found->second;
}

// Two specs may differ in what they leave to their defaults.
bool HaveOneLayout(const Model& model, const std::string& said, const Layout& layout) {
  const absl::StatusOr<LayoutSpec> spec = LayoutSpec::Parse(said);
  const absl::StatusOr<Layout> other = spec.ok() ? MakeLayout(model, *spec) : spec.status();
  return other.ok() && *other == layout;
}

// The runs of digits in a file's name.
std::vector<std::string> NumbersIn(const std::string& path) {
  std::string name = path.substr(path.rfind('/') + 1);
  std::ranges::replace_if(name, [](char c) { return !absl::ascii_isdigit(c); }, ' ');
  return absl::StrSplit(name, ' ', absl::SkipEmpty());
}

// Names like mp_rank_01_000 count by several degrees, in an order that their writer chose.
absl::Status CheckNamesGiveRanks(const std::vector<SafetensorsFileInfo>& files) {
  const std::vector<std::string> first = NumbersIn(files.front().path);
  std::set<size_t> varying;
  for (const SafetensorsFileInfo& file : files) {
    const std::vector<std::string> numbers = NumbersIn(file.path);
    for (size_t i = 0; i < std::min(first.size(), numbers.size()); ++i) {
      if (numbers[i] != first[i]) varying.insert(i);
    }
    if (varying.size() < 2 || !Said(file, kRankKey).empty()) continue;
    return InvalidArgument(
        "the name of %s counts by several numbers; name each file by its rank, like "
        "rank-0.safetensors",
        Quote(file.path));
  }
  return absl::OkStatus();
}

absl::Status CheckRankFiles(const std::string& path, const StoredModel& stored) {
  if (stored.files.size() != stored.layout.ranks.size()) {
    return InvalidArgument(
        "%s has %d .safetensors files; the layout %s needs %d, one for each rank", Quote(path),
        stored.files.size(), stored.spec.ToString(), stored.layout.ranks.size());
  }
  for (int rank = 0; const SafetensorsFileInfo& file : stored.files) {
    const std::string said = Said(file, kRankKey);
    if (!said.empty() && said != absl::StrCat(rank)) {
      return InvalidArgument(
          "%s is the file of rank %s, and its name puts it at rank %d; rename it", Quote(file.path),
          Printable(said, 20), rank);
    }
    ++rank;
  }
  return CheckNamesGiveRanks(stored.files);
}

absl::Status CheckSaidLayouts(const StoredModel& stored) {
  std::string accepted = stored.spec.ToString();
  for (const SafetensorsFileInfo& file : stored.files) {
    const std::string said = Said(file, kLayoutKey);
    if (said.empty() || said == accepted) continue;
    if (!HaveOneLayout(stored.model, said, stored.layout)) {
      return InvalidArgument("%s was written as %s, and not as %s; give that layout",
                             Quote(file.path), Quote(said), stored.spec.ToString());
    }
    accepted = said;
  }
  return absl::OkStatus();
}

absl::StatusOr<ShapesByName> SaidExtras(const SafetensorsFileInfo& file) {
  const std::string said = Said(file, kExtrasKey);
  if (said.empty()) return ShapesByName();
  try {
    if (const auto shapes = ParseJsonObject(said); shapes.ok()) return shapes->get<ShapesByName>();
  } catch (const nlohmann::json::type_error&) {  // NOLINT(bugprone-empty-catch): refused below.
  }
  return InvalidArgument("the %s in the metadata of %s is damaged; fetch the file again",
                         kExtrasKey, Quote(file.path));
}

// Finds each of a rank's buffers in its listing, and gives it and its tensors the listed dtype.
absl::Status LocateBuffers(const Contents& contents, size_t rank, StoredModel& stored) {
  const Listing& listing = contents.listings[rank];
  std::map<std::string, size_t> unmatched;
  for (size_t i = 0; i < listing.tensors.size(); ++i) unmatched[listing.tensors[i].name] = i;
  RankLayout& own = stored.layout.ranks[rank];
  auto& locations = stored.buffers.emplace_back();
  for (TensorSpec& buffer : own.buffers) {
    const auto entry = unmatched.extract(buffer.name);
    if (!entry || listing.tensors[entry.mapped()].shape != buffer.shape) {
      return InvalidArgument("%s has no %s of the shape %s; give the layout that it was written in",
                             Quote(listing.path), Quote(buffer.name), FormatShape(buffer.shape));
    }
    buffer.dtype = listing.tensors[entry.mapped()].dtype;
    locations.push_back(contents.locations[rank][entry.mapped()]);
  }
  for (const Piece& piece : own.pieces) {
    stored.layout.tensors[piece.tensor].dtype = own.buffers[piece.buffer].dtype;
  }
  if (unmatched.empty()) return absl::OkStatus();
  return InvalidArgument("%s has %s, which the layout lacks; give the one that it was written in",
                         Quote(listing.path), Quote(unmatched.begin()->first));
}

// Two layout files can give every buffer the same shape, and put different elements in it.
absl::Status CheckSaidLayoutFile(const std::string& path, const StoredModel& stored) {
  FERRY_ASSIGN_OR_RETURN(const std::string folder, FolderOf(path));
  FERRY_ASSIGN_OR_RETURN(const LayoutSpec said, StoredModel::SaidLayout(folder, stored.files));
  if (said.file.empty() || said == stored.spec) return absl::OkStatus();
  const absl::StatusOr<Layout> written = ReadLayoutFile(said.file);
  if (absl::IsNotFound(written.status())) return absl::OkStatus();
  FERRY_RETURN_IF_ERROR(written.status());
  if (std::ranges::equal(written->tensors, stored.layout.tensors, {}, &TensorSpec::name,
                         &TensorSpec::name) &&
      std::ranges::equal(written->ranks, stored.layout.ranks, {}, &RankLayout::pieces,
                         &RankLayout::pieces)) {
    return absl::OkStatus();
  }
  return InvalidArgument("%s was written as %s, and not as %s; give that layout", Quote(path),
                         Quote(said.file), Quote(stored.spec.file));
}

}  // namespace

absl::StatusOr<LayoutSpec> StoredModel::SaidLayout(const std::string& folder,
                                                   const std::vector<SafetensorsFileInfo>& files) {
  const std::string said = Said(files[0], kLayoutKey);
  FERRY_ASSIGN_OR_RETURN(LayoutSpec spec, LayoutSpec::Parse(said.empty() ? "hf" : said));
  if (!spec.file.empty()) spec.file = absl::StrCat(folder, "/", kLayoutFileName);
  return spec;
}

absl::StatusOr<StoredModel> StoredModel::MatchWithoutFamily(const std::string& path,
                                                            std::vector<SafetensorsFileInfo> files,
                                                            const LayoutSpec& spec) {
  StoredModel stored = {.spec = spec, .files = std::move(files)};
  const bool is_hf = spec.file.empty();
  if (const std::string said = Said(stored.files[0], kLayoutKey); is_hf && !said.empty()) {
    return InvalidArgument("%s was written as %s, and not as hf; give that layout",
                           Quote(stored.files[0].path), Quote(said));
  }
  FERRY_ASSIGN_OR_RETURN(const Contents contents,
                         ContentsOf(path, stored.files, is_hf, /*keep_derived=*/true));
  if (is_hf) {
    const std::vector<ListedTensor>& listed = contents.listings[0].tensors;
    stored.layout = WholeTensors({listed.begin(), listed.end()});
  } else {
    FERRY_ASSIGN_OR_RETURN(stored.layout, ReadLayoutFile(spec.file));
    FERRY_RETURN_IF_ERROR(CheckSaidLayoutFile(path, stored));
    FERRY_RETURN_IF_ERROR(CheckRankFiles(path, stored));
  }
  for (size_t rank = 0; rank < stored.layout.ranks.size(); ++rank) {
    FERRY_RETURN_IF_ERROR(LocateBuffers(contents, rank, stored));
  }
  FERRY_RETURN_IF_ERROR(Annotate(CheckLayout(stored.layout), Quote(path)));
  FERRY_RETURN_IF_ERROR(CheckReplicasAgree(stored));
  FERRY_RETURN_IF_ERROR(CheckRanksDiffer(stored));
  return stored;
}

absl::StatusOr<StoredModel> StoredModel::Match(const std::string& path,
                                               std::vector<SafetensorsFileInfo> inspected,
                                               ModelConfig config, std::optional<LayoutSpec> spec) {
  StoredModel stored = {.files = std::move(inspected)};
  FERRY_ASSIGN_OR_RETURN(stored.model, Model::Of(config));
  if (!spec) {
    const std::string said = Said(stored.files[0], kLayoutKey);
    FERRY_ASSIGN_OR_RETURN(spec, LayoutSpec::Parse(said.empty() ? "hf" : said));
  }
  stored.spec = *spec;
  const bool is_hf = spec->preset == "hf";
  FERRY_ASSIGN_OR_RETURN(stored.layout, MakeLayout(stored.model, *spec));
  FERRY_RETURN_IF_ERROR(CheckSaidLayouts(stored));
  if (!is_hf) FERRY_RETURN_IF_ERROR(CheckRankFiles(path, stored));

  FERRY_ASSIGN_OR_RETURN(const Contents contents, ContentsOf(path, stored.files, is_hf));
  FERRY_ASSIGN_OR_RETURN(const ShapesByName extras, SaidExtras(stored.files[0]));
  FERRY_ASSIGN_OR_RETURN(MatchedModel matched,
                         MatchedModel::Of(std::move(config), *spec, contents.listings, extras));
  stored.model = std::move(matched.model);
  stored.layout = std::move(matched.layout);
  stored.derived.assign(contents.derived.begin(), contents.derived.end());
  for (size_t rank = 0; rank < matched.entries.size(); ++rank) {
    auto& locations = stored.buffers.emplace_back();
    for (const int entry : matched.entries[rank]) {
      locations.push_back(contents.locations[rank][entry]);
    }
  }
  if (stored.model.config.fp8 && !stored.model.HasFp8()) {
    return InvalidArgument(
        "%s has no FP8 weight, though config.json says fp8; remove its quantization_config",
        Quote(path));
  }
  for (const MatchedModel::Tie tie : matched.ties) {
    FERRY_RETURN_IF_ERROR(CheckTie(stored, contents, tie));
  }
  FERRY_RETURN_IF_ERROR(CheckReplicasAgree(stored));
  FERRY_RETURN_IF_ERROR(CheckRanksDiffer(stored));
  return stored;
}

}  // namespace ferry
