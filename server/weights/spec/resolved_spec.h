// What a reader's copy of a version holds, and where.
#pragma once

#include <string>
#include <vector>

#include "proto/weights.pb.h"
#include "server/weights/common/version_layout.h"

namespace ferry::server {

struct ResolvedSpec {
  static constexpr int64_t kAlignment = 64;  // Of each buffer, and of its scales.

  // NotFound if the version lacks a tensor, and InvalidArgument for any other misfit.
  static absl::StatusOr<ResolvedSpec> Resolve(const v1::Want& want, const VersionLayout& version,
                                              absl::string_view metadata);
  // Requests with the same key resolve alike against one layout. `metadata` is the version's.
  static uint64_t KeyOf(const v1::Want& want, absl::string_view metadata);

  struct Buffer {
    // Whether the same pieces would give the same bytes and scales in both.
    bool IsEncodedLike(const Buffer& other) const {
      return dtype == other.dtype && block == other.block && scale_count == other.scale_count &&
             cuts == other.cuts;
    }

    int64_t offset = 0;
    DType dtype = DType::kUInt8;
    bool has_padding = false;

    // If it is quantized: the side of a block, and its float32 scales.
    int64_t block = 0;
    int64_t scales_offset = 0;
    int64_t scale_count = 0;
    // If a block is a whole matrix: as in PartScales.
    int64_t scales_per_matrix = 1;
    std::vector<int64_t> cuts;
  };

  // Two specs with the same id place the same tensors at the same offsets, whatever their versions.
  uint64_t id = 0;
  // The version's tensors and one rank, in the published dtypes. Tied buffers appear once.
  Layout layout;
  std::vector<Buffer> buffers;  // One for each buffer of `layout`.
  std::string contents;         // For the reader: a serialized v1::PackedLayout.
  int64_t size_bytes = 0;
};

}  // namespace ferry::server
