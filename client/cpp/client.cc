#include "client/cpp/client.h"

#include <cstdlib>

#include "absl/time/clock.h"
#include "client/cpp/internal/memory/handle.h"
#include "client/cpp/internal/rpc/channel.h"
#include "client/cpp/internal/rpc/connection.h"
#include "client/cpp/internal/rpc/descriptor_socket.h"
#include "client/cpp/internal/rpc/embedded_daemon.h"
#include "client/cpp/internal/staging/staging.h"
#include "client/cpp/internal/weights/weight_sync.h"
#include "core/address.h"
#include "core/os/secret.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry {
namespace {

std::string FromEnvironment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

using ConnectionPtr = std::shared_ptr<internal::Connection>;

absl::StatusOr<ConnectionPtr> ConnectTo(const std::string& address, const ConnectOptions& options) {
  std::string token = options.token;
  const std::string token_file = FromEnvironment("FERRY_TOKEN_FILE");
  if (token.empty() && !token_file.empty() && !address.starts_with("unix:")) {
    FERRY_ASSIGN_OR_RETURN(token, ReadTokenFile(token_file));
  }
  TlsFiles tls = options.tls;
  if (tls.ca.empty()) tls.ca = FromEnvironment("FERRY_TLS_CA");
  if (tls.cert.empty()) tls.cert = FromEnvironment("FERRY_TLS_CERT");
  if (tls.key.empty()) tls.key = FromEnvironment("FERRY_TLS_KEY");
  FERRY_ASSIGN_OR_RETURN(internal::Channel channel,
                         internal::Channel::Open(address, token, tls, {options.interrupted}));
  const std::string socket = channel.socket_path();
  v1::ConnectRequest request;
  request.set_namespace_(options.name_space);
  *request.mutable_idle_limit() = ToProto(options.idle_limit);
  request.set_end_with_stream(true);
  request.set_even_if_draining(options.even_if_draining);
  absl::StatusOr<ConnectionPtr> connection = internal::Connection::Open(
      std::move(channel), request, {options.current_stream, options.free_gpu_cache});
  if (!socket.empty() && absl::IsUnavailable(connection.status())) {
    FERRY_RETURN_IF_ERROR(internal::FindRefusal(socket));
  }
  return connection;
}

absl::StatusOr<ConnectionPtr> ConnectToOwnDaemon(const ConnectOptions& options) {
  std::string socket = FromEnvironment("FERRY_SOCKET");
  if (socket.empty()) socket = DefaultSocketPath();
  absl::StatusOr<ConnectionPtr> connection = ConnectTo("unix:" + socket, options);
  // Retry: a daemon may be just starting, or just exiting because it has no clients.
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  for (absl::Duration pause;
       options.start_daemon && absl::IsUnavailable(connection.status()) && absl::Now() < deadline;
       pause += absl::Milliseconds(20)) {
    absl::SleepFor(pause);
    FERRY_RETURN_IF_ERROR(internal::Interrupter{options.interrupted}.Check());
    FERRY_RETURN_IF_ERROR(
        internal::EnsureDaemon(socket, options.daemon_program, options.daemon_environment));
    connection = ConnectTo("unix:" + socket, options);
  }
  return connection;
}

}  // namespace

absl::StatusOr<Client> Client::Connect(const ConnectOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckName("namespace", options.name_space));
  const std::string address =
      options.address.empty() ? FromEnvironment("FERRY_ADDRESS") : options.address;
  FERRY_ASSIGN_OR_RETURN(ConnectionPtr connection, address.empty() ? ConnectToOwnDaemon(options)
                                                                   : ConnectTo(address, options));
  return Client(std::move(connection));
}

Client::Client(ConnectionPtr connection)
    : connection_(std::move(connection)),
      stager_(std::make_shared<internal::Stager>(connection_)),
      weights_(std::make_shared<internal::WeightSync>(stager_)) {}

