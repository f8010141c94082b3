#include "tests/gpu_sim/fabric.h"

#include <dlfcn.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <list>
#include <map>
#include <random>
#include <set>
#include <thread>

namespace gpu_sim {
namespace {

// An abstract one.
struct SocketAddress {
  SocketAddress(const std::string& id, int rank) {
    std::snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "%s-%d", id.c_str(), rank);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }

  sockaddr_un name = {AF_UNIX};
};

int NewSocket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

// A kernel's place in its GPU's launch order.
class Turn {
 public:
  explicit Turn(const Gpu* gpu) : gpu_(gpu) {
    const std::lock_guard lock(mutex_);
    order_[gpu_].push_back(this);
  }
  ~Turn() {
    const std::lock_guard lock(mutex_);
    order_[gpu_].remove(this);
  }

  bool HasCome() const {
    const std::lock_guard lock(mutex_);
    return order_[gpu_].front() == this;
  }

 private:
  static inline std::mutex& mutex_ = *new std::mutex();
  static inline auto& order_ = *new std::map<const Gpu*, std::list<const Turn*>>();
  const Gpu* gpu_;
};

// Goes before each message, and must be what the receiver expects.
std::array<size_t, 5> HeaderOf(const Call& call) {
  const bool is_pair = call.kind >= Call::kSend;
  return {is_pair ? Call::kSend : call.kind, call.count, call.type, call.op,
          is_pair ? 0 : static_cast<size_t>(call.peer)};
}

// Whether `from` has a message for `to`. The caller is `from` if `outward`, and otherwise `to`.
bool Sends(const Call& call, int from, int to, bool outward) {
  if (call.kind == Call::kSend) return outward && to == call.peer;
  if (call.kind == Call::kRecv) return !outward && from == call.peer;
  if (call.kind == Call::kBroadcast) return from == call.peer;
  return call.kind != Call::kReduce || to == call.peer;
}

}  // namespace

const Hooks& Driver() {
  static const auto* hooks =
      static_cast<const Hooks*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "gpu_sim_hooks"));
  if (hooks == nullptr) Die("libcuda.so.1 is not the simulator's");
  return *hooks;
}

void Die(const std::string& why) {
  std::fprintf(stderr, "gpu_sim: %s\n", why.c_str());
  std::abort();
}

void MakeUniqueId(char* id, size_t size) {
  std::random_device random;
  std::memset(id, 0, size);
  // At the end, so that an id that has been cut short does not work.
  std::snprintf(id + size - 32, 32, "gpu-sim-%08x%08x", random(), random());
}

ncclResult_t Call::Check(int rank_count) const {
  const bool valid = type <= ncclBfloat16 && op < ncclNumOps && peer >= 0 && peer < rank_count;
  return valid ? ncclSuccess : ncclInvalidArgument;
}

Rank::Rank(const char* id, int rank, int rank_count)
    : id_(id), rank_(rank), gpu_(Driver().current_gpu()), links_(rank_count, -1) {
  if (gpu_ == nullptr) Die("a communicator is made on a thread that has no context");
}

Rank::~Rank() {
  for (const int link : links_) close(link);
}

bool Rank::Pause() const {
  std::this_thread::sleep_for(std::chrono::microseconds(200));
  return !aborted_;
}

ncclResult_t Rank::Connect() {
  if (id_.empty() || Driver().is_told("ccl-init-error")) return ncclSystemError;
  while (Driver().is_told("ccl-init-hold") && Pause()) continue;
  const SocketAddress own(id_, rank_);
  int& listener = links_[rank_] = NewSocket();
  if (bind(listener, own.get(), sizeof(own.name)) != 0 || listen(listener, rank_count()) != 0) {
    return ncclInvalidUsage;
  }
  for (int peer = 0; peer < rank_; ++peer) {
    const SocketAddress address(id_, peer);
    links_[peer] = NewSocket();
    while (connect(links_[peer], address.get(), sizeof(address.name)) != 0) {
      if (!Pause()) return ncclInternalError;
    }
    send(links_[peer], &rank_, sizeof(rank_), MSG_NOSIGNAL);
  }
  for (int missing = rank_count() - rank_ - 1; missing > 0;) {
    if (aborted_) return ncclInternalError;
    if (pollfd waiting = {listener, POLLIN}; poll(&waiting, 1, 1) <= 0) continue;
    const int link = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int peer = 0;
    if (recv(link, &peer, sizeof(peer), MSG_WAITALL) != sizeof(peer)) return ncclRemoteError;
    links_.at(peer) = link;
    --missing;
  }

  const char* host = std::getenv("NCCL_HOSTID");
  std::vector<std::byte> place(64);
  std::snprintf(reinterpret_cast<char*>(place.data()), place.size(), "%d %s", gpu_->slot,
                host == nullptr ? "" : host);
  Streams places(rank_count(), place);
  if (!Exchange(Streams(rank_count(), place), places)) return ncclInternalError;
  const bool shares_a_gpu = std::ssize(std::set(places.begin(), places.end())) < rank_count();
  return shares_a_gpu ? ncclInvalidUsage : ncclSuccess;
}

