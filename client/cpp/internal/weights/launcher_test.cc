#include "client/cpp/internal/weights/launcher.h"

#include <map>

#include "core/text.h"
#include "gtest/gtest.h"

namespace ferry::internal {
namespace {

using Environment = std::map<std::string, std::string>;

Environment With(const Environment& base, Environment changes) {
  changes.insert(base.begin(), base.end());
  return changes;
}

LaunchId LaunchOf(Environment environment, const std::string& host = "a", int rank_count = 4) {
  return LaunchFrom([&](const char* name) { return environment[name]; }, host, rank_count);
}

std::string NameOf(const Environment& environment, const std::string& host = "a") {
  const std::string name = LaunchOf(environment, host).name;
  EXPECT_NE(name, "");
  return name;
}

void ExpectEachMatters(const Environment& job, const std::vector<std::string>& variables) {
  for (const std::string& variable : variables) {
    EXPECT_NE(NameOf(With(job, {{variable, "77"}})), NameOf(job)) << variable;
  }
}

Environment Torchrun() {
  return {{"TORCHELASTIC_RUN_ID", "none"},
          {"MASTER_ADDR", "node0"},
          {"MASTER_PORT", "29500"},
          {"GROUP_WORLD_SIZE", "2"},
          {"TORCHELASTIC_RESTART_COUNT", "0"},
          {"TORCHELASTIC_ERROR_FILE", "/logs/none_x/attempt_0/0/error.json"}};
}

Environment Srun() {
  return {{"SLURM_JOB_ID", "12"},
          {"SLURM_STEP_ID", "0"},
          {"SLURM_CLUSTER_NAME", "east"},
          {"SLURM_STEP_NUM_TASKS", "4"}};
}

Environment OpenMpi() {
  return {{"PMIX_NAMESPACE", "1268973569"},
          {"OMPI_MCA_orte_precondition_transports", "58ccf8da11256812-aa6e57eddb82ffc2"},
          {"OMPI_COMM_WORLD_SIZE", "4"}};
}

TEST(LauncherTest, TorchrunsAgentsAgreeWhateverTheyHaveCounted) {
  const Environment restarted =
      With(Torchrun(), {{"TORCHELASTIC_RESTART_COUNT", "1"},
                        {"TORCHELASTIC_ERROR_FILE", "/logs/none_y/attempt_1/0/error.json"}});
  EXPECT_EQ(NameOf(restarted, "b"), NameOf(Torchrun(), "a"));
  EXPECT_TRUE(LaunchOf(restarted).is_reused);
  ExpectEachMatters(Torchrun(), {"TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"});
}

TEST(LauncherTest, ALoneAgentNamesEachAttempt) {
  const Environment job = With(Torchrun(), {{"GROUP_WORLD_SIZE", "1"}});
  const auto logging_to = [&](const std::string& path) {
    return NameOf(With(job, {{"TORCHELASTIC_ERROR_FILE", path}}));
  };
  EXPECT_EQ(logging_to("/logs/none_x/attempt_0/3/error.json"), NameOf(job));
  EXPECT_NE(logging_to("/logs/none_y/attempt_0/0/error.json"), NameOf(job));
  EXPECT_NE(NameOf(job, "b"), NameOf(job, "a"));
  ExpectEachMatters(job, {"TORCHELASTIC_RESTART_COUNT"});
}

TEST(LauncherTest, JobsOnTheLoopbackOfTwoHostsDiffer) {
  for (const char* master : {"127.0.0.1", "localhost", "::1"}) {
    const Environment job = With(Torchrun(), {{"MASTER_ADDR", master}});
    EXPECT_NE(NameOf(job, "a"), NameOf(job, "b")) << master;
  }
}

TEST(LauncherTest, SlurmNamesEachStepAndEachRequeue) {
  const Environment pmix = With(Srun(), {{"PMIX_NAMESPACE", "slurm.pmix.12.0"}});
  const Environment cray = With(Srun(), {{"PALS_APID", "12.0"}});
  for (const Environment& job : {Srun(), pmix, cray}) {
    EXPECT_EQ(NameOf(With(job, {{"SLURM_PROCID", "3"}}), "b"), NameOf(Srun()));
    EXPECT_FALSE(LaunchOf(job).is_reused);
    ExpectEachMatters(
        job, {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME"});
  }
}

TEST(LauncherTest, MpiLaunchersNameEachJob) {
  ExpectEachMatters(OpenMpi(), {"PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"});
  ExpectEachMatters({{"I_MPI_HYDRA_UUID", "9d260000-7c26"}}, {"I_MPI_HYDRA_UUID"});
  ExpectEachMatters({{"PALS_APID", "4b1f"}}, {"PALS_APID"});
}

TEST(LauncherTest, TheInnermostLauncherCounts) {
  EXPECT_EQ(NameOf(With(Srun(), Torchrun())), NameOf(Torchrun()));
  EXPECT_EQ(NameOf(With(OpenMpi(), Torchrun())), NameOf(Torchrun()));
  EXPECT_EQ(NameOf(With(Srun(), OpenMpi()), "b"),
            NameOf(With({{"SLURM_JOB_ID", "12"}}, OpenMpi())));
}

TEST(LauncherTest, WhatUnrelatedJobsMayShareIsNoName) {
  EXPECT_EQ(LaunchOf({}).name, "");
  EXPECT_EQ(LaunchOf({{"MASTER_ADDR", "node0"}, {"MASTER_PORT", "29500"}}).name, "");
  EXPECT_EQ(LaunchOf({{"PMI_RANK", "0"}, {"PMI_SIZE", "4"}}).name, "");  // All that MPICH sets.
  EXPECT_EQ(LaunchOf({{"SLURM_JOB_ID", "12"}}).name, "");
  EXPECT_EQ(LaunchOf(With(Srun(), {{"SLURM_STEP_NUM_TASKS", "1"}}), "a", 1).name, "");
  EXPECT_EQ(LaunchOf(Srun(), "a", 5).name, "");
  EXPECT_EQ(LaunchOf(With(Srun(), With(OpenMpi(), {{"OMPI_COMM_WORLD_SIZE", "2"}}))).name, "");
}

TEST(LauncherTest, AnyBytesMakeValidAndDistinctNames) {
  const std::string junk(5000, '\xff');
  const std::string name = NameOf(With(Torchrun(), {{"TORCHELASTIC_RUN_ID", junk + "1"}}));
  EXPECT_EQ(CheckName("launch", name), absl::OkStatus());
  EXPECT_NE(name, NameOf(With(Torchrun(), {{"TORCHELASTIC_RUN_ID", junk + "2"}})));
}

}  // namespace
}  // namespace ferry::internal