const absl::Status& Client::Close() const {
  thread_local absl::Status failure;
  failure = absl::OkStatus();
  if (!connection_->CheckProcess().ok()) return failure;
  connection_->publishes().AwaitPromptOutcomes();
  connection_->Close(/*has_finished=*/true);
  return failure = connection_->publishes().Print();
}

void Client::Abort() const {
  if (!connection_->CheckProcess().ok()) return;
  connection_->Close(/*has_finished=*/false);
  connection_->publishes().Print().IgnoreError();
}

absl::Status Client::CheckPublishes() const {
  if (!connection_->CheckProcess().ok()) return absl::OkStatus();  // A fork has no publishes.
  connection_->publishes().AwaitPromptOutcomes();
  return connection_->publishes().Take();
}

bool Client::is_local() const { return connection_->mapper() != nullptr; }

absl::StatusOr<v1::NodeStatus> Client::GetStatus(bool whole_cluster) const {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  v1::GetStatusRequest request;
  request.set_whole_cluster(whole_cluster);
  return connection_->channel().GetStatus(request);
}

absl::StatusOr<v1::Trace> Client::GetTrace(uint64_t member_id) const {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  v1::GetTraceRequest request;
  request.set_member_id(member_id);
  return connection_->channel().GetTrace(request);
}

absl::StatusOr<v1::Diagnosis> Client::Diagnose() const {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  return connection_->channel().Diagnose();
}

absl::StatusOr<Tensor> Client::Empty(const Shape& shape, DType dtype,
                                     const TensorOptions& options) const {
  return Allocate(shape, dtype, options, /*zeroed=*/false);
}

absl::StatusOr<Tensor> Client::Zeros(const Shape& shape, DType dtype,
                                     const TensorOptions& options) const {
  return Allocate(shape, dtype, options, /*zeroed=*/true);
}

absl::StatusOr<Tensor> Client::FromBytes(const void* data, int64_t size, const Shape& shape,
                                         DType dtype, const TensorOptions& options) const {
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, Empty(shape, dtype, options));
  FERRY_RETURN_IF_ERROR(tensor.Write(data, size));
  return tensor;
}

absl::StatusOr<Tensor> Client::FromArray(const Array& array, const TensorOptions& options) const {
  FERRY_ASSIGN_OR_RETURN(const Operand source, stager_->Resolve(array, /*for_writing=*/false));
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, Empty(array.shape, array.dtype, options));
  FERRY_RETURN_IF_ERROR(std::holds_alternative<Tensor>(source) || array.gpu
                            ? Copy(source, tensor)
                            : internal::Upload(array, tensor));
  return tensor;
}

absl::StatusOr<Tensor> Client::Allocate(const Shape& shape, DType dtype,
                                        const TensorOptions& options, bool zeroed) const {
  FERRY_RETURN_IF_ERROR(CheckName("device", options.device));
  v1::AllocateRequest request;
  request.set_dtype(ToProto(dtype));
  *request.mutable_shape() = ToProto(shape);
  FERRY_ASSIGN_OR_RETURN(*request.mutable_device(), connection_->gpus().DaemonName(options.device));
  if (options.shard) *request.mutable_shard() = ToProto(*options.shard);
  request.set_zeroed(zeroed);
  return stager_->Allocate(std::move(request));
}

absl::StatusOr<Group> Client::JoinGroup(const std::string& name, int rank, int size,
                                        const GroupOptions& options) const {
  FERRY_RETURN_IF_ERROR(CheckName("group name", name));
  FERRY_RETURN_IF_ERROR(CheckName("backend", options.backend));
  v1::Call call;
  v1::JoinGroupRequest& request = *call.mutable_join_group();
  request.set_name(name);
  request.set_rank(rank);
  request.set_size(size);
  request.set_backend(options.backend);
  *request.mutable_timeout() = ToProto(options.timeout);
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  return Group(stager_, result.join_group().group_id(), rank, size);
}

}  // namespace ferry
