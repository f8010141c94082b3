#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/os/tls.h"
#include "server/cluster/peer_control.h"

namespace ferry::server {

class GrpcPeerControl : public PeerControl {
 public:
  // With `tls` but no CA, trusts the certificates of this daemon's own chain. With no `tls`, trusts
  // the token's authority, and needs no TLS on loopback.
  GrpcPeerControl(std::optional<std::string> token, const std::optional<TlsKeys>& tls,
                  bool trusts_network);
  ~GrpcPeerControl() override;

  void Call(const std::string& address, v1::PeerRequest request, absl::Duration timeout,
            PeerReply reply) override;

  // Fails the open calls, and all later ones. When it returns, their replies have run.
  void Stop();

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

}  // namespace ferry::server
