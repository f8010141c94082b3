#include "client/cpp/client.h"

#include <cstdlib>

#include "client/cpp/channel.h"
#include "client/cpp/connection.h"
#include "client/cpp/handle.h"
#include "core/address.h"
#include "core/secret.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry {
namespace {

std::string FromEnvironment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

absl::StatusOr<internal::Channel> OpenChannel(ConnectOptions options) {
  if (options.address.empty()) options.address = FromEnvironment("FERRY_ADDRESS");
  if (options.address.empty()) {
    const std::string socket = FromEnvironment("FERRY_SOCKET");
    options.address = "unix:" + (socket.empty() ? DefaultSocketPath() : socket);
  }
  const std::string token_file = FromEnvironment("FERRY_TOKEN_FILE");
  if (options.token.empty() && !token_file.empty() && !options.address.starts_with("unix:")) {
    FERRY_ASSIGN_OR_RETURN(options.token, ReadTokenFile(token_file));
  }
  return internal::Channel::Open(options.address, options.token);
}

v1::ReshapeRequest ReshapeRequest(const Topology& source, const Topology& target) {
  const auto encode = [](const Topology& topology, v1::Topology& proto) {
    proto.set_pp(topology.pp);
    proto.set_tp(topology.tp);
    proto.set_dp(topology.dp);
  };
  v1::ReshapeRequest request;
  encode(source, *request.mutable_source());
  encode(target, *request.mutable_target());
  return request;
}

}  // namespace

absl::StatusOr<Client> Client::Connect(const ConnectOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckName("namespace", options.name_space));
  FERRY_ASSIGN_OR_RETURN(internal::Channel channel, OpenChannel(options));
  v1::ConnectRequest request;
  request.set_namespace_(options.name_space);
  *request.mutable_idle_limit() = ToProto(options.idle_limit);
  request.set_end_with_stream(true);
  FERRY_ASSIGN_OR_RETURN(auto connection, internal::Connection::Open(std::move(channel), request));
  return Client(std::move(connection));
}

void Client::Close() const { connection_->Close(); }

bool Client::is_local() const { return connection_->mapper() != nullptr; }

absl::StatusOr<v1::NodeStatus> Client::GetStatus() const {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  return connection_->channel().GetStatus();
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

absl::StatusOr<Tensor> Client::Allocate(const Shape& shape, DType dtype,
                                        const TensorOptions& options, bool zeroed) const {
  FERRY_RETURN_IF_ERROR(CheckName("device", options.device));
  v1::Call call;
  v1::AllocateRequest& request = *call.mutable_allocate();
  request.set_dtype(ToProto(dtype));
  *request.mutable_shape() = ToProto(shape);
  request.set_device(options.device);
  if (options.shard) *request.mutable_shard() = ToProto(*options.shard);
  request.set_zeroed(zeroed);
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  return Tensor(connection_, result.allocate().tensor());
}

template <typename Request>
absl::Status Client::SetOperands(const Tensor& source, const Tensor& destination,
                                 Request& request) const {
  FERRY_RETURN_IF_ERROR(source.Encode(*connection_, *request.mutable_source()));
  return destination.Encode(*connection_, *request.mutable_destination());
}

absl::Status Client::Move(const Tensor& source, const Tensor& destination) const {
  v1::Call call;
  FERRY_RETURN_IF_ERROR(SetOperands(source, destination, *call.mutable_move()));
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  source.handle_->Update(result.move().source());
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Client::SliceIntervals(const Tensor& source,
                                              const Intervals& intervals) const {
  v1::Call call;
  v1::SliceIntervalsRequest& request = *call.mutable_slice_intervals();
  FERRY_RETURN_IF_ERROR(source.Encode(*connection_, *request.mutable_source()));
  FERRY_ASSIGN_OR_RETURN(const v1::Result result,
                         CallWithIntervals(call, *request.mutable_intervals(), intervals));
  return Tensor(connection_, result.slice_intervals().destination());
}

absl::Status Client::SliceIntervals(const Tensor& source, const Intervals& intervals,
                                    const Tensor& out) const {
  v1::Call call;
  v1::SliceIntervalsRequest& request = *call.mutable_slice_intervals();
  FERRY_RETURN_IF_ERROR(SetOperands(source, out, request));
  return CallWithIntervals(call, *request.mutable_intervals(), intervals).status();
}

absl::Status Client::SetIntervals(const Tensor& source, const Tensor& destination,
                                  const Intervals& intervals) const {
  v1::Call call;
  v1::SetIntervalsRequest& request = *call.mutable_set_intervals();
  FERRY_RETURN_IF_ERROR(SetOperands(source, destination, request));
  return CallWithIntervals(call, *request.mutable_intervals(), intervals).status();
}

absl::StatusOr<Tensor> Client::UploadIntervals(absl::Span<const Interval> intervals) const {
  const int64_t count = std::ssize(intervals);
  return FromBytes(intervals.data(), count * int64_t{sizeof(Interval)}, {count, 2}, DType::kInt64);
}

absl::StatusOr<v1::Result> Client::CallWithIntervals(v1::Call& call, v1::Intervals& proto,
                                                     const Intervals& intervals) const {
  if (const auto* tensor = std::get_if<Tensor>(&intervals)) {
    FERRY_RETURN_IF_ERROR(tensor->Encode(*connection_, *proto.mutable_tensor()));
    return connection_->Call(std::move(call));
  }
  const auto list = std::get<absl::Span<const Interval>>(intervals);
  // Past this, the round trips of an upload cost less than encoding the list.
  if (constexpr size_t kLongestInline = 16384; list.size() > kLongestInline) {
    FERRY_ASSIGN_OR_RETURN(const Tensor uploaded, UploadIntervals(list));
    return CallWithIntervals(call, proto, uploaded);
  }
  for (const Interval& interval : list) {
    proto.add_bounds(interval.start);
    proto.add_bounds(interval.end);
  }
  return connection_->Call(std::move(call));
}

absl::Status Client::ConvertFp8(const Tensor& source, const Tensor& destination,
                                const Fp8Options& options) const {
  v1::Call call;
  v1::ConvertFp8Request& request = *call.mutable_convert_fp8();
  FERRY_RETURN_IF_ERROR(SetOperands(source, destination, request));
  if (options.format) request.set_format(ToProto(*options.format));
  request.set_scale(options.scale);
  return connection_->Call(std::move(call)).status();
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
  return Group(connection_, result.join_group().group_id(), rank, size);
}

absl::StatusOr<ReshapeMap> Client::PlanReshape(const Topology& source,
                                               const Topology& target) const {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  FERRY_ASSIGN_OR_RETURN(const v1::PlanReshapeResponse response,
                         connection_->channel().PlanReshape(ReshapeRequest(source, target)));
  ReshapeMap map;
  for (const v1::PlanReshapeResponse::Target& entry : response.targets()) {
    if (map.empty() || entry.dp_rank() == std::ssize(map)) map.emplace_back();
    if (map.back().empty() || entry.tp_rank() == 0) map.back().emplace_back();
    map.back().back().emplace_back(entry.source_files().begin(), entry.source_files().end());
  }
  return map;
}

absl::StatusOr<bool> Client::CanReshape(const Topology& source, const Topology& target) const {
  FERRY_RETURN_IF_ERROR(connection_->CheckProcess());
  FERRY_ASSIGN_OR_RETURN(const v1::CanReshapeResponse response,
                         connection_->channel().CanReshape(ReshapeRequest(source, target)));
  return response.possible();
}

}  // namespace ferry
