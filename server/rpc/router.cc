#include "server/rpc/router.h"

#include "absl/strings/str_cat.h"
#include "grpcpp/impl/service_type.h"
#include "grpcpp/server_builder.h"

namespace ferry::server {

// What the code generator would write, for methods that are all streams of bytes.
class Router::Service : public grpc::Service {
 public:
  int Add(const char* path) {
    AddMethod(new grpc::internal::RpcServiceMethod(path, grpc::internal::RpcMethod::BIDI_STREAMING,
                                                   nullptr));
    MarkMethodAsync(count_);
    return count_++;
  }

  void Request(int index, IncomingCall& call, void* tag) {
    RequestAsyncBidiStreaming(index, &call.context, &call.stream, call.queue.get(),
                              call.queue.get(), tag);
  }

 private:
  int count_ = 0;
};

Router::Router(grpc::ServerBuilder& builder, Gatekeeper gatekeeper, Budget& overhead)
    : builder_(&builder),
      gatekeeper_(std::move(gatekeeper)),
      overhead_(overhead),
      queue_(builder.AddCompletionQueue()),
      open_queue_(queue_.get(), [](grpc::ServerCompletionQueue* queue) { queue->Shutdown(); }) {}

Router::~Router() = default;

void Router::AddStream(const Method& method, StreamHandler handler) {
  const std::string& name = method.service()->full_name();
  std::unique_ptr<Service>& service = services_[name];
  if (service == nullptr) builder_->RegisterService((service = std::make_unique<Service>()).get());
  routes_.push_back(
      {absl::StrCat("/", name, "/", method.name()), std::move(handler), service.get()});
  routes_.back().index = service->Add(routes_.back().path.c_str());
}

void Router::AddUnary(const Method& method, UnaryHandler handler) {
  const Message* const prototype =
      google::protobuf::MessageFactory::generated_factory()->GetPrototype(method.input_type());
  AddStream(method, [prototype, handler = std::move(handler)](const CallPtr& call) {
    call->stream.Read(&call->received, Tag([prototype, &handler, call](bool ok) {
      if (!ok) return call->Finish(InvalidArgument("the call has no request; send one"));
      const std::unique_ptr<Message> request(prototype->New());
      absl::StatusOr<std::shared_ptr<void>> share = call->Parse(*request, nullptr);
      call->received.Clear();
      share.ok() ? handler(call, *request, *std::move(share)) : call->Finish(share.status());
    }));
  });
}

void Router::StartAccepting() {
  builder_ = nullptr;
  for (const Route& route : routes_) AcceptNext(route);
}

void Router::AcceptNext(const Route& route) {
  const MutexLock lock(mutex_);
  if (open_queue_ == nullptr) return;
  const auto call = std::make_shared<IncomingCall>(overhead_, open_queue_);
  // gRPC returns this tag only if the call does come.
  auto over = std::make_unique<Completion>([call](bool) { call->over.request_stop(); });
  call->context.AsyncNotifyWhenDone(over.get());
  route.service->Request(
      route.index, *call, Tag([this, &route, call, over = std::move(over)](bool ok) mutable {
        if (!ok) return;  // The server is shutting down.
        std::ignore = over.release();
        AcceptNext(route);
        const absl::Status refusal = gatekeeper_.Admit(call->context, route.path);
        refusal.ok() ? route.handler(call) : call->Finish(refusal);
      }));
}

void Router::Run() {
  void* tag = nullptr;
  bool ok = false;
  while (queue_->Next(&tag, &ok)) {
    const std::unique_ptr<Completion> completion(static_cast<Completion*>(tag));
    (*completion)(ok);
  }
}

void Router::Stop() {
  const MutexLock lock(mutex_);
  open_queue_ = nullptr;
}

}  // namespace ferry::server