// Fills each of `in` to its size. A peer that has gone is waited for, as over NVLink.
bool Rank::Exchange(const Streams& out, Streams& in) {
  while (out[rank_].size() != in[rank_].size()) {
    if (!Pause()) return false;
  }
  in[rank_] = out[rank_];
  std::vector<size_t> sent(rank_count()), received(rank_count());
  while (!aborted_) {
    std::vector<pollfd> waiting;
    bool moved = false;
    for (int peer = 0; peer < rank_count(); ++peer) {
      const auto step = [&](auto transfer, auto& bytes, size_t& done, short event) {
        if (peer == rank_ || done == bytes.size()) return;
        const ssize_t count =
            transfer(links_[peer], &bytes[done], bytes.size() - done, MSG_DONTWAIT | MSG_NOSIGNAL);
        const bool gone = count == 0 || (count < 0 && errno != EAGAIN);
        moved |= count > 0;
        done += std::max<ssize_t>(count, 0);
        waiting.push_back({gone ? -1 : links_[peer], event});
      };
      step(send, out[peer], sent[peer], POLLOUT);
      step(recv, in[peer], received[peer], POLLIN);
    }
    if (waiting.empty()) return true;
    if (!moved) poll(waiting.data(), waiting.size(), 1);
  }
  return false;
}

CUresult Rank::Run(const std::vector<Call>& calls) {
  const auto reach = [&](const void* base, size_t part, size_t size) {
    return Driver().reach(*gpu_, reinterpret_cast<CUdeviceptr>(base) + part * size, size);
  };
  const auto fault = [] {
    return Driver().refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "a collective leaves its GPU's memory");
  };
  Streams out(rank_count()), in(rank_count());
  for (const Call& call : calls) {
    const size_t size = call.count * SizeOf(call.type);
    const auto header = HeaderOf(call);
    const auto* header_bytes = reinterpret_cast<const std::byte*>(&header);
    for (int peer = 0; peer < rank_count(); ++peer) {
      if (Sends(call, peer, rank_, false)) in[peer].resize(in[peer].size() + sizeof(header) + size);
      if (!Sends(call, rank_, peer, true)) continue;
      const auto part = reach(call.in, call.kind == Call::kReduceScatter ? peer : 0, size);
      if (part == nullptr) return fault();
      out[peer].insert(out[peer].end(), header_bytes, header_bytes + sizeof(header));
      out[peer].insert(out[peer].end(), part.get(), part.get() + size);
    }
  }
  if (!Exchange(out, in)) return CUDA_SUCCESS;

  std::vector<size_t> taken(rank_count());
  for (const Call& call : calls) {
    const size_t size = call.count * SizeOf(call.type);
    const auto header = HeaderOf(call);
    const bool reduces = call.kind == Call::kAllReduce || call.kind == Call::kReduce ||
                         call.kind == Call::kReduceScatter;
    for (int peer = 0; peer < rank_count(); ++peer) {
      if (!Sends(call, peer, rank_, false)) continue;
      const std::byte* message = &in[peer][taken[peer]];
      taken[peer] += sizeof(header) + size;
      while (std::memcmp(message, &header, sizeof(header)) != 0) {
        if (!Pause()) return CUDA_SUCCESS;
      }
      const auto result = reach(call.out, call.kind == Call::kAllGather ? peer : 0, size);
      if (result == nullptr) return fault();
      std::vector<std::byte> part(message + sizeof(header), message + sizeof(header) + size);
      if (call.op == ncclAvg) Premultiply(call, part.data(), rank_count());
      if (reduces && peer > 0) {
        Combine(call, result.get(), part.data());
      } else {
        std::memcpy(result.get(), part.data(), size);
      }
    }
  }
  return CUDA_SUCCESS;
}

ncclResult_t Rank::Launch(std::vector<Call> calls, CUstream stream) {
  std::erase_if(calls, [](const Call& call) { return call.count == 0; });
  ++kernel_count_;
  const auto self = shared_from_this();
  const std::shared_ptr<Turn> turn(new Turn(gpu_), [self](Turn* ended) {
    delete ended;
    --self->kernel_count_;
  });
  const CUresult result = Driver().enqueue(stream, [self, turn, calls = std::move(calls)] {
    if (Driver().is_told("ccl-error")) self->state = ncclRemoteError;
    while ((self->state == ncclRemoteError || !turn->HasCome() || Driver().is_told("ccl-hold")) &&
           self->Pause()) {
    }
    if (Driver().is_told("kernel-fault")) return CUDA_ERROR_ILLEGAL_ADDRESS;
    return self->aborted_ ? CUDA_SUCCESS : self->Run(calls);
  });
  return result == CUDA_SUCCESS ? ncclSuccess : ncclUnhandledCudaError;
}

void Rank::Abort() {
  while (Driver().is_told("ccl-abort-hold")) Pause();
  aborted_ = true;
  while (kernel_count_ > 0) Pause();
}

}  // namespace gpu_sim
