#include "server/telemetry/op_log.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/text.h"
#include "server/runtime/log.h"

namespace ferry::server {

absl::string_view ErrorName(absl::StatusCode code) {
  using enum absl::StatusCode;
  // clang-format off
  switch (code) {
    case kOk: return "";
    case kAborted: return "PeerLost";
    case kAlreadyExists: return "AlreadyExists";
    case kCancelled: return "Cancelled";
    case kDataLoss: return "DataLoss";
    case kDeadlineExceeded: return "Timeout";
    case kFailedPrecondition: return "Mismatch";
    case kInvalidArgument: return "InvalidArgument";
    case kNotFound: return "NotFound";
    case kPermissionDenied: return "PermissionDenied";
    case kResourceExhausted: return "OutOfMemory";
    case kUnavailable: return "Unavailable";
    default: return "Error";
  }
  // clang-format on
}

OpLog::Handle OpLog::Open(absl::string_view name, ClientId client_id, const OpLabel& label,
                          int64_t bytes) {
  Record record = {.name = name, .client_id = client_id, .label = label, .bytes = bytes};
  const absl::string_view subject = std::exchange(record.label.subject, {});
  if (subject.copy(record.subject.data(), record.subject.size() - 1) < subject.size()) {
    std::fill_n(record.subject.end() - 4, 3, '.');
  }
  record.accepted = Clock::now();
  const MutexLock lock(mutex_);
  return open_.insert(open_.end(), record);
}

void OpLog::Start(Handle handle) {
  const MutexLock lock(mutex_);
  handle->started = Clock::now();
}

void OpLog::Close(Handle handle, const absl::Status& outcome) {
  MutexLock lock(mutex_);
  Record record = *handle;
  open_.erase(handle);
  record.ended = Clock::now();
  if (record.started) last_end_ = *record.ended;
  record.outcome = outcome.code();
  ring_[ended_count_++ % kRingSize] = record;
  lock.unlock();

  if (observer_) observer_(record);
  if (outcome.ok() || !IsLogged(Severity::kDebug)) return;
  Log(Severity::kDebug, absl::StrCat(record.name, " failed: ", outcome.message()),
      {{"event", "op_failed"}, {"op", record.name}, {"error", ErrorName(record.outcome)}});
}

void OpLog::Describe(v1::NodeStatus& status) {
  const MutexLock lock(mutex_);
  const auto queued = std::ranges::count_if(open_, [](const Record& op) { return !op.started; });
  status.set_queued_op_count(queued);
  status.set_running_op_count(std::ssize(open_) - queued);
}

v1::Trace OpLog::Trace() {
  MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  v1::Trace trace;
  trace.set_now_ns(absl::GetCurrentTimeNanos());
  std::vector<Record> records = ring_;
  // If too many ops are open, keep the oldest, since they block the others.
  std::copy_n(open_.begin(), std::min<size_t>(open_.size(), kRingSize),
              std::back_inserter(records));
  lock.unlock();

  const auto since_1970 = [&](std::optional<Clock::time_point> time) {
    return time ? trace.now_ns() - std::chrono::nanoseconds(now - *time).count() : 0;
  };
  std::erase_if(records, [](const Record& record) { return !record.accepted; });
  std::ranges::sort(records, {}, &Record::accepted);
  for (const Record& record : records) {
    v1::Trace::Op& op = *trace.add_ops();
    op.set_name(std::string(record.name));
    op.set_client_id(Raw(record.client_id));
    op.set_subject(Printable(record.subject.data(), 4 * record.subject.size()));
    if (record.label.rank >= 0) op.set_rank(record.label.rank);
    op.set_epoch_id(Raw(record.label.epoch_id));
    if (record.label.sequence) op.set_sequence(*record.label.sequence);
    op.set_size_bytes(record.bytes);
    op.set_accepted_ns(since_1970(record.accepted));
    op.set_started_ns(since_1970(record.started));
    op.set_ended_ns(since_1970(record.ended));
    op.set_error(std::string(ErrorName(record.outcome)));
  }
  return trace;
}

OpLog::Clock::time_point OpLog::LastBusy(std::initializer_list<absl::string_view> ignored) {
  const auto counts = [&](const Record& op) { return std::ranges::count(ignored, op.name) == 0; };
  const MutexLock lock(mutex_);
  return std::ranges::any_of(open_, counts) ? Clock::now() : last_end_;
}

}  // namespace ferry::server
