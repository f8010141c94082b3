#pragma once

#include <string>

#include "core/status.h"

namespace ferry {

// A library that is opened at run time, and never closed.
class SharedLibrary {
 public:
  // A name without a slash is looked up as the loader would. Unavailable, with the loader's error.
  static absl::StatusOr<SharedLibrary> Open(const std::string& name);

  bool Has(const char* symbol) const { return Address(symbol) != nullptr; }

  // A symbol that is missing shows in status().
  template <typename Function>
  void Bind(const char* symbol, Function*& function) {
    function = reinterpret_cast<Function*>(Address(symbol));
    if (function == nullptr) status_.Update(absl::UnavailableError(name_ + " lacks " + symbol));
  }

  const absl::Status& status() const { return status_; }

 private:
  SharedLibrary(std::string name, void* handle) : name_(std::move(name)), handle_(handle) {}

  void* Address(const char* symbol) const;

  std::string name_;
  void* handle_;
  absl::Status status_;
};

}  // namespace ferry
