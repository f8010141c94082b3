// A version's small files, such as its tokenizer. Each is a uint8 tensor under a reserved name, so
// it is stored, checked and sent as the weights are. It is no part of the model.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace ferry {

std::string TensorOfFile(absl::string_view file);

// The file's name, or nullopt if the tensor is one of the model's.
std::optional<absl::string_view> FileInTensor(absl::string_view tensor);

// A file's name is a relative path that stays within a folder, and is not that of a weights file.
absl::Status CheckFileName(absl::string_view file);

absl::Status CheckFileSizes(int64_t count, int64_t total_bytes);

}  // namespace ferry
