#include "client/cpp/internal/rpc/channel.h"

#include <unistd.h>

#include <chrono>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/address.h"
#include "core/channel_arguments.h"
#include "core/os/secret.h"
#include "core/os/token_keys.h"
#include "core/text.h"
#include "grpcpp/create_channel.h"
#include "proto/clients.grpc.pb.h"
#include "proto/node.grpc.pb.h"
#include "proto/planner.grpc.pb.h"

namespace ferry::internal {
namespace {

grpc::ChannelArguments ChannelArguments() {
  grpc::ChannelArguments arguments = CommonChannelArguments();
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kSilenceLimit.count() / 3);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kSilenceLimit.count() * 2 / 3);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return arguments;
}

// Starts to connect, and waits a moment for the outcome.
grpc_connectivity_state TryToConnect(grpc::Channel& channel) {
  const auto deadline = std::chrono::system_clock::now() + std::chrono::seconds(1);
  grpc_connectivity_state state = channel.GetState(/*try_to_connect=*/true);
  while ((state == GRPC_CHANNEL_IDLE || state == GRPC_CHANNEL_CONNECTING) &&
         channel.WaitForStateChange(state, deadline)) {
    state = channel.GetState(/*try_to_connect=*/false);
  }
  return state;
}

using ChannelPointer = std::shared_ptr<grpc::Channel>;

ChannelPointer Dial(const HostPort& address,
                    const std::shared_ptr<grpc::ChannelCredentials>& credentials,
                    const grpc::ChannelArguments& arguments = ChannelArguments()) {
  const std::string target = "dns:///" + address.ToString();
  ChannelPointer channel = grpc::CreateCustomChannel(target, credentials, arguments);
  // Debian's gRPC reads the errno of a TCP connect() after other calls may have changed it
  // (grpc/grpc#35064), so a process's first connection can fail though the daemon is there.
  if (TryToConnect(*channel) != GRPC_CHANNEL_TRANSIENT_FAILURE) return channel;
  return grpc::CreateCustomChannel(target, credentials, arguments);
}

absl::StatusOr<ChannelPointer> DialWithToken(const HostPort& address, const std::string& token) {
  FERRY_ASSIGN_OR_RETURN(const std::string authority, AuthorityOfToken(token));
  grpc::ChannelArguments arguments = ChannelArguments();
  arguments.SetSslTargetNameOverride(kDaemonTlsName);
  return Dial(address, grpc::SslCredentials({.pem_root_certs = authority}), arguments);
}

// A token never leaves this host in the clear.
absl::StatusOr<ChannelPointer> OpenTcp(const HostPort& address, const std::string& token,
                                       const TlsFiles& tls) {
  FERRY_ASSIGN_OR_RETURN(const TlsKeys keys, TlsKeys::Read(tls));
  if (!tls.empty()) return Dial(address, grpc::SslCredentials({keys.ca, keys.key, keys.cert}));
  if (!token.empty() && !address.IsLoopback()) return DialWithToken(address, token);
  ChannelPointer plain = Dial(address, grpc::InsecureChannelCredentials());
  if (token.empty() || TryToConnect(*plain) != GRPC_CHANNEL_TRANSIENT_FAILURE) return plain;
  // A port that is forwarded from loopback, as a container's is, leads to a daemon that wants TLS.
  FERRY_ASSIGN_OR_RETURN(ChannelPointer secure, DialWithToken(address, token));
  return TryToConnect(*secure) == GRPC_CHANNEL_READY ? secure : plain;
}

absl::Status FromGrpcStatus(const grpc::Status& status, const std::string& address,
                            bool uses_token_keys) {
  // gRPC tells a certificate that it does not trust from a daemon that is down only in its text.
  const bool is_of_another_token =
      uses_token_keys && absl::StrContains(status.error_message(), "certificate verify failed");
  if (status.error_code() == grpc::StatusCode::PERMISSION_DENIED || is_of_another_token) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "the daemon at %s needs the token that is in its --token_file; name a copy in "
        "FERRY_TOKEN_FILE%s",
        Quote(address),
        is_of_another_token ? ", and if it has --tls_cert, its authority in FERRY_TLS_CA" : ""));
  }
  // A server that is shutting down cancels the calls that it has not taken.
  if (status.error_code() == grpc::StatusCode::UNAVAILABLE ||
      status.error_code() == grpc::StatusCode::CANCELLED) {
    return absl::UnavailableError(absl::StrFormat(
        "no daemon answers at %s (%s); check that ferryd runs there%s", Quote(address),
        status.error_message(),
        address.starts_with("unix:")
            ? ""
            : ", that both have the same token or none, and that both have TLS or neither, and "
              "trust each other's certificates"));
  }
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

void AddToken(grpc::ClientContext& context, const std::string& token) {
  if (!token.empty()) context.AddMetadata(kTokenKey, kTokenPrefix + token);
}

class GrpcCallStream : public CallStream {
 public:
  GrpcCallStream(const std::shared_ptr<grpc::Channel>& channel, const std::string& token,
                 const std::string& client_secret)
      : stub_(channel) {
    AddToken(context_, token);
    context_.AddMetadata(kClientKey, client_secret);
    stream_ = stub_.Submit(&context_);
  }

