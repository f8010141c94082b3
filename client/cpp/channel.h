// Internal: the gRPC channel to one daemon, with gRPC's headers kept out of sight.
#pragma once

#include <memory>
#include <string>

#include "core/status.h"
#include "proto/planner.pb.h"

namespace grpc {
class Channel;
class ClientContext;
class Status;
}  // namespace grpc

namespace ferry::internal {

// Safe to use from several threads.
class Channel {
 public:
  // `address` is unix:PATH or HOST:PORT. Nothing is sent until the first call.
  static absl::StatusOr<Channel> Open(const std::string& address, const std::string& token);

  // Empty unless the daemon is on this node.
  const std::string& socket_path() const { return socket_path_; }

  absl::StatusOr<v1::PlanReshapeResponse> PlanReshape(const v1::ReshapeRequest& request) const;
  absl::StatusOr<v1::CanReshapeResponse> CanReshape(const v1::ReshapeRequest& request) const;

 private:
  Channel() = default;

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Unary(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                              Response*),
                                 const Request& request) const;
  void AddToken(grpc::ClientContext& context) const;

  std::string address_;
  std::string socket_path_;
  std::string token_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace ferry::internal
