#include "model/stored_model.h"

#include <map>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/limits.h"
#include "core/text.h"

namespace ferry {
namespace {

// A tensor of a file.
struct Found {
  std::string ToString() const { return Quote(tensor->name) + " in " + Quote(file->path); }

  const SafetensorsFileInfo* file = nullptr;
  const StoredTensor* tensor = nullptr;
};

using Contents = std::map<std::string, Found>;

// Some bytes of a file.
struct Stretch {
  Found found;
  int64_t offset = 0;  // In the tensor.
  int64_t size = 0;
};

// What checkpoints keep beside the weights, and what frameworks compute anew.
bool IsDerived(absl::string_view name) {
  return absl::EndsWith(name, ".attn.bias") || absl::EndsWith(name, ".attn.masked_bias") ||
         absl::StrContains(name, "rotary_emb.") || absl::EndsWith(name, "._extra_state");
}

absl::StatusOr<Contents> ContentsOf(absl::Span<const SafetensorsFileInfo> files) {
  Contents contents;
  for (const SafetensorsFileInfo& file : files) {
    for (const StoredTensor& tensor : file.tensors) {
      if (IsDerived(tensor.name)) continue;
      const auto [entry, is_new] = contents.try_emplace(tensor.name, Found{&file, &tensor});
      if (is_new) continue;
      return InvalidArgument("%s is in %s too; give one checkpoint's files, and their layout",
                             entry->second.ToString(), Quote(file.path));
    }
  }
  return contents;
}

// Takes out the first of these names that is there.
Found Take(Contents& contents, std::initializer_list<std::string> names) {
  for (const std::string& name : names) {
    if (const auto node = contents.extract(name)) return node.mapped();
  }
  return {};
}

absl::StatusOr<bool> AreEqual(const Stretch& a, const Stretch& b) {
  if (a.size != b.size) return false;
  FERRY_ASSIGN_OR_RETURN(const File first, a.found.file->Reopen());
  FERRY_ASSIGN_OR_RETURN(const File second, b.found.file->Reopen());
  constexpr int64_t kStep = 64 * kKiB;
  std::string ours;
  std::string theirs;
  for (int64_t done = 0; done < a.size && ours == theirs; done += kStep) {
    const int64_t size = std::min(kStep, a.size - done);
    ours.resize(size);
    theirs.resize(size);
    FERRY_RETURN_IF_ERROR(first.Read(a.found.tensor->offset + a.offset + done, ours.data(), size));
    FERRY_RETURN_IF_ERROR(
        second.Read(b.found.tensor->offset + b.offset + done, theirs.data(), size));
  }
  return ours == theirs;
}

// Finds each buffer of a layout in the files.
class Binder {
 public:
  Binder(const std::string& path, StoredModel& stored)
      : path_(path),
        stored_(stored),
        head_name_(stored.model.parameters.back().NameIn(
            stored.model.config.family->modules.at(Role::kHead), 0)),
        first_seen_(stored.layout.tensors.size()) {}

  absl::Status Bind(RankLayout& rank, absl::Span<const SafetensorsFileInfo> files) {
    FERRY_ASSIGN_OR_RETURN(Contents contents, ContentsOf(files));
    // Some libraries save both of two tied tensors, and some only the head.
    const Found head = stored_.model.config.tied ? Take(contents, {head_name_}) : Found();
    std::vector<Found> found;
    for (TensorSpec& buffer : rank.buffers) {
      // A model that was saved without its head lacks the first part of each name.
      Found match = Take(contents, {buffer.name, buffer.name.substr(buffer.name.find('.') + 1)});
      if (buffer.name == stored_.model.tensors[0].name && head.file != nullptr) {
        if (match.file != nullptr) FERRY_RETURN_IF_ERROR(CheckTied(match, head));
        match = head;
      }
      FERRY_RETURN_IF_ERROR(CheckMatch(buffer, match, files.size() == 1 ? files[0].path : path_));
      buffer.dtype = match.tensor->dtype;
      found.push_back(match);
    }
    if (!contents.empty()) {
      return InvalidArgument(
          "%s is no parameter of this %s model in the layout %s, and would be lost",
          contents.begin()->second.ToString(), stored_.model.config.family->model_type,
          stored_.spec.ToString());
    }
    for (const Piece& piece : rank.pieces) {
      FERRY_RETURN_IF_ERROR(TakeDType(piece, found[piece.buffer]));
      FERRY_RETURN_IF_ERROR(CheckAgainstReplica(piece, found[piece.buffer]));
    }
    auto& locations = stored_.buffers.emplace_back();
    for (const auto& [file, tensor] : found) {
      locations.push_back({static_cast<int>(file - stored_.files.data()), tensor->offset});
    }
    return absl::OkStatus();
  }

