#pragma once

// Debian's Gloo lacks this header, which its tcp/pair.h includes. To derive from a pair we need
// only the size of these; the library has all the code that touches them.
#include <memory>

namespace gloo {

template <typename T>
class WeakNonOwningPtr {
  std::weak_ptr<T> pointer_;
};

template <typename T>
class NonOwningPtr;

}  // namespace gloo
