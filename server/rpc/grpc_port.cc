#include "server/rpc/grpc_port.h"

#include "grpcpp/alarm.h"

namespace ferry::server {
namespace {

class GrpcPort : public SubmitPort {
 public:
  explicit GrpcPort(std::shared_ptr<IncomingCall> call) : call_(std::move(call)) {}

  void Read(v1::SubmitRequest& request, const std::shared_ptr<Budget>& own,
            Reply<Share> on_read) override {
    auto parse = [call = call_, &request, own, on_read = std::move(on_read)](bool ok) mutable {
      absl::StatusOr<Share> share =
          ok ? call->Parse(request, own) : absl::OutOfRangeError("no more requests");
      call->received.Clear();
      on_read(std::move(share));
    };
    call_->stream.Read(&call_->received, Tag(std::move(parse)));
  }

  // Resumes after a pause, because gRPC reads the sockets only when its queue is empty.
  void GiveWay(absl::AnyInvocable<void()> resume) override {
    const auto alarm = std::make_shared<grpc::Alarm>();
    alarm->Set(call_->queue.get(), std::chrono::system_clock::now() + std::chrono::milliseconds(1),
               Tag([alarm, resume = std::move(resume)](bool) mutable { resume(); }));
  }

  std::optional<bool> Write(const v1::SubmitResponse& response,
                            absl::AnyInvocable<void(bool)> on_written) override {
    call_->stream.Write(response, Tag(std::move(on_written)));
    return std::nullopt;
  }

  void Finish(const absl::Status& status) override { call_->Finish(status); }

 private:
  const std::shared_ptr<IncomingCall> call_;
};

}  // namespace

std::shared_ptr<SubmitPort> NewGrpcPort(std::shared_ptr<IncomingCall> call) {
  return std::make_shared<GrpcPort>(std::move(call));
}

}  // namespace ferry::server
