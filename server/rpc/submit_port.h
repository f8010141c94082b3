#pragma once

#include <memory>
#include <optional>

#include "absl/functional/any_invocable.h"
#include "core/status.h"
#include "proto/clients.pb.h"
#include "server/memory/budget.h"

namespace ferry::server {

// What carries a stream of calls: gRPC, or a ring. No method calls back before it has returned.
class SubmitPort {
 public:
  // What a request takes of the daemon's memory, for as long as this lives. It may be null.
  using Share = std::shared_ptr<void>;

  virtual ~SubmitPort() = default;

  // A large request counts against `own`. OutOfRange once the client has sent its last.
  virtual void Read(v1::SubmitRequest& request, const std::shared_ptr<Budget>& own,
                    Reply<Share> on_read) = 0;

  // Yields the thread to other clients, and then calls `resume`. Not while a Read() is pending.
  virtual void GiveWay(absl::AnyInvocable<void()> resume) = 0;

  // Returns whether `response` was sent, if that is known at once. Otherwise `on_written` reports
  // it later, and no other Write() may come until then.
  virtual std::optional<bool> Write(const v1::SubmitResponse& response,
                                    absl::AnyInvocable<void(bool)> on_written) = 0;

  // Ends the stream. Call it once, and not while a Write() is pending.
  virtual void Finish(const absl::Status& status) = 0;
};

}  // namespace ferry::server
