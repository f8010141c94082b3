// The reductions of the simulated NCCL and FlagCX.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>

#include "tests/gpu_sim/fabric.h"

namespace gpu_sim {
namespace {

// Calls `use` with a value of the stored type, and one of the type to compute in.
template <typename Use>
void WithTypes(ncclDataType_t type, Use use) {
  // clang-format off
  switch (type) {
    case ncclInt8: return use(int8_t{}, __int128{});
    case ncclUint8: return use(uint8_t{}, __int128{});
    case ncclInt32: return use(int32_t{}, __int128{});
    case ncclUint32: return use(uint32_t{}, __int128{});
    case ncclInt64: return use(int64_t{}, __int128{});
    case ncclUint64: return use(uint64_t{}, uint64_t{});
    case ncclFloat16: return use(__half{}, float{});
    case ncclBfloat16: return use(__nv_bfloat16{}, float{});
    case ncclFloat32: return use(float{}, float{});
    case ncclFloat64: return use(double{}, double{});
    default: Die("that type is not simulated");
  }
  // clang-format on
}

template <typename T>
T Apply(ncclRedOp_t op, T a, T b) {
  if (op == ncclProd) return a * b;
  if (op == ncclMin) return b < a || !(a <= a) ? b : a;  // NOLINT(misc-redundant-expression)
  if (op == ncclMax) return b > a || !(a <= a) ? b : a;  // NOLINT(misc-redundant-expression)
  return a + b;
}

}  // namespace

size_t SizeOf(ncclDataType_t type) {
  size_t size = 0;
  WithTypes(type, [&](auto stored, auto) { size = sizeof(stored); });
  return size;
}

void Combine(const Call& call, std::byte* total, const std::byte* part) {
  WithTypes(call.type, [&]<typename Stored, typename Wide>(Stored other, Wide) {
    auto* values = reinterpret_cast<Stored*>(total);
    for (size_t i = 0; i < call.count; ++i) {
      std::memcpy(static_cast<void*>(&other), part + i * sizeof(Stored), sizeof(Stored));
      values[i] = static_cast<Stored>(
          Apply(call.op, static_cast<Wide>(values[i]), static_cast<Wide>(other)));
    }
  });
}

void Premultiply(const Call& call, std::byte* part, int rank_count) {
  WithTypes(call.type, [&]<typename Stored, typename Wide>(Stored, Wide) {
    const auto share = static_cast<Stored>(static_cast<Wide>(1.0 / rank_count));
    auto* values = reinterpret_cast<Stored*>(part);
    for (size_t i = 0; i < call.count; ++i) {
      values[i] = static_cast<Stored>(static_cast<Wide>(values[i]) * static_cast<Wide>(share));
    }
  });
}

}  // namespace gpu_sim
