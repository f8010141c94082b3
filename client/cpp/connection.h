// Internal: one client's calls, pipelined over one stream.
#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/time/time.h"
#include "client/cpp/arena_mapper.h"
#include "client/cpp/channel.h"
#include "core/status.h"

namespace ferry::internal {

using PendingResult = std::future<absl::StatusOr<v1::Result>>;

// The daemon accepts calls in the order in which they are made. Safe to use from several threads.
class Connection {
 public:
  static absl::StatusOr<std::shared_ptr<Connection>> Open(Channel channel,
                                                          const v1::ConnectRequest& request);
  ~Connection() { Close(); }

  // An error in a forked child, which has neither gRPC's threads nor ours.
  absl::Status CheckProcess() const;

  const Channel& channel() const { return channel_; }

  // Null if the daemon is remote.
  ArenaMapper* mapper() const { return mapper_.get(); }

  absl::StatusOr<v1::Result> Call(v1::Call call) { return Start(std::move(call)).get(); }
  PendingResult Start(v1::Call call);

  // For a call whose result does not matter.
  void Post(v1::Call call);

  // Whether the daemon may be at work for this client; an error once the connection has ended.
  absl::StatusOr<bool> IsBusy();

  // Ends the client. Calls in progress fail.
  void Close();

 private:
  Connection(Channel channel, std::unique_ptr<ArenaMapper> mapper, const std::string& secret);

  void Write(v1::Call call);
  void ReadResults();
  void RenewEvery(absl::Duration period);

  const pid_t process_ = getpid();
  const Channel channel_;
  const std::unique_ptr<ArenaMapper> mapper_;
  const std::unique_ptr<CallStream> stream_;

  std::mutex write_mutex_;
  bool writable_ = true;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<uint64_t, std::promise<absl::StatusOr<v1::Result>>> pending_;
  uint64_t call_count_ = 0;
  absl::Status ended_;
  bool stream_finished_ = false;

  std::once_flag close_once_;
  std::thread reader_;
  std::thread renewer_;
};

}  // namespace ferry::internal
