#include "server/rpc/grpc_peer_control.h"

#include <map>
#include <set>
#include <thread>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "core/address.h"
#include "core/channel_arguments.h"
#include "core/mutex.h"
#include "core/os/secret.h"
#include "core/os/token_keys.h"
#include "core/wire.h"
#include "grpcpp/create_channel.h"
#include "proto/peer.grpc.pb.h"

namespace ferry::server {
namespace {

struct OpenCall {
  std::string address;
  absl::Duration timeout;
  PeerReply reply;
  std::shared_ptr<v1::Peer::Stub> stub;
  grpc::ClientContext context;
  v1::PeerResponse response;
  grpc::Status status;
};

absl::StatusOr<std::shared_ptr<v1::Peer::Stub>> NewStub(const HostPort& address,
                                                        const std::optional<std::string>& token,
                                                        const std::optional<TlsKeys>& tls) {
  grpc::ChannelArguments arguments = CommonChannelArguments();
  std::shared_ptr<grpc::ChannelCredentials> credentials = grpc::InsecureChannelCredentials();
  if (tls) {
    credentials =
        grpc::SslCredentials({tls->ca.empty() ? tls->cert : tls->ca, tls->key, tls->cert});
  } else if (token && !address.IsLoopback()) {
    FERRY_ASSIGN_OR_RETURN(const std::string authority, AuthorityOfToken(*token));
    credentials = grpc::SslCredentials({.pem_root_certs = authority});
    arguments.SetSslTargetNameOverride(kDaemonTlsName);
  }
  return v1::Peer::NewStub(
      grpc::CreateCustomChannel("dns:///" + address.ToString(), credentials, arguments));
}

absl::StatusOr<v1::PeerResponse> AnswerOf(OpenCall& call, bool uses_token_keys) {
  // gRPC tells a certificate that it does not trust from a daemon that is down only in its text.
  if (uses_token_keys &&
      absl::StrContains(call.status.error_message(), "certificate verify failed")) {
    return absl::PermissionDeniedError("the daemon at " + call.address +
                                       " has no certificate of our token; give all daemons the "
                                       "same --token_file and --tls_ flags");
  }
  switch (call.status.error_code()) {
    case grpc::StatusCode::OK:
      FERRY_RETURN_IF_ERROR(FromProto(call.response.error()));
      return std::move(call.response);
    case grpc::StatusCode::PERMISSION_DENIED:
      return absl::PermissionDeniedError(
          "the daemon at " + call.address +
          " refuses our token; give all daemons the same --token_file");
    case grpc::StatusCode::DEADLINE_EXCEEDED:
      return absl::UnavailableError("it did not answer within " +
                                    absl::FormatDuration(call.timeout));
    default:
      return absl::UnavailableError("the connection failed (" + call.status.error_message() + ")");
  }
}

}  // namespace

struct GrpcPeerControl::State {
  void Run() {
    void* tag = nullptr;
    for (bool ok = false; queue.Next(&tag, &ok);) {
      const std::unique_ptr<OpenCall> call(static_cast<OpenCall*>(tag));
      {
        const MutexLock lock(mutex);
        open.erase(call.get());
        // A failed channel backs off, and would fail calls to a daemon that has since come back.
        const auto cached = stubs.find(call->address);
        if (!call->status.ok() && cached != stubs.end() && cached->second == call->stub) {
          stubs.erase(cached);
        }
      }
      call->reply(AnswerOf(*call, !tls));
    }
  }

  std::optional<std::string> token;
  std::optional<TlsKeys> tls;
  bool trusts_network = false;
  grpc::CompletionQueue queue;
  std::thread thread;

  Mutex mutex;
  std::map<std::string, std::shared_ptr<v1::Peer::Stub>> stubs ABSL_GUARDED_BY(mutex);
  std::set<OpenCall*> open ABSL_GUARDED_BY(mutex);
  bool stopped ABSL_GUARDED_BY(mutex) = false;
};

GrpcPeerControl::GrpcPeerControl(std::optional<std::string> token,
                                 const std::optional<TlsKeys>& tls, bool trusts_network)
    : state_(std::make_unique<State>()) {
  state_->token = std::move(token);
  state_->tls = tls;
  state_->trusts_network = trusts_network;
  state_->thread = std::thread(&State::Run, state_.get());
}

GrpcPeerControl::~GrpcPeerControl() { Stop(); }

void GrpcPeerControl::Call(const std::string& address, v1::PeerRequest request,
                           absl::Duration timeout, PeerReply reply) {
  const absl::StatusOr<HostPort> host_port = HostPort::Parse(address);
  if (!host_port.ok()) return reply(host_port.status());
  request.set_protocol_version(kPeerProtocolVersion);
  request.set_trusts_network(state_->trusts_network);

  MutexLock lock(state_->mutex);
  if (state_->stopped) {
    lock.unlock();
    return reply(absl::UnavailableError("this daemon is shutting down"));
  }
  std::shared_ptr<v1::Peer::Stub>& stub = state_->stubs[address];
  if (stub == nullptr) {
    const auto made = NewStub(*host_port, state_->token, state_->tls);
    if (!made.ok()) {
      lock.unlock();
      return reply(made.status());
    }
    stub = *made;
  }
  auto* call = new OpenCall{address, timeout, std::move(reply), stub};  // Run() deletes it.
  state_->open.insert(call);
  call->context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  if (state_->token) call->context.AddMetadata(kTokenKey, kTokenPrefix + *state_->token);
  stub->AsyncCall(&call->context, request, &state_->queue)
      ->Finish(&call->response, &call->status, call);
}

void GrpcPeerControl::Stop() {
  {
    const MutexLock lock(state_->mutex);
    if (std::exchange(state_->stopped, true)) return;
    for (OpenCall* call : state_->open) call->context.TryCancel();
    state_->queue.Shutdown();
  }
  state_->thread.join();
}

}  // namespace ferry::server
