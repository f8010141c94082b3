#include "core/dtype.h"

#include <array>

namespace ferry {
namespace {

struct Traits {
  absl::string_view name;
  int64_t size;
};

// In the order of the enum.
constexpr auto kTraits = std::to_array<Traits>({
    {"bool", 1},
    {"uint8", 1},
    {"int8", 1},
    {"uint16", 2},
    {"int16", 2},
    {"uint32", 4},
    {"int32", 4},
    {"uint64", 8},
    {"int64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn_x2", 1},
});

constexpr auto kAll = [] {
  std::array<DType, kTraits.size()> all{};
  for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<DType>(i + 1);
  return all;
}();

}  // namespace

absl::Span<const DType> AllDTypes() { return kAll; }
absl::string_view NameOf(DType dtype) { return kTraits[static_cast<int>(dtype) - 1].name; }
int64_t SizeOf(DType dtype) { return kTraits[static_cast<int>(dtype) - 1].size; }

}  // namespace ferry
