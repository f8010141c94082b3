#include "model/layout_file.h"

#include "absl/container/flat_hash_map.h"
#include "core/name_patterns.h"
#include "core/text.h"
#include "core/weight_names.h"
#include "core/wire.h"
#include "google/protobuf/util/json_util.h"
#include "model/json_file.h"
#include "model/names.h"
#include "plan/transfer_wire.h"

namespace ferry {

absl::StatusOr<Layout> ParseLayoutJson(const std::string& text) {
  v1::Layout proto;
  const auto parsed = google::protobuf::util::JsonStringToMessage(text, &proto);
  if (!parsed.ok() || proto.ranks().empty()) {
    return InvalidArgument("it is no layout (%s); give a file that Layout.save has written",
                           parsed.ok() ? "it has no ranks" : Printable(parsed.ToString(), 200));
  }
  FERRY_ASSIGN_OR_RETURN(Layout layout, FromProto(proto));
  FERRY_RETURN_IF_ERROR(CheckLayout(layout));
  return layout;
}

absl::StatusOr<Layout> ReadLayoutFile(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const std::string text, ReadSmallText(path));
  absl::StatusOr<Layout> layout = ParseLayoutJson(text);
  FERRY_RETURN_IF_ERROR(Annotate(layout.status(), Quote(path)));
  return layout;
}

absl::StatusOr<std::string> ToLayoutJson(const Layout& layout) { return ToJson(ToProto(layout)); }

Layout WholeTensors(std::vector<TensorSpec> tensors) {
  Layout layout = {std::move(tensors), {{}}};
  layout.ranks[0].buffers = layout.tensors;
  for (int i = 0; i < std::ssize(layout.tensors); ++i) {
    const Box whole = Box::Whole(layout.tensors[i].shape);
    layout.ranks[0].pieces.push_back(
        {.tensor = i, .box = whole, .buffer = i, .position = whole.offset});
  }
  return layout;
}

absl::StatusOr<Layout> FitLayout(Layout layout, const std::vector<TensorSpec>& source,
                                 const std::vector<std::string>& ignore) {
  absl::flat_hash_map<absl::string_view, size_t> index_of_name;
  for (size_t i = 0; i < source.size(); ++i) index_of_name[source[i].name] = i;
  std::vector<size_t> indices;  // In `source`, of each of the layout's tensors.
  for (TensorSpec& tensor : layout.tensors) {
    const auto found = index_of_name.find(tensor.name);
    if (found == index_of_name.end()) {
      return InvalidArgument("the layout wants %s, which the model lacks%s; give its own layout",
                             Quote(tensor.name), MentionNearest(tensor.name, source));
    }
    const TensorSpec& given = source[indices.emplace_back(found->second)];
    if (given.shape != tensor.shape) {
      return InvalidArgument("%s has the shape %s, and in the layout %s; give the model's layout",
                             Quote(tensor.name), FormatShape(given.shape),
                             FormatShape(tensor.shape));
    }
    tensor.dtype = given.dtype;
  }

  std::vector<bool> has_place(source.size());
  for (RankLayout& rank : layout.ranks) {
    for (const Piece& piece : rank.pieces) {
      rank.buffers[piece.buffer].dtype = layout.tensors[piece.tensor].dtype;
      has_place[indices[piece.tensor]] = true;
    }
  }
  std::vector<std::string> lost;
  for (size_t i = 0; i < source.size(); ++i) {
    if (has_place[i] || source[i].bytes() == 0 || MatchesAny(ignore, source[i].name)) continue;
    lost.push_back(source[i].name);
  }
  if (!lost.empty()) {
    return InvalidArgument("the layout has no place for %s; leave such tensors out with --ignore",
                           ListNames(lost));
  }
  FERRY_RETURN_IF_ERROR(CheckLayout(layout));  // A buffer may now fuse two dtypes.
  return layout;
}

}  // namespace ferry
