#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "core/layout.h"
#include "core/os/file.h"

namespace ferry {

using Metadata = std::map<std::string, std::string>;

struct StoredTensor : TensorSpec {
  int64_t offset = 0;  // In the file.
};

// What the header of a .safetensors file says.
struct SafetensorsFileInfo {
  // DataLoss if it has changed since its header was read.
  absl::StatusOr<File> Reopen() const;

  std::string path;
  std::vector<StoredTensor> tensors;  // In the order of their bytes.
  Metadata metadata;
  int64_t size = 0;
  int64_t modified_ns = 0;
};

// Checks the whole header against the file. An error names the file, and the tensor if one is at
// fault.
absl::StatusOr<SafetensorsFileInfo> InspectSafetensors(const std::string& path);

// The start of a file with these tensors, byte for byte as the safetensors library writes it.
struct SafetensorsHeader {
  std::string bytes;
  std::vector<int64_t> offsets;  // In the file, of each tensor in the order given.
};
absl::StatusOr<SafetensorsHeader> MakeSafetensorsHeader(const std::vector<TensorSpec>& tensors,
                                                        const Metadata& metadata);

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

// Inspects a file, and maps all of it.
absl::StatusOr<Checkpoint> ReadSafetensors(const std::string& path);

}  // namespace ferry
