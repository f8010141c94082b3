#include "absl/strings/strip.h"
#include "core/os/secret.h"
#include "core/version.h"
#include "core/wire.h"
#include "server/rpc/call_table.h"
#include "server/rpc/grpc_port.h"
#include "server/rpc/router.h"
#include "server/rpc/services.h"
#include "server/rpc/submit_stream.h"

namespace ferry::server {
namespace {

using google::protobuf::FieldDescriptor;

absl::StatusOr<std::shared_ptr<Client>> FindClient(Node& node, const IncomingCall& call) {
  return node.clients.Find(MetadataValue(call.context, kClientKey));
}

absl::StatusOr<v1::ConnectResponse> Connect(Node& node, const v1::ConnectRequest& request) {
  if (node.is_draining && !request.even_if_draining()) return DrainingError();
  ClientOptions options = {.name_space = request.namespace_(),
                           .end_with_stream = request.end_with_stream()};
  if (request.has_idle_limit()) {
    FERRY_ASSIGN_OR_RETURN(options.idle_limit, FromProto(request.idle_limit()));
  }
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Client> client, node.clients.Connect(options));
  v1::ConnectResponse response;
  response.set_secret(client->secret());
  response.set_revision(kRevision);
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

// Serves a unary method as the Call that has its request in `field`.
Router::UnaryHandler AsCall(Node& node, const FieldDescriptor* field) {
  const FieldDescriptor* const answer = v1::Result::descriptor()->FindFieldByName(field->name());
  return [&node, field, answer](const Router::CallPtr& incoming, Message& request,
                                std::shared_ptr<void> share) {
    const absl::StatusOr<std::shared_ptr<Client>> client = FindClient(node, *incoming);
    if (!client.ok()) return incoming->Finish(client.status());
    v1::Call call;
    request.GetReflection()->Swap(&request, call.GetReflection()->MutableMessage(&call, field));
    const Caller caller = {node, *client, incoming->over.get_token()};
    Dispatch(caller, call,
             [incoming, answer, share, budget = caller.client->transfer_budget(),
              waiting = std::make_unique<WaitingCall>(caller.client, caller.hung_up)](
                 const v1::Result& result) {
               if (result.has_error()) return incoming->Finish(FromProto(result.error()));
               incoming->Finish(result.GetReflection()->GetMessage(result, answer), budget);
             });
  };
}

const Router::Method& MethodOf(const FieldDescriptor& field) {
  const google::protobuf::ServiceDescriptor& service = *field.message_type()->file()->service(0);
  return *service.FindMethodByName(
      std::string(absl::StripSuffix(field.message_type()->name(), "Request")));
}

}  // namespace

void AddClientServices(Router& router, Node& node) {
  router.AddUnary<v1::ConnectRequest, v1::ConnectResponse>(
      "ferry.v1.Clients.Connect",
      [&node](const v1::ConnectRequest& request, const auto&, Reply<v1::ConnectResponse> reply) {
        reply(Connect(node, request));
      });
  const google::protobuf::Descriptor& calls = *v1::Call::descriptor();
  router.AddStream(*calls.file()->service(0)->FindMethodByName("Submit"),
                   [&node](const Router::CallPtr& call) {
                     const absl::StatusOr<std::shared_ptr<Client>> client = FindClient(node, *call);
                     if (!client.ok()) return call->Finish(client.status());
                     std::make_shared<SubmitStream>(node, *client, NewGrpcPort(call))->Serve();
                   });
  const google::protobuf::OneofDescriptor& requests = *calls.FindOneofByName("request");
  for (int i = 0; i < requests.field_count(); ++i) {
    router.AddUnary(MethodOf(*requests.field(i)), AsCall(node, requests.field(i)));
  }
}

}  // namespace ferry::server
