// Internal: the gRPC channel to one daemon, with gRPC's headers kept out of sight.
#pragma once

#include <memory>
#include <string>

#include "client/cpp/internal/rpc/call_stream.h"
#include "client/cpp/internal/rpc/interrupter.h"
#include "core/os/tls.h"
#include "core/status.h"
#include "proto/clients.pb.h"
#include "proto/node.pb.h"
#include "proto/planner.pb.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace ferry::internal {

// Safe to use from several threads.
class Channel {
 public:
  // `address` is unix:PATH or HOST:PORT. Nothing is sent until the first call.
  static absl::StatusOr<Channel> Open(const std::string& address, const std::string& token,
                                      const TlsFiles& tls, Interrupter interrupter);

  const std::string& address() const { return address_; }
  const Interrupter& interrupter() const { return interrupter_; }

  // Empty unless the daemon is on this node.
  const std::string& socket_path() const { return socket_path_; }

  absl::StatusOr<v1::PlanReshapeResponse> PlanReshape(const v1::ReshapeRequest& request) const;
  absl::StatusOr<v1::CanReshapeResponse> CanReshape(const v1::ReshapeRequest& request) const;

  absl::StatusOr<v1::PlanTransferResponse> PlanTransfer(
      const v1::PlanTransferRequest& request) const;

  absl::StatusOr<v1::NodeStatus> GetStatus(const v1::GetStatusRequest& request) const;
  absl::StatusOr<v1::Trace> GetTrace(const v1::GetTraceRequest& request) const;
  absl::StatusOr<v1::Diagnosis> Diagnose() const;
  absl::StatusOr<v1::ConnectResponse> Connect(const v1::ConnectRequest& request) const;
  std::unique_ptr<CallStream> Submit(const std::string& client_secret) const;

 private:
  Channel() = default;

  // `start` is a stub's Async method.
  template <typename Stub, typename Response, typename Start, typename Request>
  absl::StatusOr<Response> Unary(Start start, const Request& request) const;

  std::string address_;
  std::string socket_path_;
  std::string token_;
  bool uses_token_keys_ = false;  // If it uses TLS at all.
  Interrupter interrupter_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace ferry::internal
