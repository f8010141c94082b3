#include "core/status.h"

#include <cerrno>
#include <string>
#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace ferry {
namespace {

constexpr absl::string_view kRanksPayload = "ferry.v1.ranks";
constexpr absl::string_view kReasonPayload = "ferry.v1.reason";

absl::StatusCode CodeOfErrno(int number) {
  switch (number) {
    case ENOENT:
      return absl::StatusCode::kNotFound;
    case EACCES:
    case EPERM:
      return absl::StatusCode::kPermissionDenied;
    case EMFILE:
    case ENFILE:
    case ENOMEM:
    case ENOSPC:
      return absl::StatusCode::kResourceExhausted;
    default:
      return absl::StatusCode::kUnavailable;
  }
}

}  // namespace

absl::Status MismatchError(absl::string_view message, absl::Span<const int> ranks) {
  return WithRanksAtFault(absl::FailedPreconditionError(message), ranks);
}

absl::Status PeerLostError(absl::string_view message, absl::Span<const int> ranks) {
  return WithRanksAtFault(absl::AbortedError(message), ranks);
}

absl::Status TimeoutError(absl::string_view message, absl::Span<const int> ranks) {
  return WithRanksAtFault(absl::DeadlineExceededError(message), ranks);
}

absl::Status WithRanksAtFault(absl::Status status, absl::Span<const int> ranks) {
  if (!ranks.empty()) status.SetPayload(kRanksPayload, absl::Cord(absl::StrJoin(ranks, ",")));
  return status;
}

std::vector<int> RanksAtFault(const absl::Status& status) {
  const std::string text(status.GetPayload(kRanksPayload).value_or(absl::Cord()));
  std::vector<int> ranks;
  for (absl::string_view word : absl::StrSplit(text, ',')) {
    if (int rank = 0; absl::SimpleAtoi(word, &rank)) ranks.push_back(rank);
  }
  return ranks;
}

absl::Status WithReason(absl::Status status, Reason reason) {
  if (reason != Reason::kNone) {
    status.SetPayload(kReasonPayload, absl::Cord(absl::StrCat(static_cast<int>(reason))));
  }
  return status;
}

Reason ReasonOf(const absl::Status& status) {
  const std::string text(status.GetPayload(kReasonPayload).value_or(absl::Cord()));
  int number = 0;
  return absl::SimpleAtoi(text, &number) ? static_cast<Reason>(number) : Reason::kNone;
}

absl::Status Annotate(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  absl::Status annotated(status.code(), absl::StrCat(context, ": ", status.message()));
  status.ForEachPayload(
      [&](absl::string_view key, const absl::Cord& value) { annotated.SetPayload(key, value); });
  return annotated;
}

absl::Status ReadOnlyError() {
  return absl::InvalidArgumentError(
      "the tensor to be written is shared with other ranks, and read-only; write to a copy");
}

absl::Status DevicesDifferError(absl::string_view source, absl::string_view destination) {
  return InvalidArgument(
      "the source is on %s and the destination on %s; move one to the other's device", source,
      destination);
}

absl::Status ErrnoError(absl::string_view what) {
  const int number = errno;
  return {CodeOfErrno(number), absl::StrCat(what, ": ", std::generic_category().message(number))};
}

}  // namespace ferry
