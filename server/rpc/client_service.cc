#include "core/secret.h"
#include "core/wire.h"
#include "proto/clients.grpc.pb.h"
#include "proto/gpus.grpc.pb.h"
#include "proto/groups.grpc.pb.h"
#include "proto/ops.grpc.pb.h"
#include "proto/tasks.grpc.pb.h"
#include "proto/tensors.grpc.pb.h"
#include "proto/weights.grpc.pb.h"
#include "server/ops/invoke.h"
#include "server/ops/ops.h"
#include "server/rpc/call_table.h"
#include "server/rpc/router.h"
#include "server/rpc/services.h"
#include "server/rpc/submit_stream.h"

namespace ferry::server {
namespace {

absl::StatusOr<std::shared_ptr<Client>> FindClient(Node& node, const grpc::ServerContext& context) {
  return node.clients.Find(MetadataValue(context, kClientKey));
}

absl::StatusOr<v1::ConnectResponse> Connect(Node& node, const v1::ConnectRequest& request) {
  ClientOptions options = {.name_space = request.namespace_(),
                           .end_with_stream = request.end_with_stream()};
  if (request.has_idle_limit()) {
    FERRY_ASSIGN_OR_RETURN(options.idle_limit, FromProto(request.idle_limit()));
  }
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Client> client, node.clients.Connect(options));
  v1::ConnectResponse response;
  response.set_secret(client->secret());
  *response.mutable_idle_limit() = ToProto(options.idle_limit);
  return response;
}

// Keeps a client from counting as idle while a call of its waits, unless the caller has gone.
class WaitingCall {
 public:
  WaitingCall(const std::shared_ptr<Client>& client, const std::stop_token& over)
      : client_(client), active_(client->KeepActive()), on_over_(over, [this] { Release(); }) {}
  ~WaitingCall() { client_->Touch(); }

 private:
  void Release() {
    client_->Touch();
    active_.reset();
  }

  const std::shared_ptr<Client> client_;
  std::shared_ptr<void> active_;
  std::stop_callback<std::function<void()>> on_over_;
};

// A unary handler for one of the functions in ops.h.
template <typename Function>
auto ForClient(Node& node, Function* function) {
  return [&node, function]<typename Response>(const UnaryContext& context, auto request,
                                              Reply<Response> reply) {
    const absl::StatusOr<std::shared_ptr<Client>> client = FindClient(node, context);
    if (!client.ok()) return reply(client.status());
    const Caller caller = {node, *client, context.over.get_token()};
    Invoke(function, caller, request,
           Reply<Response>([waiting = std::make_unique<WaitingCall>(caller.client, caller.hung_up),
                            reply = std::move(reply)](absl::StatusOr<Response> response) mutable {
             reply(std::move(response));
           }));
  };
}

void AddSubmit(Router& router, v1::Clients::AsyncService& service, Node& node) {
  router.AddMethod([&router, &service, &node](grpc::ServerCompletionQueue* queue) {
    const auto call = std::make_shared<SubmitStream>(node);
    return Router::Acceptance{
        .post =
            [&service, call, queue](void* tag) {
              service.RequestSubmit(&call->context(), &call->stream(), queue, queue, tag);
            },
        .serve =
            [&router, &node, call](QueueHold hold) {
              const absl::Status admitted = router.Admit(call->context());
              call->Serve(admitted.ok() ? FindClient(node, call->context()) : admitted,
                          std::move(hold));
            }};
  });
}

}  // namespace

void AddClientServices(Router& router, Node& node) {
  const std::tuple services = std::tie(
      router.AddService<v1::Clients>(), router.AddService<v1::Tensors>(),
      router.AddService<v1::Tasks>(), router.AddService<v1::Ops>(), router.AddService<v1::Groups>(),
      router.AddService<v1::Gpus>(), router.AddService<v1::Weights>());

  auto& clients = std::get<v1::Clients::AsyncService&>(services);
  router.AddUnary(clients, &v1::Clients::AsyncService::RequestConnect,
                  [&node](const grpc::ServerContext&, const v1::ConnectRequest& request,
                          Reply<v1::ConnectResponse> reply) { reply(Connect(node, request)); });
  AddSubmit(router, clients, node);

#define FERRY_ADD_UNARY(service, method, field)                   \
  router.AddUnary(std::get<v1::service::AsyncService&>(services), \
                  &v1::service::AsyncService::Request##method, ForClient(node, ops::method));
  FERRY_CLIENT_CALLS(FERRY_ADD_UNARY)
#undef FERRY_ADD_UNARY
}

}  // namespace ferry::server
