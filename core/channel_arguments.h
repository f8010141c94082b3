#pragma once

#include "core/limits.h"
#include "grpcpp/support/channel_arguments.h"

namespace ferry {

// For every gRPC channel, whether to a daemon or to etcd.
inline grpc::ChannelArguments CommonChannelArguments() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // A shared connection would pass one channel's failure, and its back-off, on to the next.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  return arguments;
}

}  // namespace ferry
