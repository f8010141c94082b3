// What every kernel is written in. Kernels reach memory only through the first part's functions, so
// that a host compiler, given its own forms of those, can run them with every access checked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/cuda/grid.h"

#ifdef __CUDACC__
#define FERRY_DEVICE __device__ __forceinline__
#define FERRY_UNROLL _Pragma("unroll")
#define FERRY_KERNEL(name, Arguments)                         \
  extern "C" __global__ void __launch_bounds__(kBlockThreads) \
      name(const __grid_constant__ Arguments arguments)

namespace ferry::cuda {

// Both require an address that is aligned to the whole type.
template <typename T>
FERRY_DEVICE T Load(const std::byte* address) {
  return *reinterpret_cast<const T*>(address);
}
template <typename T>
FERRY_DEVICE void Store(std::byte* address, T value) {
  *reinterpret_cast<T*>(address) = value;
}

FERRY_DEVICE void AtomicMax(std::byte* address, uint32_t value) {
  atomicMax(reinterpret_cast<uint32_t*>(address), value);
}

FERRY_DEVICE bool HasFp8Instructions() {
#if __CUDA_ARCH__ >= 890
  return true;
#else
  return false;
#endif
}

}  // namespace ferry::cuda
#endif

namespace ferry::cuda {

template <typename To, typename From>
FERRY_DEVICE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <typename T>
FERRY_DEVICE T Min(T a, T b) {
  return b < a ? b : a;
}

// How far an address is past a multiple of `size`, a power of two.
FERRY_DEVICE int Skew(const std::byte* address, int size) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address)) & (size - 1);
}

// The index of one of this thread's steps; see BlocksFor().
FERRY_DEVICE int64_t StepIndex(int step, int steps_per_thread) {
  return (int64_t{blockIdx.x} * steps_per_thread + step) * kBlockThreads + threadIdx.x;
}

// What one instruction loads or stores: 4, 8 or 16 bytes.
template <int kBytes>
struct alignas(kBytes) Word {
  uint32_t parts[kBytes / 4];
};

// A word at any address, from the two aligned ones that it spans. Both must be readable.
template <int kBytes>
FERRY_DEVICE Word<kBytes> LoadAnywhere(const std::byte* address) {
  constexpr int kParts = kBytes / 4;
  const int skew = Skew(address, kBytes);
  Word<kBytes> word = Load<Word<kBytes>>(address - skew);
  if (skew == 0) return word;
  const Word<kBytes> next = Load<Word<kBytes>>(address - skew + kBytes);

  // Every index is a constant, or the array would leave the registers.
  uint32_t both[2 * kParts];
  FERRY_UNROLL
  for (int i = 0; i < 2 * kParts; ++i) both[i] = (i < kParts ? word : next).parts[i % kParts];
  FERRY_UNROLL
  for (int shift = kParts / 2; shift > 0; shift /= 2) {
    FERRY_UNROLL
    for (int i = 0; i < kParts + shift; ++i)
      both[i] = (skew & 4 * shift) ? both[i + shift] : both[i];
  }
  FERRY_UNROLL
  for (int i = 0; i < kParts; ++i) {
    word.parts[i] = static_cast<uint32_t>((uint64_t{both[i + 1]} << 32 | both[i]) >> skew % 4 * 8);
  }
  return word;
}

}  // namespace ferry::cuda
