#include "client/cpp/client.h"

#include <cstdlib>

#include "client/cpp/channel.h"
#include "core/address.h"
#include "core/secret.h"

namespace ferry {
namespace {

std::string FromEnvironment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

absl::StatusOr<internal::Channel> OpenChannel(ConnectOptions options) {
  if (options.address.empty()) options.address = FromEnvironment("FERRY_ADDRESS");
  if (options.address.empty()) options.address = "unix:" + DefaultSocketPath();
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
  FERRY_ASSIGN_OR_RETURN(internal::Channel channel, OpenChannel(options));
  return Client(std::make_shared<internal::Channel>(std::move(channel)));
}

absl::StatusOr<ReshapeMap> Client::PlanReshape(const Topology& source,
                                               const Topology& target) const {
  FERRY_ASSIGN_OR_RETURN(const v1::PlanReshapeResponse response,
                         channel_->PlanReshape(ReshapeRequest(source, target)));
  ReshapeMap map;
  for (const v1::PlanReshapeResponse::Target& entry : response.targets()) {
    if (map.empty() || entry.dp_rank() == std::ssize(map)) map.emplace_back();
    if (map.back().empty() || entry.tp_rank() == 0) map.back().emplace_back();
    map.back().back().emplace_back(entry.source_files().begin(), entry.source_files().end());
  }
  return map;
}

absl::StatusOr<bool> Client::CanReshape(const Topology& source, const Topology& target) const {
  FERRY_ASSIGN_OR_RETURN(const v1::CanReshapeResponse response,
                         channel_->CanReshape(ReshapeRequest(source, target)));
  return response.possible();
}

}  // namespace ferry
