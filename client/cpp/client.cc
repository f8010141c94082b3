#include "client/cpp/client.h"

#include <cstdlib>

#include "absl/time/clock.h"
#include "client/cpp/internal/memory/handle.h"
#include "client/cpp/internal/rpc/channel.h"
#include "client/cpp/internal/rpc/connection.h"
#include "client/cpp/internal/rpc/descriptor_socket.h"
#include "client/cpp/internal/rpc/embedded_daemon.h"
#include "client/cpp/internal/staging/array_intervals.h"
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

absl::StatusOr<IntervalPlan> PlanIntervals(const Intervals& intervals, const Array& whole,
                                           IntervalPlan::Direction direction) {
  const auto* tensor = std::get_if<Tensor>(&intervals);
  if (tensor == nullptr) {
    const auto list = std::get<absl::Span<const Interval>>(intervals);
    FERRY_RETURN_IF_ERROR(IntervalPlan::CheckList(DType::kInt64, {std::ssize(list), 2}));
    return IntervalPlan::Make(list, whole.numel(), direction);
  }
  FERRY_RETURN_IF_ERROR(IntervalPlan::CheckList(tensor->dtype(), tensor->shape()));
  std::vector<Interval> list(tensor->numel() / 2);
  FERRY_RETURN_IF_ERROR(tensor->Read(list.data(), std::ssize(list) * int64_t{sizeof(Interval)}));
  return IntervalPlan::Make(list, whole.numel(), direction);
}

// Runs an interval op in this process. `whole` must have been through Stager::Resolve().
absl::Status CopyIntervalsHere(internal::Stager& stager, const Array& whole, const Operand& packed,
                               const Intervals& intervals, IntervalPlan::Direction direction) {
  const bool slicing = direction == IntervalPlan::Direction::kSlice;
  FERRY_ASSIGN_OR_RETURN(const Operand resolved, stager.Resolve(packed, /*for_writing=*/slicing));
  FERRY_ASSIGN_OR_RETURN(const IntervalPlan plan, PlanIntervals(intervals, whole, direction));
  FERRY_RETURN_IF_ERROR(internal::CopyArrayIntervals(stager, plan, whole, resolved));
  return stager.connection()->late_errors().Take();
}

