#include "server/diagnostics/diagnosis.h"

#include "absl/strings/str_cat.h"
#include "core/text.h"
#include "server/diagnostics/findings.h"
#include "server/diagnostics/status.h"

namespace ferry::server {
namespace {

// Returns whether the driver loaded and the chosen GPUs exist.
bool ExamineGpus(GpuSet& gpus, Findings& findings) {
  const absl::StatusOr<std::vector<cuda::Gpu*>> served = gpus.Served();
  if (!served.ok()) {
    const bool absent = absl::IsNotFound(served.status());
    findings.Add("driver", absent ? v1::Diagnosis::LEVEL_ABSENT : v1::Diagnosis::LEVEL_PROBLEM,
                 served.status().message());
    return false;
  }
  findings.Add("driver", v1::Diagnosis::LEVEL_OK, "runs CUDA " + (*cuda::LoadDriver())->version);
  for (const cuda::Gpu* gpu : *served) {
    const cuda::GpuInfo& info = gpu->info();
    absl::Status health = gpu->failure();
    health.Update(cuda::CheckUsable(info));
    findings.Add(info.device, health.ok() ? v1::Diagnosis::LEVEL_OK : v1::Diagnosis::LEVEL_PROBLEM,
                 health.ok() ? absl::StrFormat("%s, sm_%d, %s, compute mode %s, %s", info.model,
                                               info.capability, FormatSize(info.memory_bytes),
                                               info.compute_mode, info.uuid)
                             : health.message());
  }
  return true;
}

void ExamineLibrary(CclBackends& ccl, Backend backend, bool needed, Findings& findings) {
  const auto library = ccl.Library(backend);
  if (library.ok()) {
    return findings.Add(NameOf(backend), v1::Diagnosis::LEVEL_OK,
                        absl::StrCat((*library)->name, " ", (*library)->version));
  }
  const bool absent = absl::IsNotFound(library.status()) && !needed;
  findings.Add(NameOf(backend), absent ? v1::Diagnosis::LEVEL_ABSENT : v1::Diagnosis::LEVEL_PROBLEM,
               library.status().message());
}

}  // namespace

v1::Diagnosis Diagnose(Node& node) {
  Findings findings;
  const bool has_gpus = ExamineGpus(node.gpus, findings);
  ExamineLibrary(node.ccl, Backend::kNccl, /*needed=*/has_gpus, findings);
  ExamineLibrary(node.ccl, Backend::kFlagcx, /*needed=*/false, findings);
  const v1::NodeStatus status = AwaitStatus(node);
  ExamineHost(node.setup, status, findings);
  ExamineNetwork(node, status, findings);
  return findings.diagnosis();
}

}  // namespace ferry::server
