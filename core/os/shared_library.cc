#include "core/os/shared_library.h"

#include <dlfcn.h>

#include "core/text.h"

namespace ferry {

absl::StatusOr<SharedLibrary> SharedLibrary::Open(const std::string& name) {
  void* const handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) return absl::UnavailableError(Printable(dlerror(), 512));
  return SharedLibrary(Printable(name, 512), handle);
}

void* SharedLibrary::Address(const char* symbol) const { return dlsym(handle_, symbol); }

}  // namespace ferry
