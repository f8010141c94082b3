// Internal: the ordered transport for a client's calls: a gRPC stream, or a shared-memory ring.
#pragma once

#include <chrono>

#include "absl/functional/function_ref.h"
#include "core/status.h"
#include "proto/clients.pb.h"

namespace ferry::internal {

// How long a daemon may be silent before it counts as frozen.
inline constexpr std::chrono::milliseconds kSilenceLimit = std::chrono::seconds(30);

// One thread may write while others read.
class CallStream {
 public:
  // Called by one thread at a time.
  using Deliver = absl::FunctionRef<void(v1::SubmitResponse&)>;

  virtual ~CallStream() = default;

  // Blocks, and returns false once the stream has ended.
  virtual bool Write(const v1::SubmitRequest& request) = 0;

  // Blocks until the stream ends.
  virtual void ReadAll(Deliver deliver) = 0;

  // For a thread that is about to sleep until `done`: reads for a moment in ReadAll()'s place,
  // which saves two wake-ups if the answer comes soon.
  virtual void ReadBriefly(Deliver /*deliver*/, absl::FunctionRef<bool()> /*done*/) {}

  virtual void CloseWrites() = 0;

  // Makes ReadAll and Write return. Any thread may call it.
  virtual void Cancel() = 0;

  // After ReadAll has returned, and with no Write in progress: why the stream ended.
  virtual std::string Finish() = 0;
};

}  // namespace ferry::internal
