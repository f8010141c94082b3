#pragma once

#include <cstddef>

#include "client/cpp/client.h"

namespace ferry::cli {

// A local tensor, and its bytes in this process.
struct Mapped {
  // Zeros, so that no check can pass on what an earlier tensor left.
  static absl::StatusOr<Mapped> Zeros(const Client& client, const Shape& shape, DType dtype) {
    FERRY_ASSIGN_OR_RETURN(Tensor tensor, client.Zeros(shape, dtype));
    FERRY_ASSIGN_OR_RETURN(Mapping mapping, tensor.Map());
    return Mapped{std::move(tensor), std::move(mapping)};
  }

  absl::Span<std::byte> bytes() const { return mapping.As<std::byte>(); }

  Tensor tensor;
  Mapping mapping;
};

}  // namespace ferry::cli
