// Tensors to and from test data.
#pragma once

#include <vector>

#include "client/cpp/client.h"
#include "tests/harness/bytes.h"
#include "tests/harness/matchers.h"

namespace ferry {

// `client` is a Client, or a DeviceClient.
Tensor Upload(const auto& client, const Bytes& bytes, const Shape& shape, DType dtype) {
  return Must(client.FromBytes(bytes.data(), std::ssize(bytes), shape, dtype));
}

// A 1-d tensor.
template <typename T>
Tensor Upload(const auto& client, const std::vector<T>& values, DType dtype) {
  const Bytes bytes = BytesOf(values);
  return Upload(client, bytes, {std::ssize(bytes) / SizeOf(dtype)}, dtype);
}

// Filled with kGuard.
Tensor Guarded(const auto& client, const Shape& shape, DType dtype) {
  return Upload(client, Bytes(ElementCount(shape) * SizeOf(dtype), kGuard), shape, dtype);
}

inline Bytes Download(const Tensor& tensor) {
  Bytes bytes(tensor.nbytes());
  Must(tensor.Read(bytes.data(), std::ssize(bytes)));
  return bytes;
}

template <typename T>
std::vector<T> Values(const Tensor& tensor) {
  return ValuesOf<T>(Download(tensor));
}

inline bool IsUntouched(const Tensor& guarded) {
  return Download(guarded) == Bytes(guarded.nbytes(), kGuard);
}

}  // namespace ferry
