// What the ops share in checking a request.
#pragma once

#include "proto/types.pb.h"
#include "server/exec/client.h"
#include "server/memory/tensor.h"

namespace ferry::server {

// `role` names the operand in an error, as in "the source".
absl::StatusOr<Tensor> Resolve(Client& client, const v1::TensorRef& ref, absl::string_view role);

v1::TensorInfo DescribeTensor(uint64_t id, const Tensor& tensor);

// Gives the tensor a handle.
absl::StatusOr<v1::TensorInfo> Register(Client& client, const Tensor& tensor);

// For an output that was made for an op that has failed: takes back its handle, if it still has
// one, and fails the ops that are queued to use it.
void Abandon(Client& client, uint64_t id, Storage& storage);

// For kernels that read one tensor while they write another, on one device.
absl::Status CheckSeparate(const Tensor& source, const Tensor& destination);

inline bool IsSync(const v1::TaskOptions& options) {
  return !options.has_sync_op() || options.sync_op();
}

}  // namespace ferry::server
