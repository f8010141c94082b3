// Binds gRPC methods to plain functions, on a completion queue.
//
// A queue of our own and not gRPC's callback API, whose threads in gRPC 1.51 sleep for 100 ms
// after each idle second, which would delay the first call after a training step.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "core/status.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/async_unary_call.h"

namespace ferry::server {

// What runs when a gRPC operation completes. `ok` is gRPC's flag.
using Completion = absl::AnyInvocable<void(bool ok)>;
inline void* Tag(Completion completion) { return new Completion(std::move(completion)); }

// Also sets the trailer that lists the ranks at fault.
grpc::Status ToGrpcStatus(const absl::Status& status, grpc::ServerContext& context);

// Empty if the caller sent none.
absl::string_view MetadataValue(const grpc::ServerContext& context, absl::string_view key);

struct UnaryContext : grpc::ServerContext {
  // Requested when the call is over, which is before its reply if the caller has gone.
  std::stop_source over;
};

// Keeps the queue open. A call holds one until its last operation has completed, because gRPC
// aborts on an operation that starts after the queue has shut down.
using QueueHold = std::shared_ptr<void>;

class Router {
 public:
  // Calls must carry `token`, if there is one.
  Router(grpc::ServerBuilder& builder, std::optional<std::string> token);

  // Before the server starts: registers a generated service.
  template <typename Service>
  typename Service::AsyncService& AddService() {
    auto service = std::make_unique<typename Service::AsyncService>();
    auto& added = *service;
    builder_->RegisterService(&added);
    services_.push_back(std::move(service));
    return added;
  }

  // Before the server starts: serves a unary method with
  // `handler(const UnaryContext&, Request, Reply<Response>)`, which must not block.
  template <typename Service, typename Base, typename Request, typename Response, typename Handler>
  void AddUnary(Service& service,
                void (Base::*request_call)(grpc::ServerContext*, Request*,
                                           grpc::ServerAsyncResponseWriter<Response>*,
                                           grpc::CompletionQueue*, grpc::ServerCompletionQueue*,
                                           void*),
                Handler handler) {
    struct Call {
      UnaryContext context;
      Request request;
      grpc::ServerAsyncResponseWriter<Response> writer{&context};
    };
    AddMethod([this, &service, request_call, handler](grpc::ServerCompletionQueue* queue) {
      auto call = std::make_shared<Call>();
      void* over = Tag([call](bool) { call->context.over.request_stop(); });
      call->context.AsyncNotifyWhenDone(over);
      return Acceptance{
          .post =
              [&service, request_call, call, queue](void* tag) {
                (service.*request_call)(&call->context, &call->request, &call->writer, queue, queue,
                                        tag);
              },
          .serve =
              [this, handler, call](QueueHold hold) {
                Reply<Response> reply =
                    [call, hold = std::move(hold)](absl::StatusOr<Response> response) mutable {
                      void* release = Tag([call, hold = std::move(hold)](bool) {});
                      if (response.ok()) {
                        return call->writer.Finish(*response, grpc::Status::OK, release);
                      }
                      call->writer.FinishWithError(ToGrpcStatus(response.status(), call->context),
                                                   release);
                    };
                if (absl::Status admitted = Admit(call->context); !admitted.ok()) {
                  return reply(admitted);
                }
                handler(call->context, std::move(call->request), std::move(reply));
              },
          .tag_if_served = std::unique_ptr<Completion>(static_cast<Completion*>(over))};
    });
  }

  // The state of one call that has yet to arrive.
  struct Acceptance {
    absl::AnyInvocable<void(void* tag)> post;   // Asks gRPC for the call.
    absl::AnyInvocable<void(QueueHold)> serve;  // Runs when it has come.
    std::unique_ptr<Completion> tag_if_served;  // A tag that gRPC returns only if it does come.
  };
  using Method = std::function<Acceptance(grpc::ServerCompletionQueue*)>;

  // Before the server starts: serves a method of any shape. It must call Admit() itself.
  void AddMethod(Method method) { methods_.push_back(std::move(method)); }

  // PermissionDenied unless the call carries the token.
  absl::Status Admit(const grpc::ServerContext& context) const;

  // Once the server has started.
  void StartAccepting();

  // Runs completions until Stop(), and then until all calls have ended. Several threads may call
  // it.
  void Run();

  // Once the server has shut down.
  void Stop();

 private:
  void AcceptNext(const Method& method);

  grpc::ServerBuilder* builder_;  // Null once accepting.
  const std::optional<std::string> token_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::vector<std::unique_ptr<grpc::Service>> services_;
  std::vector<Method> methods_;

  std::mutex mutex_;
  QueueHold hold_;  // Null once stopped.
};

}  // namespace ferry::server
