#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "core/mutex.h"
#include "proto/node.pb.h"
#include "server/runtime/ids.h"
#include "server/telemetry/op_label.h"

namespace ferry::server {

// The name that the Python client gives such an error, as in "PeerLost".
absl::string_view ErrorName(absl::StatusCode code);

// The ops that have not ended, and a ring of the last ones that have. Any thread may use it.
class OpLog {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr int kRingSize = 8192;

  struct Record {
    absl::string_view name;  // Must have static lifetime.
    ClientId client_id = {};
    std::array<char, 64> subject = {};
    OpLabel label;  // Its subject is empty; see `subject`.
    int64_t bytes = 0;
    std::optional<Clock::time_point> accepted, started, ended;
    absl::StatusCode outcome = absl::StatusCode::kOk;
  };
  using Handle = std::list<Record>::iterator;

  // Call before any op. `observer` is called for each op that ends, on any thread.
  void Observe(std::function<void(const Record&)> observer) { observer_ = std::move(observer); }

  // Each handle must be closed once.
  Handle Open(absl::string_view name, ClientId client_id, const OpLabel& label, int64_t bytes);
  void Start(Handle handle);
  void Close(Handle handle, const absl::Status& outcome);

  // Sets the numbers of running and of queued ops.
  void Describe(v1::NodeStatus& status);
  v1::Trace Trace();

  // Returns now if an op not named in `ignored` is open, and otherwise when a started op last
  // ended.
  Clock::time_point LastBusy(std::initializer_list<absl::string_view> ignored);

 private:
  std::function<void(const Record&)> observer_;

  Mutex mutex_;
  std::list<Record> open_ ABSL_GUARDED_BY(mutex_);
  std::vector<Record> ring_ ABSL_GUARDED_BY(mutex_){kRingSize};
  uint64_t ended_count_ ABSL_GUARDED_BY(mutex_) = 0;
  Clock::time_point last_end_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
