// The loop of the kernels that convert one float format to another.
#pragma once

#include "kernels/cuda/convert_arguments.h"
#include "kernels/cuda/floats.cuh"

namespace ferry::cuda {

// Tells a codec that depends on an element's place where the next consecutive ones start.
template <typename... Codecs>
FERRY_DEVICE void Seek(int64_t element, Codecs&... codecs) {
  const auto seek = [element](auto& codec) {
    if constexpr (requires { codec.Seek(element); }) codec.Seek(element);
  };
  (seek(codecs), ...);
}

// out[i] = to.Pack(from.Widen(in[i])). A *group* is the elements in one word of the wider side. The
// groups are aligned in the output, and the first block converts the elements around them singly.
template <typename From, typename To>
FERRY_DEVICE void Convert(const ConvertArguments& arguments, From from, To to) {
  constexpr int kIn = sizeof(typename From::Bits);
  constexpr int kOut = sizeof(typename To::Bits);
  constexpr int kGroup = kWordBytes / (kIn > kOut ? kIn : kOut);
  constexpr int kSteps = ConvertArguments::kStepsPerThread;
  const auto& [in, out, count, scale, saturate] = arguments;

  const int aligning = (kGroup - Skew(out, kGroup * kOut) / kOut) % kGroup;
  // LoadAnywhere() would read past the ends of the input in the first group and in the last.
  const int margin = Skew(in + aligning * kIn, kGroup * kIn) == 0 ? 0 : kGroup;
  const int64_t head = aligning + margin;
  const int64_t group_count = count < head + margin ? 0 : (count - head - margin) / kGroup;

  Word<kGroup * kIn> loaded[kSteps] = {};
  FERRY_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const int64_t group = StepIndex(step, kSteps);
    if (group >= group_count) continue;
    loaded[step] = LoadAnywhere<kGroup * kIn>(in + (head + group * kGroup) * kIn);
  }
  FERRY_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const int64_t group = StepIndex(step, kSteps);
    if (group >= group_count) continue;
    Word<kGroup * kOut> converted = {};
    Seek(head + group * kGroup, from, to);
    FERRY_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const uint32_t part = loaded[step].parts[i * kIn / 4] >> i * kIn % 4 * 8;
      const uint32_t code = to.Pack(from.Widen(static_cast<typename From::Bits>(part)));
      converted.parts[i * kOut / 4] |= code << i * kOut % 4 * 8;
    }
    Store(out + (head + group * kGroup) * kOut, converted);
  }

  const int64_t single = threadIdx.x < head ? threadIdx.x : threadIdx.x + group_count * kGroup;
  if (blockIdx.x == 0 && single < count) {
    Seek(single, from, to);
    Store(out + single * kOut, to.Pack(from.Widen(Load<typename From::Bits>(in + single * kIn))));
  }
}

}  // namespace ferry::cuda
