// Internal: what a fetch asks the daemon for, and where the answer goes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cpp/weights.h"

namespace ferry::internal {

// Returns the rank in the layout, or 0 if there is none.
absl::StatusOr<int> CheckFetchOptions(const FetchOptions& options);

struct FetchSpec {
  // `ties` is FindTies() of `into`. Options with the same key make the same spec.
  static absl::StatusOr<FetchSpec> Of(const FetchOptions& options, const std::vector<int>& ties,
                                      int rank);
  static std::string KeyOf(const FetchOptions& options, const std::vector<int>& ties, int rank);

  struct Write {
    int entry;  // Of `into`.
    std::string buffer;
    std::optional<int> first_tied;  // An earlier write to the same memory.
    bool is_optional = false;       // The entry is left alone if the version lacks it.
  };

  v1::Want want;
  std::vector<Write> writes;
};

}  // namespace ferry::internal
