#include "client/cpp/internal/memory/gpus.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace ferry::internal {

absl::StatusOr<std::string> Gpus::DaemonName(const std::string& device) {
  absl::string_view number = device;
  int ordinal = 0;
  if (!absl::ConsumePrefix(&number, "cuda:") || !absl::SimpleAtoi(number, &ordinal) ||
      ordinal < 0) {
    return device;  // The daemon validates any other name.
  }
  {
    const MutexLock lock(mutex_);
    if (const auto known = daemon_names_.find(ordinal); known != daemon_names_.end()) {
      return known->second;
    }
  }
  cuda::Gpu* own = nullptr;
  if (is_local_ && cuda::LoadDriver().ok()) {
    FERRY_ASSIGN_OR_RETURN(own, Find(ordinal));
  }
  v1::Call call;
  call.mutable_open_gpu()->set_device(own == nullptr ? device : own->info().uuid);
  const absl::StatusOr<v1::Result> result = call_(std::move(call));
  if (!result.ok()) {
    return own == nullptr ? result.status() : Annotate(result.status(), "this process's " + device);
  }
  const MutexLock lock(mutex_);
  if (own != nullptr) own_[result->open_gpu().device()] = own;
  return daemon_names_[ordinal] = result->open_gpu().device();
}

std::string Gpus::OwnName(const std::string& daemon_name) {
  if (daemon_name == "cpu") return daemon_name;
  const MutexLock lock(mutex_);
  const auto own = own_.find(daemon_name);
  return own == own_.end() ? daemon_name : own->second->info().device;
}

absl::StatusOr<cuda::Gpu*> Gpus::Find(int ordinal) const {
  if (!is_local_) {
    return InvalidArgument(
        "an array is on cuda:%d, and the daemon is remote; copy it to the CPU, or connect to "
        "unix:PATH",
        ordinal);
  }
  const absl::StatusOr<const cuda::Driver*> driver = cuda::LoadDriver();
  if (!driver.ok()) {
    return absl::UnavailableError(
        absl::StrFormat("this process cannot use cuda:%d: %s", ordinal, driver.status().message()));
  }
  const std::vector<cuda::Gpu*>& gpus = (*driver)->gpus;
  if (ordinal >= 0 && ordinal < std::ssize(gpus)) return gpus[ordinal];
  return absl::UnavailableError(absl::StrFormat(
      "this process has no device cuda:%d; use cpu or a GPU up to cuda:%d, or check "
      "CUDA_VISIBLE_DEVICES",
      ordinal, gpus.size() - 1));
}

absl::StatusOr<cuda::Gpu*> Gpus::Find(const std::string& daemon_name) {
  {
    const MutexLock lock(mutex_);
    if (const auto own = own_.find(daemon_name); own != own_.end()) return own->second;
  }
  return absl::UnavailableError(
      absl::StrFormat("this process cannot map a tensor on %s, only copy it: %s", daemon_name,
                      cuda::LoadDriver().status().message()));
}

absl::StatusOr<std::unique_ptr<cuda::Stream>> Gpus::CallersStream(cuda::Gpu& gpu) const {
  std::unique_ptr<cuda::Stream> stream =
      gpu.BorrowStream(hooks_.current_stream ? hooks_.current_stream(gpu.info().ordinal) : nullptr);
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream->IsCapturing());
  if (!capturing) return stream;
  return InvalidArgument(
      "the current stream of %s is being captured, and no op can be in a CUDA graph; call it "
      "outside the capture",
      gpu.info().device);
}

absl::StatusOr<std::shared_ptr<Lane>> Gpus::TakeLane(cuda::Gpu& gpu) {
  std::unique_ptr<Lane> lane;
  {
    const MutexLock lock(lanes_->mutex);
    if (auto idle = lanes_->idle.extract(&gpu)) lane = std::move(idle.mapped());
  }
  if (lane == nullptr) {
    FERRY_ASSIGN_OR_RETURN(lane, NewLane(gpu));
  }
  return std::shared_ptr<Lane>(lane.release(), [lanes = lanes_](Lane* dropped) {
    std::unique_ptr<Lane> owned(dropped);
    const MutexLock lock(lanes->mutex);
    if (!lanes->closed) lanes->idle.emplace(&dropped->gpu, std::move(owned));
  });
}

absl::StatusOr<std::unique_ptr<Lane>> Gpus::NewLane(cuda::Gpu& gpu) {
  auto lane = std::make_unique<Lane>(Lane{gpu});
  FERRY_ASSIGN_OR_RETURN(lane->ready, NewSharedEvent(gpu, lane->ready_id));
  if (lane->ready != nullptr) {
    FERRY_ASSIGN_OR_RETURN(lane->done, NewSharedEvent(gpu, lane->done_id));
  }
  FERRY_ASSIGN_OR_RETURN(lane->stream, gpu.NewStream());
  FERRY_ASSIGN_OR_RETURN(lane->landed, gpu.NewEvent(/*for_export=*/false));
  return lane;
}

absl::StatusOr<std::unique_ptr<cuda::Event>> Gpus::NewSharedEvent(cuda::Gpu& gpu, uint64_t& id) {
  v1::Call call;
  FERRY_ASSIGN_OR_RETURN(*call.mutable_create_event()->mutable_device(),
                         DaemonName(gpu.info().device));
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, call_(std::move(call)));
  id = result.create_event().event_id();
  return gpu.ImportEvent(result.create_event().handle()).value_or(nullptr);
}

void Gpus::Close() {
  const MutexLock lock(lanes_->mutex);
  lanes_->closed = true;
  lanes_->idle.clear();
}

}  // namespace ferry::internal
