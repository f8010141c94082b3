// The loop of the kernels that copy segments; see segment_arguments.h.
#pragma once

#include "kernels/copy/segment_arguments.h"
#include "kernels/cuda/device.cuh"

namespace ferry::cuda {

// The packed bytes [begin, end), which lie `shift` further on in the whole array.
struct Segment {
  int64_t begin;
  int64_t end;
  int64_t shift;
};

// The row of a strided array that has the byte `place`, counting as if the array were dense.
FERRY_DEVICE Segment RowAt(const SegmentArguments& arguments, int64_t place) {
  const int64_t row = place / arguments.row_bytes;
  const int64_t begin = row * arguments.row_bytes;
  return {begin, begin + arguments.row_bytes, arguments.rows.OffsetOf(row) - begin};
}

template <typename Unit>
FERRY_DEVICE void CopyUnits(std::byte* to, const std::byte* from, int size) {
  for (int i = 0; i < size; i += sizeof(Unit)) Store(to + i, Load<Unit>(from + i));
}

// At most a word, in the widest units that the addresses allow.
FERRY_DEVICE void CopyNarrowly(std::byte* to, const std::byte* from, int size) {
  const int skews = Skew(to, 8) | Skew(from, 8) | size;
  if (skews % 8 == 0) return CopyUnits<uint64_t>(to, from, size);
  if (skews % 4 == 0) return CopyUnits<uint32_t>(to, from, size);
  skews % 2 == 0 ? CopyUnits<uint16_t>(to, from, size) : CopyUnits<uint8_t>(to, from, size);
}

// Each segment is cut into *pieces* where its destination is aligned to a word, and a step copies
// the pieces that start within its packed bytes. No byte outside a segment is read or written.
// `locate(place)` gives the segment that has a packed byte; a thread asks for ascending places.
template <typename Locate>
FERRY_DEVICE void CopySegments(const SegmentArguments& arguments, Locate locate) {
  for (int step = 0; step < SegmentArguments::kStepsPerThread; ++step) {
    int64_t place =
        arguments.begin + StepIndex(step, SegmentArguments::kStepsPerThread) * kWordBytes;
    const int64_t stop = Min(place + kWordBytes, arguments.end);
    while (place < stop) {
      const Segment segment = locate(place);
      std::byte* const whole = arguments.whole + segment.shift;
      std::byte* const to = arguments.packing ? arguments.packed : whole;
      const std::byte* const from = arguments.packing ? whole : arguments.packed;
      if (place != segment.begin) place += -Skew(to + place, kWordBytes) & (kWordBytes - 1);

      while (place < Min(stop, segment.end)) {
        const int size =
            Min<int64_t>(kWordBytes - Skew(to + place, kWordBytes), segment.end - place);
        const int skew = Skew(from + place, kWordBytes);
        const bool spans_only_the_segment =
            skew == 0 ||
            (place - skew >= segment.begin && place - skew + 2 * kWordBytes <= segment.end);
        if (size == kWordBytes && spans_only_the_segment) {
          Store(to + place, LoadAnywhere<kWordBytes>(from + place));
        } else {
          CopyNarrowly(to + place, from + place, size);
        }
        place += size;
      }
      place = Min(place, segment.end);
    }
  }
}

}  // namespace ferry::cuda
