#pragma once

#include <memory>
#include <stop_token>

#include "absl/functional/any_invocable.h"
#include "core/status.h"
#include "google/protobuf/message.h"
#include "grpcpp/impl/codegen/proto_utils.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/async_stream.h"
#include "server/memory/budget.h"

namespace ferry::server {

using Message = google::protobuf::Message;

// What runs when a gRPC operation completes. `ok` is gRPC's flag.
using Completion = absl::AnyInvocable<void(bool ok)>;
inline void* Tag(Completion completion) { return new Completion(std::move(completion)); }

// A call of any method. All are served as streams of bytes, so that nothing is read before the
// caller has been admitted, or parsed before it is known to fit in memory.
struct IncomingCall : std::enable_shared_from_this<IncomingCall> {
  IncomingCall(Budget& overhead_budget, std::shared_ptr<grpc::ServerCompletionQueue> open_queue)
      : overhead(overhead_budget), queue(std::move(open_queue)) {}

  // Parses `received`. A large message counts against `own`, the caller's budget, or if that is
  // null or too small, against `overhead`, for as long as the result lives.
  absl::StatusOr<std::shared_ptr<void>> Parse(Message& request, const std::shared_ptr<Budget>& own);

  // Ends the call with its one response, which counts against `own` until it has been sent.
  void Finish(const Message& response, const std::shared_ptr<Budget>& own);

  // Ends the call with no response. An error also sets the trailer that lists the ranks at fault.
  void Finish(const absl::Status& status);

  Budget& overhead;
  // Keeps the queue open, because gRPC aborts on an operation that starts after it has shut down.
  const std::shared_ptr<grpc::ServerCompletionQueue> queue;
  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<Message, grpc::ByteBuffer> stream{&context};
  grpc::ByteBuffer received;
  // Requested when the call is over, which is before its reply if the caller has gone.
  std::stop_source over;
};

}  // namespace ferry::server
