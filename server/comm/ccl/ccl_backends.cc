#include "server/comm/ccl/ccl_backends.h"

namespace ferry::server {

absl::StatusOr<std::shared_ptr<const CclLibrary>> CclBackends::Library(Backend backend) {
  const MutexLock lock(mutex_);
  std::shared_ptr<const CclLibrary>& library = libraries_[backend];
  if (library == nullptr) {
    FERRY_ASSIGN_OR_RETURN(CclLibrary opened, backend == Backend::kNccl
                                                  ? OpenNccl(options.nccl_library)
                                                  : OpenFlagcx(options.flagcx_library));
    library = std::make_shared<CclLibrary>(std::move(opened));
  }
  return library;
}

absl::Status CclBackends::Check(Backend backend) {
  if (backend == Backend::kGloo) return absl::OkStatus();
  const absl::Status opened = Library(backend).status();
  return opened.ok() ? opened : absl::UnavailableError(opened.message());
}

}  // namespace ferry::server
