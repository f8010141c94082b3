// Accounts for each tensor of a checkpoint or of a version, from its name and shape alone. Each is
// a buffer of the layout, the scales of one, an *extra* that the model's family does not know, or
// the second name of a tied embedding.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/presets.h"

namespace ferry {

struct ListedTensor : TensorSpec {
  std::string ToString() const;

  std::string file;  // Empty if the tensor is not from a file.
};

// What one rank has. The names are distinct.
struct Listing {
  std::string path;  // Empty if the listing is not from a file or folder.
  std::vector<ListedTensor> tensors;
};

using ShapesByName = std::map<std::string, Shape>;

struct MatchedModel {
  // A rank has both tensors that the config ties, and the caller must see that they are equal.
  struct Tie {
    int rank;
    int embedding;  // Indices in the rank's listing, as is `head`.
    int head;
  };

  // Requires a listing for each rank of the layout. `extra_shapes` has the whole shapes of any
  // extras for which they are known. InvalidArgument, naming the tensor, for one that is missing,
  // has another shape, or has no place.
  static absl::StatusOr<MatchedModel> Of(ModelConfig config, const LayoutSpec& spec,
                                         const std::vector<Listing>& listings,
                                         ShapesByName extra_shapes = {});

  Model model;  // With the listed dtypes, scales and extras.
  Layout layout;
  std::vector<std::vector<int>> entries;  // By rank and buffer: its index in the rank's listing.
  std::vector<Tie> ties;
};

// Rewrites `target`, a layout of the matched model, so that its global tensors are the listing's.
// Requires a model that was matched in the layout hf.
Layout InTermsOfListing(const Layout& target, const MatchedModel& matched, const Listing& listing);

}  // namespace ferry
