#pragma once

#include <functional>
#include <list>
#include <map>

#include "core/limits.h"
#include "core/mutex.h"
#include "server/rpc/gatekeeper.h"
#include "server/rpc/incoming_call.h"

namespace grpc {
class ServerBuilder;
}

namespace ferry::server {

// Binds gRPC methods to plain functions, on a completion queue.
//
// A queue of our own and not gRPC's callback API, whose threads in gRPC 1.51 sleep for 100 ms
// after each idle second, which would delay the first call after a training step.
class Router {
 public:
  using Method = google::protobuf::MethodDescriptor;
  using CallPtr = std::shared_ptr<IncomingCall>;
  // Handlers get only admitted calls, must not block, and must see to it that the call finishes.
  using StreamHandler = std::function<void(CallPtr)>;
  // `share` is what the request takes of the daemon's memory. Hold it until the call finishes.
  using UnaryHandler = std::function<void(CallPtr, Message& request, std::shared_ptr<void> share)>;

  Router(grpc::ServerBuilder& builder, Gatekeeper gatekeeper, Budget& overhead);
  ~Router();

  // Add all methods before the server starts.
  void AddStream(const Method& method, StreamHandler handler);
  void AddUnary(const Method& method, UnaryHandler handler);
  template <typename Request, typename Response>
  void AddUnary(const char* full_name,
                std::function<void(Request, std::stop_token hung_up, Reply<Response>)> handler) {
    const auto unsent =
        std::make_shared<Budget>(2 * kMaxMessageBytes, "this method's answers", "ask again later");
    AddUnary(*Request::descriptor()->file()->pool()->FindMethodByName(full_name),
             [handler, unsent](CallPtr call, Message& request, std::shared_ptr<void> share) {
               handler(std::move(static_cast<Request&>(request)), call->over.get_token(),
                       [call, share, unsent](const absl::StatusOr<Response>& response) {
                         response.ok() ? call->Finish(*response, unsent)
                                       : call->Finish(response.status());
                       });
             });
  }

  // Once the server has started.
  void StartAccepting();

  // Runs completions until Stop(), and then until all calls have ended. Several threads may call
  // it.
  void Run();

  // Once the server has shut down.
  void Stop();

 private:
  class Service;
  struct Route {
    std::string path;
    StreamHandler handler;
    Service* service = nullptr;
    int index = 0;
  };

  void AcceptNext(const Route& route);

  grpc::ServerBuilder* builder_;  // Null once accepting.
  const Gatekeeper gatekeeper_;
  Budget& overhead_;
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::list<Route> routes_;
  std::map<std::string, std::unique_ptr<Service>> services_;

  Mutex mutex_;
  // Null once stopped.
  std::shared_ptr<grpc::ServerCompletionQueue> open_queue_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
