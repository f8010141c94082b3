#pragma once

#include <functional>
#include <string>

namespace ferry::server {

// What an HTTP GET of `path` returns.
struct Page {
  std::string path;
  std::string content_type;
  std::function<std::string()> render;  // It may block.
};

}  // namespace ferry::server