  bool Write(const v1::SubmitRequest& request) override { return stream_->Write(request); }
  void ReadAll(Deliver deliver) override {
    for (v1::SubmitResponse response; stream_->Read(&response);) deliver(response);
  }
  void CloseWrites() override { stream_->WritesDone(); }
  void Cancel() override { context_.TryCancel(); }

  std::string Finish() override { return stream_->Finish().error_message(); }

 private:
  v1::Clients::Stub stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::SubmitRequest, v1::SubmitResponse>> stream_;
};

}  // namespace

absl::StatusOr<Channel> Channel::Open(const std::string& address, const std::string& token,
                                      const TlsFiles& tls, Interrupter interrupter) {
  // A forked child lacks gRPC's threads but shares its poller, so would steal the parent's events.
  static const pid_t first_user = getpid();
  if (getpid() != first_user) {
    return InvalidArgument(
        "this process is a fork of process %d, which had connected already, so it cannot connect; "
        "start it with exec or spawn, or fork before connecting",
        first_user);
  }
  if (!token.empty()) FERRY_RETURN_IF_ERROR(CheckToken(token));
  Channel channel;
  channel.address_ = address;
  channel.token_ = token;
  channel.interrupter_ = std::move(interrupter);
  if (absl::string_view path = address; absl::ConsumePrefix(&path, "unix:")) {
    FERRY_RETURN_IF_ERROR(CheckSocketPath(path));
    channel.socket_path_ = std::string(path);
    channel.channel_ = grpc::CreateCustomChannel(
        GrpcTargetOfSocket(path), grpc::InsecureChannelCredentials(), ChannelArguments());
  } else if (const absl::StatusOr<HostPort> host_port = HostPort::Parse(address); host_port.ok()) {
    FERRY_ASSIGN_OR_RETURN(channel.channel_, OpenTcp(*host_port, token, tls));
    channel.uses_token_keys_ = tls.empty();
  } else {
    return InvalidArgument("%s is not an address; write unix:PATH or HOST:PORT", Quote(address));
  }
  return channel;
}

template <typename Stub, typename Response, typename Start, typename Request>
absl::StatusOr<Response> Channel::Unary(Start start, const Request& request) const {
  grpc::ClientContext context;
  AddToken(context, token_);
  context.set_deadline(std::chrono::system_clock::now() + kSilenceLimit);
  Response response;
  grpc::Status status;
  grpc::CompletionQueue queue;
  Stub stub(channel_);
  const auto call = (stub.*start)(&context, request, &queue);
  call->Finish(&response, &status, &status);

  absl::Status interruption;
  void* tag = nullptr;
  bool ok = false;
  const auto period = absl::ToChronoMilliseconds(Interrupter::kPeriod);
  while (queue.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + period) ==
         grpc::CompletionQueue::TIMEOUT) {
    interruption.Update(interrupter_.Check());
    if (!interruption.ok()) context.TryCancel();
  }
  FERRY_RETURN_IF_ERROR(interruption);
  FERRY_RETURN_IF_ERROR(FromGrpcStatus(status, address_, uses_token_keys_));
  return response;
}

absl::StatusOr<v1::PlanReshapeResponse> Channel::PlanReshape(
    const v1::ReshapeRequest& request) const {
  return Unary<v1::Planner::Stub, v1::PlanReshapeResponse>(&v1::Planner::Stub::AsyncPlanReshape,
                                                           request);
}

absl::StatusOr<v1::PlanTransferResponse> Channel::PlanTransfer(
    const v1::PlanTransferRequest& request) const {
  return Unary<v1::Planner::Stub, v1::PlanTransferResponse>(&v1::Planner::Stub::AsyncPlanTransfer,
                                                            request);
}

absl::StatusOr<v1::CanReshapeResponse> Channel::CanReshape(
    const v1::ReshapeRequest& request) const {
  return Unary<v1::Planner::Stub, v1::CanReshapeResponse>(&v1::Planner::Stub::AsyncCanReshape,
                                                          request);
}

absl::StatusOr<v1::NodeStatus> Channel::GetStatus(const v1::GetStatusRequest& request) const {
  return Unary<v1::Node::Stub, v1::NodeStatus>(&v1::Node::Stub::AsyncGetStatus, request);
}

absl::StatusOr<v1::Trace> Channel::GetTrace(const v1::GetTraceRequest& request) const {
  return Unary<v1::Node::Stub, v1::Trace>(&v1::Node::Stub::AsyncGetTrace, request);
}

absl::StatusOr<v1::Diagnosis> Channel::Diagnose() const {
  return Unary<v1::Node::Stub, v1::Diagnosis>(&v1::Node::Stub::AsyncDiagnose,
                                              v1::DiagnoseRequest());
}

absl::StatusOr<v1::ConnectResponse> Channel::Connect(const v1::ConnectRequest& request) const {
  return Unary<v1::Clients::Stub, v1::ConnectResponse>(&v1::Clients::Stub::AsyncConnect, request);
}

std::unique_ptr<CallStream> Channel::Submit(const std::string& client_secret) const {
  return std::make_unique<GrpcCallStream>(channel_, token_, client_secret);
}

}  // namespace ferry::internal
