#pragma once

#include <atomic>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"

namespace ferry::server {

// A limit on how many of something there are at once. Any thread may use it.
class Quota {
 public:
  // For the error: "`whose` has reached the limit of N `what`".
  Quota(int limit, const char* whose, const char* what)
      : limit_(limit), whose_(whose), what_(what) {}

  // Takes one unit, which is held while any copy of the result lives, even past this Quota.
  absl::StatusOr<std::shared_ptr<void>> Take() const {
    const std::shared_ptr<void> place(count_.get(), [count = count_](void*) { --*count; });
    if (++*count_ <= limit_) return place;
    return absl::ResourceExhaustedError(
        absl::StrFormat("%s has reached the limit of %d %s", whose_, limit_, what_));
  }

 private:
  const int limit_;
  const char* const whose_;
  const char* const what_;
  const std::shared_ptr<std::atomic<int>> count_ = std::make_shared<std::atomic<int>>(0);
};

}  // namespace ferry::server
