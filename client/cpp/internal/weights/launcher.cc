#include "client/cpp/internal/weights/launcher.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/text.h"
#include "kernels/checksum/checksum.h"

namespace ferry::internal {
namespace {

// People read `label`. `details` may be long or private, so only a hash of it is added.
std::string Name(const std::string& label, const std::string& details) {
  return absl::StrCat(Printable(label, 256), " #",
                      absl::Hex(ChecksumOfText(label + "\n" + details), absl::kZeroPad16));
}

bool IsThisHostOnly(const std::string& address) {
  return address.starts_with("localhost") || address.starts_with("127.") || address == "::1" ||
         address == "[::1]" || address == "0.0.0.0";
}

// By default the run id is "none" and the master 127.0.0.1:29500, for every job on every host.
LaunchId OfTorchrun(const Variables& variables, const std::string& host) {
  const std::string master = variables("MASTER_ADDR");
  const bool has_one_agent = variables("GROUP_WORLD_SIZE") == "1";
  std::string details = has_one_agent || IsThisHostOnly(master) ? host : "";
  if (has_one_agent) {
    // Each agent counts only its own workers' failures, and makes a log folder with a random name:
    // FOLDER/attempt_COUNT/LOCAL_RANK/error.json.
    const std::string error_file = variables("TORCHELASTIC_ERROR_FILE");
    const size_t attempt = error_file.rfind("/attempt_");
    absl::StrAppend(&details, "\n", variables("TORCHELASTIC_RESTART_COUNT"), "\n",
                    attempt == std::string::npos ? "" : error_file.substr(0, attempt));
  }
  const std::string label = absl::StrCat("torchrun ", variables("TORCHELASTIC_RUN_ID"), " at ",
                                         master, ":", variables("MASTER_PORT"));
  return {Name(label, details), /*is_reused=*/true};
}

// Nullopt if no MPI launcher has started the process. With --mpi, srun sets some of these variables
// too, to values that repeat when the job is requeued.
std::optional<std::string> NameOfMpiJob(const Variables& variables) {
  const std::string pmix = variables("PMIX_NAMESPACE");
  if (!pmix.empty() && !pmix.starts_with("slurm.")) {
    // Open MPI 4's namespace has only 16 bits that differ between jobs. The key is random.
    return Name("PMIx " + pmix, variables("OMPI_MCA_orte_precondition_transports"));
  }
  if (const std::string intel = variables("I_MPI_HYDRA_UUID"); !intel.empty()) {
    return Name("Intel MPI", intel);
  }
  const std::string pals = variables("PALS_APID");
  if (!pals.empty() && pals != variables("SLURM_JOB_ID") + "." + variables("SLURM_STEP_ID")) {
    return Name("PALS " + pals, "");
  }
  return std::nullopt;
}

// Only a step counts, because a batch script may run any number of jobs in its allocation.
std::string NameOfSlurmStep(const Variables& variables) {
  const std::string job = variables("SLURM_JOB_ID");
  const std::string step = variables("SLURM_STEP_ID");
  if (job.empty() || step.empty()) return "";
  return Name(
      absl::StrCat("Slurm ", job, ".", step),
      absl::StrCat(variables("SLURM_CLUSTER_NAME"), "\n", variables("SLURM_RESTART_COUNT")));
}

// A launcher that has started fewer processes than there are ranks, or only one, has started
// something else, such as a shell or Ray. Unrelated jobs inherit its variables from that.
bool HasStartedTooFew(const std::string& process_count, int rank_count) {
  int count = 0;
  return absl::SimpleAtoi(process_count, &count) && count < std::max(rank_count, 2);
}

// The boot id and the network namespace: containers share a boot id, but not a loopback.
std::string OwnHost() {
  std::string boot_id;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot_id);
  struct stat network = {};
  stat("/proc/self/ns/net", &network);
  return absl::StrCat(boot_id, "/", network.st_ino);
}

}  // namespace

std::string OwnVariable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

LaunchId LaunchFrom(const Variables& variables, const std::string& host, int rank_count) {
  if (!variables("TORCHELASTIC_RUN_ID").empty()) return OfTorchrun(variables, host);
  // Check MPI before Slurm: in an allocation, only mpirun's remote ranks run in a Slurm step.
  if (const std::optional<std::string> name = NameOfMpiJob(variables)) {
    const std::string open_mpi_count = variables("OMPI_COMM_WORLD_SIZE");
    const std::string count = open_mpi_count.empty() ? variables("PMI_SIZE") : open_mpi_count;
    return {HasStartedTooFew(count, rank_count) ? "" : *name};
  }
  return {HasStartedTooFew(variables("SLURM_STEP_NUM_TASKS"), rank_count)
              ? ""
              : NameOfSlurmStep(variables)};
}

LaunchId OwnLaunch(int rank_count) {
  static const auto* const kHost = new std::string(OwnHost());
  return LaunchFrom(OwnVariable, *kHost, rank_count);
}

}  // namespace ferry::internal
