// Time types for weight sync's state machines, which are given the time and never read a clock.
#pragma once

#include <algorithm>
#include <chrono>

#include "core/wire.h"

namespace ferry::server {

using Instant = std::chrono::steady_clock::time_point;
using Period = Instant::duration;

inline constexpr Instant kNever = Instant::max();

// A malformed duration counts as zero.
inline Period PeriodOf(const google::protobuf::Duration& proto) {
  return absl::ToChronoNanoseconds(FromProto(proto).value_or(absl::ZeroDuration()));
}

// A negative period counts as zero.
inline google::protobuf::Duration ToDurationProto(Period period) {
  return ToProto(absl::FromChrono(std::max(period, Period::zero())));
}

}  // namespace ferry::server
