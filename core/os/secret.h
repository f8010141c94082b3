// The cluster's token and clients' secrets.
#pragma once

#include <cstdint>
#include <string>

#include "core/status.h"

namespace ferry {

// The gRPC metadata keys that carry them.
inline constexpr char kTokenKey[] = "authorization";
inline constexpr char kTokenPrefix[] = "Bearer ";
inline constexpr char kClientKey[] = "ferry-client";

// From the kernel's generator. Never 0, which stands for "none".
uint64_t RandomId();

// 128 random bits, as 32 hexadecimal digits.
std::string RandomSecret();

// Compares in constant time, so that timing does not show where the secrets differ.
bool SecretsEqual(absl::string_view offered, absl::string_view expected);

// A token is one line of printable ASCII. The error never quotes it.
absl::Status CheckToken(absl::string_view token);

// Ignores white space around the token, and a UTF-8 byte order mark.
absl::StatusOr<std::string> ReadTokenFile(const std::string& path);

}  // namespace ferry
