#include "model/rank_builder.h"

#include "absl/strings/match.h"
#include "core/text.h"
#include "model/degrees.h"

namespace ferry {

Slice Slice::Whole(const Parameter& parameter) {
  return {{0, parameter.experts}, {0, parameter.rows}, {0, parameter.columns}};
}

Slice Slice::Share(const Parameter& parameter, int degree, int index) {
  Slice slice = Whole(parameter);
  if (parameter.split == Split::kColumns) {
    slice.columns = Chunk(parameter.columns, degree, index);
  } else if (parameter.split != Split::kNone) {
    slice.rows = Chunk(parameter.rows, degree, index);
  }
  return slice;
}

void RankBuilder::AddBox(int tensor, const Box& box) {
  const TensorSpec& whole = model_.tensors[tensor];
  rank_.pieces.push_back({.tensor = tensor,
                          .box = box,
                          .buffer = static_cast<int>(rank_.buffers.size()),
                          .position = Index(box.shape.size())});
  rank_.buffers.push_back({whole.name, whole.dtype, {box.shape.begin(), box.shape.end()}});
}

void RankBuilder::AddFlat(int tensor, Interval range, int64_t padded_count) {
  AddBox(tensor, Box::Whole(model_.tensors[tensor].shape));
  rank_.pieces.back().flat = range;
  rank_.pieces.back().position = {0};
  rank_.buffers.back().shape = {padded_count};
}

void RankBuilder::Append(const std::string& pattern, int64_t layer_number,
                         const Parameter& parameter, const Slice& slice) {
  if (!absl::StrContains(pattern, "{expert}")) {
    return AppendTo(parameter.NameIn(pattern, layer_number), parameter, slice,
                    /*stacked=*/parameter.experts > 0);
  }
  for (int64_t expert = slice.experts.start; expert < slice.experts.end; ++expert) {
    AppendTo(parameter.NameIn(pattern, layer_number, expert - slice.experts.start), parameter,
             {{expert, expert + 1}, slice.rows, slice.columns});
  }
}

void RankBuilder::AppendPadded(const std::string& pattern, const Parameter& parameter,
                               int64_t padded_rows, int degree, int index) {
  Slice slice = Slice::Whole(parameter);
  slice.rows = Clip(Chunk(padded_rows, degree, index), parameter.rows);
  Append(pattern, 0, parameter, slice);
  rank_.buffers.back().shape[0] = padded_rows / degree;
}

void RankBuilder::AppendTo(const std::string& name, const Parameter& parameter, const Slice& slice,
                           bool stacked) {
  const TensorSpec& tensor = model_.tensors[parameter.tensor];
  Piece piece = {parameter.tensor, Box::Whole(tensor.shape), parameter.transposed};
  const int first_axis = parameter.experts > 0 ? 1 : 0;
  piece.box.Narrow(first_axis + (parameter.transposed ? 1 : 0),
                   {parameter.first_row + slice.rows.start, parameter.first_row + slice.rows.end});
  Index shape = {0};
  if (parameter.columns > 0) {
    piece.box.Narrow(first_axis + (parameter.transposed ? 0 : 1), slice.columns);
    shape.push_back(slice.columns.end - slice.columns.start);
  }
  if (parameter.experts > 0) piece.box.Narrow(0, slice.experts);
  if (stacked) shape.insert(shape.begin(), piece.box.shape[0]);

  const auto [entry, is_new] = buffers_.try_emplace(name, rank_.buffers.size());
  piece.buffer = entry->second;
  piece.position = Index(shape.size());
  if (is_new) rank_.buffers.push_back({name, tensor.dtype, {shape.begin(), shape.end()}});
  const int row_axis = stacked ? 1 : 0;
  int64_t& rows = rank_.buffers[piece.buffer].shape[row_axis];
  piece.position[row_axis] = std::exchange(rows, rows + slice.rows.end - slice.rows.start);
  rank_.pieces.push_back(std::move(piece));
}

absl::StatusOr<RankLayout> RankBuilder::Finish() && {
  for (const Piece& piece : rank_.pieces) {
    const TensorSpec& tensor = model_.tensors[piece.tensor];
    const TensorSpec& buffer = rank_.buffers[piece.buffer];
    if (tensor.dtype == buffer.dtype) continue;
    return InvalidArgument("%s is %s, and is fused with %s in %s; cast them to one dtype",
                           Quote(tensor.name), NameOf(tensor.dtype), NameOf(buffer.dtype),
                           Quote(buffer.name));
  }
  return std::move(rank_);
}

}  // namespace ferry
