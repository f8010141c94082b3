// Internal: builds one rank of a preset's layout.
#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "model/model.h"

namespace ferry {

// Part of a parameter. An axis that the parameter lacks is ignored.
struct Slice {
  static Slice Whole(const Parameter& parameter);

  // What rank `index` of `degree` gets of it, along the axis that tensor parallelism cuts.
  static Slice Share(const Parameter& parameter, int degree, int index);

  Interval experts;
  Interval rows;
  Interval columns;
};

// Collects one rank's buffers, in the order in which they are first named.
class RankBuilder {
 public:
  RankBuilder(const Model& model, size_t likely_piece_count) : model_(model) {
    rank_.pieces.reserve(likely_piece_count);
  }

  // A buffer with the name of its global tensor.
  void AddBox(int tensor, const Box& box);
  void AddFlat(int tensor, Interval range, int64_t padded_count);

  // Puts a slice after the rows that the buffer has so far. With {expert} in `pattern`, each expert
  // has a buffer, numbered from the slice's first.
  void Append(const std::string& pattern, int64_t layer_number, const Parameter& parameter,
              const Slice& slice);

  // Like Append(), with a finished name. With `stacked`, the buffer has an axis of experts.
  void AppendTo(const std::string& name, const Parameter& parameter, const Slice& slice,
                bool stacked = false);

  // A rank's rows of a vocabulary that is padded to `padded_rows` and cut equally.
  void AppendPadded(const std::string& pattern, const Parameter& parameter, int64_t padded_rows,
                    int degree, int index);

  // InvalidArgument if parameters of different dtypes were fused.
  absl::StatusOr<RankLayout> Finish() &&;

 private:
  const Model& model_;
  RankLayout rank_;
  absl::flat_hash_map<std::string, int> buffers_;
};

}  // namespace ferry
