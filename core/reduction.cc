#include "core/reduction.h"

#include <array>

namespace ferry {
namespace {

// In the order of the enum.
constexpr auto kNames =
    std::to_array<absl::string_view>({"sum", "avg", "prod", "min", "max", "band", "bor", "bxor"});

}  // namespace

absl::string_view NameOf(Reduction reduction) { return kNames[static_cast<int>(reduction) - 1]; }

absl::Span<const Reduction> AllReductions() {
  using enum Reduction;
  static constexpr std::array kAll = {kSum, kAvg, kProd, kMin, kMax, kBitAnd, kBitOr, kBitXor};
  return kAll;
}

absl::Status CheckReduction(Reduction reduction, DType dtype) {
  const auto refuse = [&](absl::string_view remedy) {
    return InvalidArgument("there is no %s of %s; %s", NameOf(reduction), NameOf(dtype), remedy);
  };
  if (IsOpaque(dtype)) return refuse("it is only moved as it is, so convert it first");
  if (reduction == Reduction::kAvg && IsIntegral(dtype)) {
    return refuse("use a floating dtype, or sum and then divide");
  }
  if ((reduction == Reduction::kMin || reduction == Reduction::kMax) && IsComplex(dtype)) {
    return refuse("complex numbers take sum, avg and prod");
  }
  if (reduction >= Reduction::kBitAnd && !IsIntegral(dtype)) {
    return refuse("use an integer dtype or bool");
  }
  return absl::OkStatus();
}

}  // namespace ferry
