#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "core/shape.h"
#include "core/status.h"

namespace ferry {

struct NamedTensor {
  std::string name;
  DType dtype = DType::kFloat32;
  Shape shape;
  absl::Span<const std::byte> bytes;  // Not necessarily aligned.
};

// A model's tensors, and the memory that holds their bytes.
struct Checkpoint {
  std::vector<NamedTensor> tensors;
  std::shared_ptr<const void> memory;
};

// Maps a .safetensors file, and lists its tensors in the order of their bytes. The whole header is
// checked first; an error names the file, and the tensor if one is at fault.
absl::StatusOr<Checkpoint> ReadSafetensors(const std::string& path);

}  // namespace ferry
