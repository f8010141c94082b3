#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "core/mutex.h"
#include "proto/clients.pb.h"
#include "server/node.h"
#include "server/rpc/submit_port.h"

namespace ferry::server {

// One stream of a client's calls. It reads them in order, and writes results in batches as they
// come. It stops reading while results pile up, and gives way to others in a long batch, so a
// client that floods or never reads slows only itself. Pending operations of the port, and
// unanswered calls, keep it alive.
class SubmitStream : public std::enable_shared_from_this<SubmitStream> {
 public:
  SubmitStream(Node& node, std::shared_ptr<Client> client, std::shared_ptr<SubmitPort> port)
      : node_(node), client_(std::move(client)), port_(std::move(port)) {}

  void Serve();

 private:
  void DispatchCalls();
  void OnRead(absl::StatusOr<SubmitPort::Share> share);
  void HangUp(uint64_t call_id);
  void OnResult(v1::Result result);
  void OnWritten(bool ok);
  void Close(absl::Status status);
  void WriteOrFinish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndWrite(bool ok) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Node& node_;
  const std::shared_ptr<Client> client_;
  const std::shared_ptr<SubmitPort> port_;
  std::shared_ptr<void> quota_;
  uint64_t end_hook_ = 0;

  // Used by one thread at a time: the one that is dispatching.
  v1::SubmitRequest request_;
  std::shared_ptr<void> request_share_;
  int next_call_ = 0;

  Mutex mutex_;
  // Unsent results. They count against the client's budget, which all of its streams share.
  std::deque<std::pair<v1::Result, Budget::Charge>> outbox_ ABSL_GUARDED_BY(mutex_);
  std::vector<Budget::Charge> being_written_ ABSL_GUARDED_BY(mutex_);
  int64_t outbox_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t unanswered_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, std::stop_source> hang_ups_ ABSL_GUARDED_BY(mutex_);  // By unanswered call.
  bool paused_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  bool broken_ ABSL_GUARDED_BY(mutex_) = false;
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> closing_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