// A new dense array on the device of `like`. On a GPU, the daemon allocates the memory.
absl::StatusOr<Array> NewArray(const Client& client, const Array& like, Shape shape) {
  if (!like.gpu) return Array::Allocate(like.dtype, std::move(shape));
  FERRY_ASSIGN_OR_RETURN(const Tensor tensor, client.Empty(shape, like.dtype, {like.device()}));
  FERRY_ASSIGN_OR_RETURN(const Mapping mapping, tensor.Map());
  return Array{.data = mapping.data(),
               .dtype = like.dtype,
               .shape = shape,
               .owner = std::make_shared<std::pair<Tensor, Mapping>>(tensor, mapping),
               .gpu = like.gpu};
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

template <typename Request>
absl::StatusOr<v1::Result> Client::CallBetween(
    const Operand& source, const Operand& destination, v1::Call& call, Request& request,
    const std::function<void(internal::Staging&)>& add_more) const {
  internal::Staging staging(stager_);
  staging.Add(source, internal::Use::kRead, *request.mutable_source());
  staging.Add(destination, internal::Use::kWrite, *request.mutable_destination());
  if (add_more) add_more(staging);
  FERRY_RETURN_IF_ERROR(staging.Commit(*request.mutable_task()));
  FERRY_ASSIGN_OR_RETURN(v1::Result result, connection_->Call(std::move(call)));
  FERRY_RETURN_IF_ERROR(staging.Finish());
  return result;
}

absl::Status Client::Conclude(const absl::StatusOr<v1::Result>& result) const {
  return result.ok() ? connection_->late_errors().Take() : result.status();
}

absl::Status Client::Copy(const Operand& source, const Operand& destination) const {
  v1::Call call;
  call.mutable_move()->set_keep_source(true);
  return Conclude(CallBetween(source, destination, call, *call.mutable_move()));
}

absl::Status Client::Move(const Tensor& source, const Operand& destination) const {
  v1::Call call;
  FERRY_ASSIGN_OR_RETURN(const v1::Result result,
                         CallBetween(source, destination, call, *call.mutable_move()));
  source.handle_->Update(result.move().source());
  return connection_->late_errors().Take();
}

absl::StatusOr<Tensor> Client::SliceIntervals(const Tensor& source,
                                              const Intervals& intervals) const {
  v1::Call call;
  v1::SliceIntervalsRequest& request = *call.mutable_slice_intervals();
  FERRY_RETURN_IF_ERROR(source.Encode(*connection_, *request.mutable_source()));
  FERRY_ASSIGN_OR_RETURN(const auto list, Encode(intervals, *request.mutable_intervals()));
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  Tensor packed(connection_, result.slice_intervals().destination());
  FERRY_RETURN_IF_ERROR(connection_->late_errors().Take());
  return packed;
}

absl::StatusOr<Array> Client::SliceIntervals(const Array& source,
                                             const Intervals& intervals) const {
  FERRY_ASSIGN_OR_RETURN(const Operand whole, stager_->Resolve(source, /*for_writing=*/false));
  if (const auto* tensor = std::get_if<Tensor>(&whole)) {
    FERRY_RETURN_IF_ERROR(tensor->MapWhenReady(/*for_writing=*/false).status());
  }
  FERRY_ASSIGN_OR_RETURN(const IntervalPlan plan,
                         PlanIntervals(intervals, source, IntervalPlan::Direction::kSlice));
  if (source.gpu) FERRY_RETURN_IF_ERROR(connection_->gpus().Find(*source.gpu).status());
  FERRY_ASSIGN_OR_RETURN(Array packed, NewArray(*this, source, {plan.packed_count()}));
  FERRY_RETURN_IF_ERROR(internal::CopyArrayIntervals(*stager_, plan, source, packed));
  FERRY_RETURN_IF_ERROR(connection_->late_errors().Take());
  return packed;
}

absl::Status Client::SliceIntervals(const Operand& source, const Intervals& intervals,
                                    const Operand& out) const {
  FERRY_ASSIGN_OR_RETURN(const Operand whole, stager_->Resolve(source, /*for_writing=*/false));
  if (const auto* array = std::get_if<Array>(&whole)) {
    return CopyIntervalsHere(*stager_, *array, out, intervals, IntervalPlan::Direction::kSlice);
  }
  v1::Call call;
  v1::SliceIntervalsRequest& request = *call.mutable_slice_intervals();
  FERRY_ASSIGN_OR_RETURN(const auto list, Encode(intervals, *request.mutable_intervals()));
  return Conclude(CallBetween(whole, out, call, request));
}

absl::Status Client::SetIntervals(const Operand& source, const Operand& destination,
                                  const Intervals& intervals) const {
  FERRY_ASSIGN_OR_RETURN(const Operand whole, stager_->Resolve(destination, /*for_writing=*/true));
  if (const auto* array = std::get_if<Array>(&whole)) {
    return CopyIntervalsHere(*stager_, *array, source, intervals, IntervalPlan::Direction::kSet);
  }
  v1::Call call;
  v1::SetIntervalsRequest& request = *call.mutable_set_intervals();
  FERRY_ASSIGN_OR_RETURN(const auto list, Encode(intervals, *request.mutable_intervals()));
  return Conclude(CallBetween(source, whole, call, request));
}

absl::StatusOr<Tensor> Client::UploadIntervals(absl::Span<const Interval> intervals) const {
  const int64_t count = std::ssize(intervals);
  return FromBytes(intervals.data(), count * int64_t{sizeof(Interval)}, {count, 2}, DType::kInt64);
}

absl::StatusOr<std::optional<Tensor>> Client::Encode(const Intervals& intervals,
                                                     v1::Intervals& proto) const {
  if (const auto* tensor = std::get_if<Tensor>(&intervals)) {
    FERRY_RETURN_IF_ERROR(tensor->Encode(*connection_, *proto.mutable_tensor()));
    return *tensor;
  }
  const auto list = std::get<absl::Span<const Interval>>(intervals);
  // Past this, the round trips of an upload cost less than encoding the list.
  if (constexpr size_t kLongestInline = 16384; list.size() > kLongestInline) {
    FERRY_ASSIGN_OR_RETURN(const Tensor uploaded, UploadIntervals(list));
    return Encode(uploaded, proto);
  }
  for (const Interval& interval : list) {
    proto.add_bounds(interval.start);
    proto.add_bounds(interval.end);
  }
  return std::nullopt;
}

absl::Status Client::ConvertFp8(const Operand& source, const Operand& destination,
                                const Fp8Options& options) const {
  v1::Call call;
  v1::ConvertFp8Request& request = *call.mutable_convert_fp8();
  if (options.format) request.set_format(ToProto(*options.format));
  if (!options.scales || options.scale != 1) request.set_scale(options.scale);
  if (options.axis) *request.mutable_scaling() = ToProto(Scaling{.axis = options.axis});
  return Conclude(CallBetween(source, destination, call, request, [&](internal::Staging& staging) {
    if (options.scales)
      staging.Add(*options.scales, internal::Use::kRead, *request.mutable_scales());
  }));
}

absl::Status Client::QuantizeFp8(const Operand& source, const Operand& codes, const Operand& scales,
                                 const Scaling& scaling) const {
  v1::Call call;
  v1::QuantizeFp8Request& request = *call.mutable_quantize_fp8();
  *request.mutable_scaling() = ToProto(scaling);
  return Conclude(CallBetween(source, codes, call, request, [&](internal::Staging& staging) {
    staging.Add(scales, internal::Use::kWrite, *request.mutable_scales());
  }));
}

absl::Status Client::DequantizeFp8(const Operand& codes, const Operand& scales,
                                   const Operand& destination, const Scaling& scaling) const {
  v1::Call call;
  v1::DequantizeFp8Request& request = *call.mutable_dequantize_fp8();
  *request.mutable_scaling() = ToProto(scaling);
  return Conclude(CallBetween(codes, destination, call, request, [&](internal::Staging& staging) {
    staging.Add(scales, internal::Use::kRead, *request.mutable_scales());
  }));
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
