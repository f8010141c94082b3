// Charges RPC messages to a memory budget. A *share* is one such charge.
#pragma once

#include <memory>

#include "core/limits.h"
#include "core/status.h"
#include "google/protobuf/io/zero_copy_stream.h"
#include "google/protobuf/message.h"
#include "server/memory/budget.h"

namespace ferry::server {

// Smaller messages go uncounted, so that they get through whatever others send.
inline constexpr size_t kLargestFreeRequest = 16 * kKiB;
inline constexpr int64_t kLargestFreeParsedRequest = kMiB;

// Counts `size` against `own`, the caller's budget, or if that is null or too small, against
// `common`, for as long as the result lives.
absl::StatusOr<std::shared_ptr<void>> TakeShare(int64_t size, const std::shared_ptr<Budget>& own,
                                                Budget& common);

// TakeShare() for the size of `bytes` once parsed into `request`. Null if that size is small.
absl::StatusOr<std::shared_ptr<void>> TakeShareForParsing(
    google::protobuf::io::ZeroCopyInputStream& bytes, const google::protobuf::Message& request,
    const std::shared_ptr<Budget>& own, Budget& common);

absl::Status MalformedRequestError(const google::protobuf::Message& request);

}  // namespace ferry::server