 private:
  absl::Status CheckMatch(const TensorSpec& buffer, const Found& match, const std::string& where) {
    const std::string wanted = "config.json and the layout " + stored_.spec.ToString();
    if (match.file == nullptr) {
      return InvalidArgument(
          "%s lacks %s, which %s call for; check both, and that no file is missing", Quote(where),
          Quote(buffer.name), wanted);
    }
    if (match.tensor->shape == buffer.shape) return absl::OkStatus();
    return InvalidArgument("%s has the shape %s, where %s call for %s; check both",
                           match.ToString(), FormatShape(match.tensor->shape), wanted,
                           FormatShape(buffer.shape));
  }

  static absl::Status CheckTied(const Found& embedding, const Found& head) {
    FERRY_ASSIGN_OR_RETURN(const bool equal, AreEqual({embedding, 0, embedding.tensor->bytes()},
                                                      {head, 0, head.tensor->bytes()}));
    if (equal) return absl::OkStatus();
    return InvalidArgument("%s differs from %s; set tie_word_embeddings to false in config.json",
                           head.ToString(), Quote(embedding.tensor->name));
  }

  absl::Status TakeDType(const Piece& piece, const Found& found) {
    TensorSpec& tensor = stored_.model.tensors[piece.tensor];
    Found& first = first_seen_[piece.tensor];
    if (first.file == nullptr) {
      first = found;
      stored_.layout.tensors[piece.tensor].dtype = tensor.dtype = found.tensor->dtype;
      return absl::OkStatus();
    }
    if (found.tensor->dtype != tensor.dtype) {
      return InvalidArgument("%s is %s, and %s is %s; cast them to one dtype", first.ToString(),
                             NameOf(tensor.dtype), found.ToString(), NameOf(found.tensor->dtype));
    }
    return absl::OkStatus();
  }

  // A plan may read any replica. Those that differ show files that are out of order, or of
  // different checkpoints. In the presets, whatever is repeated is whole rows of its buffer.
  absl::Status CheckAgainstReplica(const Piece& piece, const Found& found) {
    const Shape& shape = found.tensor->shape;
    const Box place = PlaceOf(piece);
    if (piece.flat || !std::equal(shape.begin() + 1, shape.end(), place.shape.begin() + 1)) {
      return absl::OkStatus();
    }
    const int64_t row_bytes = StridesOf(shape)[0] * SizeOf(found.tensor->dtype);
    const Stretch own = {found, place.offset[0] * row_bytes, place.shape[0] * row_bytes};
    const auto [first, is_new] = replicas_.try_emplace({piece.tensor, piece.box}, own);
    if (is_new) return absl::OkStatus();
    FERRY_ASSIGN_OR_RETURN(const bool equal, AreEqual(first->second, own));
    if (equal) return absl::OkStatus();
    return InvalidArgument(
        "%s differs from its copy, %s; check that the files are of one checkpoint and in rank "
        "order, "
        "and that config.json ties only what was tied",
        found.ToString(), first->second.found.ToString());
  }

  const std::string& path_;
  StoredModel& stored_;
  const std::string head_name_;
  std::vector<Found> first_seen_;                               // For each global tensor.
  absl::flat_hash_map<std::pair<int, Box>, Stretch> replicas_;  // The first of each.
};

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

// transformers can also save experts stacked, as its model has them.
bool HasStackedExperts(const StoredModel& stored) {
  const auto& parameters = stored.model.parameters;
  const auto expert = std::ranges::find(parameters, Role::kExpertDown, &Parameter::role);
  return expert != parameters.end() && std::ranges::any_of(stored.files, [&](const auto& file) {
           return std::ranges::count(file.tensors, stored.model.tensors[expert->tensor].name,
                                     &StoredTensor::name) > 0;
         });
}

}  // namespace

absl::StatusOr<StoredModel> StoredModel::Match(const std::string& path,
                                               std::vector<SafetensorsFileInfo> inspected,
                                               ModelConfig config, std::optional<LayoutSpec> spec) {
  StoredModel stored = {.files = std::move(inspected)};
  FERRY_ASSIGN_OR_RETURN(stored.model, Model::Of(std::move(config)));
  if (!spec) {
    const std::string said = Said(stored.files[0], kLayoutKey);
    FERRY_ASSIGN_OR_RETURN(spec, LayoutSpec::Parse(said.empty() ? "hf" : said));
  }
  stored.spec = *spec;
  const bool is_hf = spec->preset == "hf";
  FERRY_ASSIGN_OR_RETURN(stored.layout, MakeLayout(stored.model, *spec));
  FERRY_RETURN_IF_ERROR(CheckSaidLayouts(stored));
  if (!is_hf) FERRY_RETURN_IF_ERROR(CheckRankFiles(path, stored));
  if (is_hf && HasStackedExperts(stored)) {
    FERRY_ASSIGN_OR_RETURN(stored.layout, MakeLayout(stored.model, {"fsdp2"}));
  }

  Binder binder(path, stored);
  const absl::Span<const SafetensorsFileInfo> files = stored.files;
  for (size_t rank = 0; rank < stored.layout.ranks.size(); ++rank) {
    FERRY_RETURN_IF_ERROR(
        binder.Bind(stored.layout.ranks[rank], is_hf ? files : files.subspan(rank, 1)));
  }
  return stored;
}

}  // namespace ferry
