#include "kernels/reduce/reduce.h"

#include <algorithm>
#include <array>

#include "kernels/cast/cast.h"
#include "kernels/copy/copy.h"
#include "kernels/prefetch.h"
#include "kernels/reduce/combine.h"

namespace ferry {

void Reduce(const ReduceSpec& spec, absl::Span<const std::byte* const> sources,
            absl::Span<std::byte* const> destinations, int64_t begin, int64_t end, StoreHint hint) {
  // Both blocks stay in the first-level cache while every source passes through. They are no longer
  // than what is prefetched, so the next ones arrive while these are written.
  using Block = std::array<std::byte, kPrefetchedBytes>;
  alignas(64) Block total;
  alignas(64) Block converted;
  const DType working = IsNarrowFloat(spec.from) ? DType::kFloat32 : spec.from;
  const int64_t block_count = std::ssize(total) / SizeOf(working);

  for (; begin < end; begin += block_count) {
    const int64_t count = std::min(block_count, end - begin);
    const auto convert = [count](DType from, const std::byte* in, DType to, Block& out) {
      if (from == to) return in;
      CastRun(from, in, to, out.data(), count, StoreHint::kCached);
      return static_cast<const std::byte*>(out.data());
    };
    const int64_t offset = begin * SizeOf(spec.from);
    const std::byte* result = convert(spec.from, sources[0] + offset, working, total);
    for (const std::byte* source : sources.subspan(1)) {
      Combine(spec.reduction, working, result,
              convert(spec.from, source + offset, working, converted), total.data(), count);
      result = total.data();
    }
    if (spec.divisor != 1) {
      Divide(working, result, spec.divisor, total.data(), count);
      result = total.data();
    }
    result = convert(working, result, spec.to, converted);
    for (std::byte* destination : destinations) {
      std::byte* out = destination + begin * SizeOf(spec.to);
      if (out != result) CopyUnfenced({result, out, count * SizeOf(spec.to)}, hint);
    }
  }
  Fence(hint);
}

}  // namespace ferry
