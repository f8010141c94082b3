#include "kernels/cast/float_cast.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cast/float_cast.cc"
#include "hwy/foreach_target.h"

#include "hwy/highway.h"
#include "kernels/float_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {
namespace {

void CastImpl(DType from, const std::byte* in, DType to, std::byte* out, int64_t count,
              StoreHint hint) {
  WithCodec(from, [&](auto source) HWY_ATTR {
    WithCodec(to, [&](auto target) HWY_ATTR { Convert(source, in, target, out, count, hint); });
  });
}

}  // namespace
}  // namespace ferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry {

HWY_EXPORT(CastImpl);

void CastModelFloats(DType from, const std::byte* in, DType to, std::byte* out, int64_t count,
                     StoreHint hint) {
  HWY_DYNAMIC_DISPATCH(CastImpl)(from, in, to, out, count, hint);
}

}  // namespace ferry
#endif
