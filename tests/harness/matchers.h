// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/status.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// The value. An error ends the test as a failure, and unwinds, so that daemons are stopped.
inline void Must(const absl::Status& status, const char* file = __builtin_FILE(),
                 int line = __builtin_LINE()) {
  if (!status.ok()) {
    throw std::runtime_error(absl::StrFormat("%s:%d: %s", file, line, status.ToString()));
  }
}
template <typename T>
T Must(absl::StatusOr<T> result, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  Must(result.status(), file, line);
  return *std::move(result);
}

MATCHER_P2(FailsSaying, code, phrases,
           absl::StatusCodeToString(code) + " saying: " + absl::StrJoin(phrases, " ... ")) {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  for (const std::string& phrase : phrases) {
    if (!absl::StrContains(status.message(), phrase)) return false;
  }
  return status.code() == code;
}

// Matches an error with this code whose message has all the phrases.
template <typename... Phrases>
auto Fails(absl::StatusCode code, const Phrases&... phrases) {
  return FailsSaying(code, std::vector<std::string>{std::string(phrases)...});
}

template <typename... Phrases>
auto IsInvalid(const Phrases&... phrases) {
  return Fails(absl::StatusCode::kInvalidArgument, phrases...);
}

MATCHER_P(BlamesRanks, ranks, "blames ranks " + absl::StrJoin(ranks, ",")) {
  const std::vector<int> blamed = RanksAtFault(StatusOf(arg));
  *result_listener << "blames " << absl::StrJoin(blamed, ",");
  return blamed == ranks;
}

template <typename... Phrases>
auto IsMismatch(const std::vector<int>& ranks, const Phrases&... phrases) {
  return testing::AllOf(Fails(absl::StatusCode::kFailedPrecondition, phrases...),
                        BlamesRanks(ranks));
}

template <typename... Phrases>
auto IsPeerLost(const std::vector<int>& ranks, const Phrases&... phrases) {
  return testing::AllOf(Fails(absl::StatusCode::kAborted, phrases...), BlamesRanks(ranks));
}

template <typename... Phrases>
auto IsTimeout(const std::vector<int>& ranks, const Phrases&... phrases) {
  return testing::AllOf(Fails(absl::StatusCode::kDeadlineExceeded, phrases...), BlamesRanks(ranks));
}

}  // namespace ferry

#define EXPECT_OK(expression) EXPECT_EQ(::ferry::StatusOf(expression), absl::OkStatus())
