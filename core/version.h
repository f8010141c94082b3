#pragma once

namespace ferry {

inline constexpr char kVersion[] = "0.1.0";

// For ConnectResponse. Raise it when a request gains a field that a daemon must not ignore.
inline constexpr int kRevision = 1;

}  // namespace ferry
