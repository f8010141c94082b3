#include "server/ops/diagnosis.h"

#include "absl/strings/str_cat.h"
#include "core/text.h"

namespace ferry::server {
namespace {

using Level = v1::Diagnosis::Level;

void Add(v1::Diagnosis& diagnosis, absl::string_view subject, Level level,
         absl::string_view detail) {
  v1::Diagnosis::Finding& finding = *diagnosis.add_findings();
  finding.set_subject(std::string(subject));
  finding.set_level(level);
  finding.set_detail(Printable(detail, 2000));
}

// Returns whether there are any.
bool ExamineGpus(GpuSet& gpus, v1::Diagnosis& diagnosis) {
  const absl::StatusOr<std::vector<cuda::Gpu*>> served = gpus.Served();
  if (!served.ok()) {
    const bool absent = absl::IsNotFound(served.status());
    Add(diagnosis, "driver", absent ? v1::Diagnosis::LEVEL_ABSENT : v1::Diagnosis::LEVEL_PROBLEM,
        served.status().message());
    return false;
  }
  Add(diagnosis, "driver", v1::Diagnosis::LEVEL_OK, "runs CUDA " + (*cuda::LoadDriver())->version);
  for (const cuda::Gpu* gpu : *served) {
    const cuda::GpuInfo& info = gpu->info();
    absl::Status health = gpu->failure();
    health.Update(cuda::CheckUsable(info));
    Add(diagnosis, info.device,
        health.ok() ? v1::Diagnosis::LEVEL_OK : v1::Diagnosis::LEVEL_PROBLEM,
        health.ok()
            ? absl::StrFormat("%s, sm_%d, %s, compute mode %s, %s", info.model, info.capability,
                              FormatSize(info.memory_bytes), info.compute_mode, info.uuid)
            : health.message());
  }
  return true;
}

void ExamineLibrary(CclBackends& ccl, Backend backend, bool needed, v1::Diagnosis& diagnosis) {
  const auto library = ccl.Library(backend);
  if (library.ok()) {
    return Add(diagnosis, NameOf(backend), v1::Diagnosis::LEVEL_OK,
               absl::StrCat((*library)->name, " ", (*library)->version));
  }
  const bool absent = absl::IsNotFound(library.status()) && !needed;
  Add(diagnosis, NameOf(backend),
      absent ? v1::Diagnosis::LEVEL_ABSENT : v1::Diagnosis::LEVEL_PROBLEM,
      library.status().message());
}

}  // namespace

v1::Diagnosis Diagnose(Node& node) {
  v1::Diagnosis diagnosis;
  const bool has_gpus = ExamineGpus(node.gpus, diagnosis);
  ExamineLibrary(node.ccl, Backend::kNccl, /*needed=*/has_gpus, diagnosis);
  ExamineLibrary(node.ccl, Backend::kFlagcx, /*needed=*/false, diagnosis);
  return diagnosis;
}

}  // namespace ferry::server
