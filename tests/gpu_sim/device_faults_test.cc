// GPUs that fail or cannot be used, clients that die, and what the daemon says of them.
#include <sys/uio.h>

#include <csignal>

#include "core/limits.h"
#include "tests/gpu_sim/sim_cluster.h"

namespace ferry {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

TEST(DeviceFaultTest, NothingIsOpenedUntilItIsNeeded) {
  const SimCluster sim;
  const Client client = Connect(*sim, 1);
  Must(Must(client.JoinGroup("alone", 0, 1)).AllReduce(Guarded(client, {1}, DType::kInt32)));
  EXPECT_FALSE(Maps(sim.pid(1), "libcuda"));
  Must(client.Diagnose());
  EXPECT_TRUE(Maps(sim.pid(1), "libcuda"));
  EXPECT_FALSE(Maps(sim.pid(1), "gpu-sim-memory"));

  // This process's cuda:3 is the daemon's cuda:0, and the daemon does not see its cuda:0.
  EXPECT_EQ(Must(client.Empty({1}, DType::kInt8, {"cuda:3"})).device(), "cuda:3");
  const v1::NodeStatus status = Must(client.GetStatus());
  ASSERT_EQ(status.gpus_size(), 1);
  EXPECT_EQ(status.gpus(0).device(), "cuda:0");
  EXPECT_THAT(status.gpus(0).uuid(), testing::StartsWith("GPU-03"));
  EXPECT_THAT(
      client.Empty({1}, DType::kInt8, {"cuda:0"}),
      Fails(StatusCode::kUnavailable, "this process's cuda:0", "no device GPU-00", "--gpus"));
}

TEST(DeviceFaultTest, AfterAStickyErrorTheHostAndTheOtherGpuAreStillServed) {
  const SimCluster sim;
  const Client client = Connect(*sim);
  const DeviceClient failing(client, "cuda:0");
  const Tensor floats = Must(failing.Zeros({4}, DType::kFloat32));
  const Tensor halves = Guarded(failing, {4}, DType::kFloat16);
  sim.Tell(0, "kernel-fault");
  const auto has_failed = Fails(StatusCode::kUnavailable, "cuda:0 has failed in ferryd",
                                "CUDA_ERROR_ILLEGAL_ADDRESS", "restart");
  EXPECT_THAT(client.Move(floats, halves), has_failed);
  sim.Lift(0, "kernel-fault");
  EXPECT_THAT(failing.Empty({1}, DType::kInt8), has_failed);
  EXPECT_THAT(floats.To("cpu"), has_failed);
  EXPECT_THAT(floats.To("cuda:1"), has_failed);
  for (const char* device : {"cpu", "cuda:1"}) {
    const DeviceClient working(client, device);
    const Tensor wide = Must(working.Empty({1}, DType::kInt64));
    Must(client.Move(Upload<int8_t>(working, {-3}, DType::kInt8), wide));
    EXPECT_EQ(Values<int64_t>(wide)[0], -3);
  }

  const std::string address = "--address=" + (*sim).addresses()[0];
  EXPECT_THAT(RunFerry({address, "status"}).output,
              AllOf(ContainsRegex("gpu +cuda:0: [^\n]*FAILED: [^\n]*ILLEGAL_ADDRESS"),
                    ContainsRegex("gpu +cuda:1: Simulated GPU, GPU-01[-0-9]*\n")));
  const Outcome doctor = RunFerry({address, "doctor"});
  EXPECT_EQ(doctor.exit_code, 1);
  EXPECT_THAT(doctor.output, ContainsRegex("PROBLEM +cuda:0 .*restart.*\nok +cuda:1"));
}

TEST(DeviceFaultTest, ADeadClientsMemoryIsReleased) {
  const SimCluster sim({"--gpu_memory_limit=64M"});
  const DeviceClient survivor = Connect(*sim, Place::FirstOn(0), Access::kLocal);
  Trainer trainer(OptionsFor(*sim, 0, Access::kLocal), "cuda:0");
  trainer.HoldMemory(50 * kMiB);
  Must(trainer.Result());
  EXPECT_TRUE(Maps(trainer.process().pid(), "gpu-sim-memory"));
  EXPECT_THAT(survivor.Empty({50 * kMiB}, DType::kUInt8), Fails(StatusCode::kResourceExhausted));

  trainer.process().Signal(SIGKILL);
  EXPECT_TRUE(StatusBecomes(
      survivor, [](auto& status) { return MemoryOn(status, "cuda:0").reserved_bytes() == 0; }));
  EXPECT_TRUE(
      SameBytes(Download(Must(survivor.Empty({50 * kMiB}, DType::kUInt8))), Bytes(50 * kMiB)));
}

// Or the memory that the daemon has given back would stay taken.
TEST(DeviceFaultTest, AnIdleClientUnmapsWhatItNoLongerUses) {
  const SimCluster sim;
  const DeviceClient client = Connect(*sim, Place::FirstOn(0), Access::kLocal);
  Must(Must(client.Empty({8 * kMiB}, DType::kUInt8)).Map());
  EXPECT_TRUE(Maps(getpid(), "gpu-sim-memory"));
  EXPECT_TRUE(Eventually([] { return !Maps(getpid(), "gpu-sim-memory"); }));
}

TEST(DeviceFaultTest, AViewThatIsDroppedDuringACaptureIsKeptUntilItsEnd) {
  const SimCluster sim;
  const GpuRank gpu(*sim, Place::FirstOn(0));
  std::optional<Mapping> view = Must(Must(gpu.client.Empty({8 * kMiB}, DType::kUInt8)).Map());
  const auto is_released = [](const auto& status) {
    return MemoryOn(status, "cuda:0").used_bytes() == 0;
  };
  gpu.stream.Capture([&] {
    view.reset();
    for (int look = 0; look < 200; ++look) ASSERT_FALSE(is_released(Must(gpu.client.GetStatus())));
  });
  EXPECT_TRUE(StatusBecomes(gpu.client, is_released));
}

TEST(DeviceFaultTest, AFullGpuTakesBackWhatOtherClientsHavePooled) {
  const SimCluster sim({"--gpu_memory_limit=1T"});
  const std::array clients = {Connect(*sim, Place::FirstOn(0), Access::kLocal),
                              Connect(*sim, Place::FirstOn(0), Access::kLocal)};
  for (const DeviceClient& client : clients) {
    Must(Must(client.Empty({10 * kGiB}, DType::kUInt8)).Free());
  }
}

TEST(DeviceFaultTest, AFullGpuIsNotTheBudgetsFault) {
  const SimCluster sim({"--gpu_memory_limit=1T"});
  const DeviceClient client = Connect(*sim, Place::FirstOn(0), Access::kLocal);
  EXPECT_THAT(client.Empty({17 * kGiB}, DType::kUInt8),
              Fails(StatusCode::kResourceExhausted, "cuda:0 is out of memory", "any process"));
  EXPECT_OK(client.Empty({kMiB}, DType::kUInt8));
}

TEST(DeviceFaultTest, TheHostCannotTouchDeviceMemory) {
  const Array own = OwnStream(0).Upload(Bytes(1), {1}, DType::kUInt8);
  std::byte first{};
  const iovec here = {&first, 1}, there = {own.data, 1};
  EXPECT_EQ(process_vm_readv(getpid(), &here, 1, &there, 1, 0), -1);
  EXPECT_EQ(errno, EFAULT);
}

Outcome Doctor(std::vector<std::string> variables) {
  const ScratchFolder folder;
  variables.insert(variables.end(), {"PATH=server", "FERRY_SOCKET=" + folder.Path("none.sock")});
  return RunProgram({"client/cli/ferry", "doctor"}, std::move(variables));
}

TEST(DoctorTest, ReportsAHealthyNode) {
  const Outcome outcome = Doctor({"FERRY_GPUS=1", "FERRY_FLAGCX_LIBRARY=/nowhere/libflagcx.so"});
  EXPECT_EQ(outcome.exit_code, 0) << outcome;
  EXPECT_THAT(
      outcome.output,
      ContainsRegex("^ok +driver +runs CUDA 1[0-9.]+\n"
                    "ok +cuda:1 +Simulated GPU, sm_80, 16 GiB, compute mode DEFAULT, GPU-01.*\n"
                    "ok +nccl +NCCL 2[0-9.]+\n"
                    "absent +flagcx +.*--flagcx_library"));
  EXPECT_THAT(outcome.output, ContainsRegex("absent +socket +.*No daemon runs"));
}

TEST(DoctorTest, GivesARemedyForEachProblem) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"GPU_SIM_COMPUTE_MODE=3", "cuda:0 .*EXCLUSIVE_PROCESS.*nvidia-smi -i GPU-00.* -c DEFAULT"},
      {"GPU_SIM_DRIVER_VERSION=11080", "driver .*runs CUDA 11.8.*install a newer"},
      {"CUDA_VISIBLE_DEVICES=", "driver .*no GPU; check CUDA_VISIBLE_DEVICES"},
      {"GPU_SIM_NCCL_VERSION=21003", "nccl .*NCCL 2.10.3; install 2.18"},
      {"FERRY_NCCL_LIBRARY=/nowhere/libnccl.so.2", "nccl .*install it"},
      {"FERRY_NCCL_LIBRARY=libflagcx.so", "nccl .*not NCCL"},
      {"FERRY_FLAGCX_LIBRARY=libflagcx-0.12.so", "flagcx .*install FlagCX 0.13"}};
  for (const auto& [variable, finding] : cases) {
    const Outcome outcome = Doctor({variable});
    EXPECT_EQ(outcome.exit_code, 1) << variable;
    EXPECT_THAT(outcome.output, ContainsRegex("PROBLEM +" + finding));
  }
  const Outcome no_gpus = Doctor({"FERRY_GPUS=none"});
  EXPECT_EQ(no_gpus.exit_code, 0);
  EXPECT_THAT(no_gpus.output, ContainsRegex("absent +driver .*--gpus=none"));
}

TEST(GpuFlagTest, ABadListStopsTheDaemon) {
  const ScratchFolder folder;
  for (const auto& [list, text] : {std::pair("0,7", "no GPU 'cuda:7'; give a number below 4"),
                                   {"0;1", "'0;1' is not a GPU"}}) {
    const Outcome outcome =
        RunProgram({kDaemonProgram, "--socket", folder.Path("s"), "--gpus", list});
    EXPECT_EQ(outcome.exit_code, 2);
    EXPECT_THAT(outcome.output, AllOf(HasSubstr("--gpus"), HasSubstr(text)));
  }
}

}  // namespace
}  // namespace ferry
