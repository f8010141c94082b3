#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "core/interval.h"
#include "model/safetensors.h"

namespace ferry::cli {

// A safetensors file's tensors or, if `path` is empty, those of a small made-up transformer.
absl::StatusOr<Checkpoint> LoadDemoWeights(const std::string& path);

// Pieces of tensors of one dtype, laid end to end, as ZeRO keeps them in a flat buffer.
struct Bucket {
  int64_t numel() const;

  // What one of `file_count` files holds of the flat buffer: its share of every piece.
  std::vector<Interval> IntervalsOfFile(int file, int file_count) const;

  void CopyTo(std::byte* flat) const;

  DType dtype = DType::kFloat32;
  std::vector<absl::Span<const std::byte>> pieces;
};

// Buckets have a bounded size, so that a model of any size takes the same memory.
std::vector<Bucket> CutIntoBuckets(const Checkpoint& checkpoint);

}  // namespace ferry::cli
