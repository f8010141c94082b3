#pragma once

namespace ferry {

inline constexpr char kVersion[] = "0.1.0";

}  // namespace ferry
