// Errors. Each kind that users tell apart has one status code:
//
//   InvalidArgument  kInvalidArgument      NotFound          kNotFound
//   Mismatch         kFailedPrecondition   AlreadyExists     kAlreadyExists
//   PeerLost         kAborted              Unavailable       kUnavailable
//   Timeout          kDeadlineExceeded     PermissionDenied  kPermissionDenied
//   OutOfMemory      kResourceExhausted    DataLoss          kDataLoss
#pragma once

#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/types/span.h"

namespace ferry {

// The end of asynchronous work. Called exactly once, on any thread, perhaps before the call that
// took it has returned.
using Done = absl::AnyInvocable<void(absl::Status)>;
template <typename T>
using Reply = absl::AnyInvocable<void(absl::StatusOr<T>)>;

template <typename... Args>
absl::Status InvalidArgument(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

absl::Status MismatchError(absl::string_view message, absl::Span<const int> ranks);
absl::Status PeerLostError(absl::string_view message, absl::Span<const int> ranks);
absl::Status TimeoutError(absl::string_view message, absl::Span<const int> ranks);

absl::Status WithRanksAtFault(absl::Status status, absl::Span<const int> ranks);

// The ranks that a Mismatch, PeerLost or Timeout blames; empty if it blames none.
std::vector<int> RanksAtFault(const absl::Status& status);

// For code that must tell apart errors of one status code, and so must not read their messages. The
// numbers are those of ferry.v1.Error.Reason.
enum class Reason { kNone = 0, kShardGone = 1, kGpuFull = 2 };

absl::Status WithReason(absl::Status status, Reason reason);
Reason ReasonOf(const absl::Status& status);

// Puts "context: " before the message, and keeps the ranks and the reason. OK stays OK.
absl::Status Annotate(const absl::Status& status, absl::string_view context);

// For a write to a tensor that several clients share.
absl::Status ReadOnlyError();

// For an op that works within one device.
absl::Status DevicesDifferError(absl::string_view source, absl::string_view destination);

// The current errno as "what: its text".
absl::Status ErrnoError(absl::string_view what);

}  // namespace ferry

#define FERRY_RETURN_IF_ERROR(expression)                               \
  do {                                                                  \
    if (absl::Status ferry_status = (expression); !ferry_status.ok()) { \
      return ferry_status;                                              \
    }                                                                   \
  } while (false)

#define FERRY_CONCAT_INNER(a, b) a##b
#define FERRY_CONCAT(a, b) FERRY_CONCAT_INNER(a, b)

#define FERRY_ASSIGN_OR_RETURN(target, ...) \
  FERRY_ASSIGN_OR_RETURN_INNER(FERRY_CONCAT(ferry_result_, __LINE__), target, __VA_ARGS__)
#define FERRY_ASSIGN_OR_RETURN_INNER(result, target, ...) \
  auto result = (__VA_ARGS__);                            \
  if (!result.ok()) return result.status();               \
  target = *std::move(result)
