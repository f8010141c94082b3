// A move that fails after it has been accepted. The conformance
// suite has the rest.
#include <future>

#include "core/limits.h"
#include "server/device/cpu/cpu_device.h"
#include "server/ops/invoke.h"
#include "server/ops/operands.h"
#include "server/ops/ops.h"
#include "server/weights/weights.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

using absl::StatusCode;

constexpr DeviceId kSecond = {DeviceId::Kind::kCuda, 0}, kThird = {DeviceId::Kind::kCuda, 1};

class MoveTest : public testing::Test {
 protected:
  MoveTest() {
    client_ = Must(clients_.Connect({}));
    Tensor tensor = Must(client_->tensors().Allocate({}, DType::kUInt8, {3}));
    tensor.shard = kShard;
    std::copy_n("abc", 3, reinterpret_cast<char*>(tensor.data()));
    id_ = Must(client_->tensors().Add(tensor));
  }

  ~MoveTest() override {
    clients_.Close();
    loop_->Stop();
    threads_.Stop();
  }

  template <typename Function, typename Request, typename Response>
  absl::Status Call(Function function, Request request, Response) {
    auto outcome = std::make_shared<std::promise<absl::Status>>();
    Invoke(function, Caller{node_, client_}, request,
           Reply<Response>([outcome](auto response) { outcome->set_value(response.status()); }));
    return outcome->get_future().get();
  }

  absl::Status MoveTo(DeviceId device, absl::Duration timeout = absl::Seconds(30)) {
    v1::MoveToDeviceRequest request;
    request.set_tensor_id(id_);
    request.set_device(device.ToString());
    request.mutable_task()->mutable_timeout()->set_seconds(absl::ToInt64Seconds(timeout));
    return Call(ops::MoveToDevice, request, v1::MoveToDeviceResponse());
  }

  // Occupies the compute stream until the result is called.
  Done BlockTheStream() {
    Done unblock, none;
    Op op = {.start = [&](const Launcher&, Done done) { unblock = std::move(done); }};
    Must(client_->tasks().Enqueue(op, none));
    client_->tasks().StartReady();
    return unblock;
  }

  void ExpectWholeOn(DeviceId device) {
    const Tensor tensor = Must(client_->tensors().Find(id_));
    EXPECT_EQ(tensor.device().id(), device);
    EXPECT_EQ(std::string(reinterpret_cast<char*>(tensor.data()), tensor.bytes()), "abc");
    EXPECT_EQ(tensor.shard, kShard);
    for (const auto& usage : memory_.usage()) {
      EXPECT_EQ(usage.used_bytes, usage.device == device ? 3 : 0);
    }
  }

  const Shard kShard = {{9}, {6}};
  std::unique_ptr<EventLoop> loop_ = Must(EventLoop::Start());
  ThreadPool threads_{2};
  const std::unique_ptr<Device> others_[2] = {NewCpuDevice(threads_, kSecond),
                                              NewCpuDevice(threads_, kThird)};
  MemoryManager memory_{*loop_, threads_, NewCpuDevice(threads_), 8 * kMiB, [this](DeviceId id) {
                          return MemoryManager::Opened{others_[id.index].get(), 8 * kMiB};
                        }};
  ClientRegistry clients_{memory_, *loop_, threads_};
  struct : PeerControl {
    void Call(const std::string&, v1::PeerRequest, absl::Duration, PeerReply) override { FAIL(); }
  } no_peers_;
  Cluster cluster_{{}, no_peers_, *loop_};
  BlockingPool blocking_;
  GroupRegistry groups_{{cluster_, *loop_, blocking_, memory_}};
  GpuSet gpus_{{}, threads_};
  CclBackends ccl_{{}, gpus_, blocking_};
  Weights weights_{{cluster_, *loop_, threads_, blocking_, memory_}, kMaxParcelBytes};
  Node node_ = {threads_,  memory_, clients_, cluster_, groups_,
                blocking_, gpus_,   ccl_,     weights_, *loop_};
  std::shared_ptr<Client> client_;
  uint64_t id_ = 0;
};

TEST_F(MoveTest, ChangesDeviceInPlaceAndReturnsTheOldMemory) {
  for (const DeviceId device : {kSecond, kThird, kThird, DeviceId()}) {
    EXPECT_OK(MoveTo(device));
    ExpectWholeOn(device);
  }
}

TEST_F(MoveTest, AChangeOfDeviceThatTimesOutLeavesTheTensorWhereItWas) {
  Done unblock = BlockTheStream();
  EXPECT_THAT(MoveTo(kSecond, absl::ZeroDuration()), Fails(StatusCode::kDeadlineExceeded));
  unblock({});
  ExpectWholeOn({});
}

TEST_F(MoveTest, AMoveThatTimesOutLeavesTheSourceWhole) {
  Done unblock = BlockTheStream();
  v1::MoveRequest request;
  request.mutable_source()->set_id(id_);
  request.mutable_destination()->set_id(
      Must(client_->tensors().Add(Must(client_->tensors().Allocate({}, DType::kInt32, {3})))));
  request.mutable_task()->mutable_timeout();
  EXPECT_THAT(Call(ops::Move, request, v1::MoveResponse()), Fails(StatusCode::kDeadlineExceeded));
  unblock({});
  EXPECT_OK(client_->tensors().Remove(request.destination().id()));
  ExpectWholeOn({});
}

}  // namespace
}  // namespace ferry::server
