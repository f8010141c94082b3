// The C++ client. Start here; docs/operations.md says what each op means.
//
//   FERRY_ASSIGN_OR_RETURN(Client client, Client::Connect());
//   FERRY_ASSIGN_OR_RETURN(Tensor master, client.Zeros({1024, 1024}, DType::kFloat32));
//   FERRY_ASSIGN_OR_RETURN(Tensor weights, client.Empty({1024, 1024}, DType::kBFloat16));
//   FERRY_RETURN_IF_ERROR(client.Move(master, weights));
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "client/cpp/tensor.h"
#include "core/status.h"
#include "plan/reshape.h"
#include "proto/node.pb.h"

namespace ferry {

struct ConnectOptions {
  // unix:PATH or HOST:PORT. If empty: $FERRY_ADDRESS, or else this user's default socket.
  std::string address;
  // For HOST:PORT. If empty: the contents of $FERRY_TOKEN_FILE, if that is set.
  std::string token;
  // Keeps the group names of different jobs apart.
  std::string name_space;
  // A remote client ends if its process is frozen or cut off for this long.
  absl::Duration idle_limit = absl::Seconds(60);
};

struct TensorOptions {
  std::string device = "cpu";
  std::optional<Shard> shard;
};

// One client of one daemon. Copies share it, and any thread may call any method. Ops block until
// they have ended, and one that is refused changes nothing. It ends on Close(), or when its copies
// and its tensors are all gone.
class Client {
 public:
  static absl::StatusOr<Client> Connect(const ConnectOptions& options = {});

  // Fails its tasks, leaves its groups and frees its tensors. Mappings stay valid.
  void Close() const;

  // Whether tensors can be mapped.
  bool is_local() const;

  absl::StatusOr<v1::NodeStatus> GetStatus() const;

  absl::StatusOr<Tensor> Empty(const Shape& shape, DType dtype,
                               const TensorOptions& options = {}) const;
  absl::StatusOr<Tensor> Zeros(const Shape& shape, DType dtype,
                               const TensorOptions& options = {}) const;

  // A tensor with a copy of `size` bytes.
  absl::StatusOr<Tensor> FromBytes(const void* data, int64_t size, const Shape& shape, DType dtype,
                                   const TensorOptions& options = {}) const;

  // Copies with broadcasting and casting, and then leaves `source` with shape [0].
  absl::Status Move(const Tensor& source, const Tensor& destination) const;

  // See plan/reshape.h.
  absl::StatusOr<ReshapeMap> PlanReshape(const Topology& source, const Topology& target) const;
  absl::StatusOr<bool> CanReshape(const Topology& source, const Topology& target) const;

 private:
  explicit Client(std::shared_ptr<internal::Connection> connection)
      : connection_(std::move(connection)) {}

  absl::StatusOr<Tensor> Allocate(const Shape& shape, DType dtype, const TensorOptions& options,
                                  bool zeroed) const;

  template <typename Request>
  absl::Status SetOperands(const Tensor& source, const Tensor& destination, Request& request) const;

  std::shared_ptr<internal::Connection> connection_;
};

}  // namespace ferry
