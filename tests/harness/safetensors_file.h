#pragma once

#include <cstdint>
#include <string>

namespace ferry {

// The bytes of a safetensors file with this header and data.
inline std::string SafetensorsFile(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + header + data;
}

}  // namespace ferry
