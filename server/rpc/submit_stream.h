#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "grpcpp/impl/codegen/proto_utils.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/async_stream.h"
#include "proto/clients.pb.h"
#include "server/ops/node.h"
#include "server/rpc/router.h"

namespace ferry::server {

// One Clients.Submit call. It reads calls in order, and writes results in batches as they come. It
// stops reading while results pile up, so a client that never reads slows only itself. Pending gRPC
// operations and unanswered calls keep it alive.
class SubmitStream : public std::enable_shared_from_this<SubmitStream> {
 public:
  using Stream = grpc::ServerAsyncReaderWriter<v1::SubmitResponse, v1::SubmitRequest>;

  explicit SubmitStream(Node& node) : node_(node) {}

  grpc::ServerContext& context() { return context_; }
  Stream& stream() { return stream_; }

  // Once the call has arrived: serves the client, or ends the call with the error.
  void Serve(absl::StatusOr<std::shared_ptr<Client>> client, QueueHold hold);

 private:
  void DispatchCalls();
  void OnRead(bool ok);
  void HangUp(uint64_t call_id);
  void OnResult(v1::Result result);
  void OnWritten(bool ok);
  void Close(absl::Status status);
  void WriteOrFinish();  // Needs the lock.

  Node& node_;
  grpc::ServerContext context_;
  Stream stream_{&context_};
  std::shared_ptr<Client> client_;
  uint64_t end_hook_ = 0;
  QueueHold hold_;

  // Used by one thread at a time: the one that is dispatching.
  v1::SubmitRequest request_;
  int next_call_ = 0;

  std::mutex mutex_;
  std::deque<v1::Result> outbox_;
  int64_t outbox_bytes_ = 0;
  int64_t unanswered_ = 0;
  std::map<uint64_t, std::stop_source> hang_ups_;  // By unanswered call.
  bool paused_ = false;
  bool writing_ = false;
  bool broken_ = false;
  bool finished_ = false;
  std::optional<absl::Status> closing_;
};

}  // namespace ferry::server
