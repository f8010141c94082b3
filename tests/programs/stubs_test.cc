// The daemon as a generated stub sees it, with none of our client library.
#include "absl/time/clock.h"
#include "google/protobuf/text_format.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "proto/clients.grpc.pb.h"
#include "proto/groups.grpc.pb.h"
#include "proto/ops.grpc.pb.h"
#include "proto/tasks.grpc.pb.h"
#include "proto/tensors.grpc.pb.h"
#include "tests/harness/cluster.h"
#include "tests/harness/matchers.h"

namespace ferry {
namespace {

using absl::StatusCode;
using testing::HasSubstr;

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  if (!google::protobuf::TextFormat::ParseFromString(text, &message)) throw std::logic_error(text);
  return message;
}

class StubsTest : public testing::Test {
 protected:
  StubsTest() { secret_ = NewClient(""); }

  std::unique_ptr<grpc::ClientContext> NewContext() const {
    auto context = std::make_unique<grpc::ClientContext>();
    context->set_deadline(absl::ToChronoTime(Deadline()));
    context->AddMetadata("authorization", "Bearer " + token_);
    context->AddMetadata("ferry-client", secret_);
    return context;
  }

  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const std::string& request) {
    Response response;
    const grpc::Status status =
        (Stub(channel_).*method)(NewContext().get(), Parse<Request>(request), &response);
    if (status.ok()) return response;
    return absl::Status(static_cast<StatusCode>(status.error_code()), status.error_message());
  }

  std::string NewClient(const std::string& request) {
    return Must(Call(&v1::Clients::Stub::Connect, request)).secret();
  }

  // Returns a TensorRef.
  std::string Allocate(const std::string& request) {
    return absl::StrFormat("{id: %d}",
                           Must(Call(&v1::Tensors::Stub::Allocate, request)).tensor().id());
  }

  // The first answer of a method whose stub we do not have.
  std::string CallRaw(const std::string& method, const std::string& request) {
    grpc::CompletionQueue queue;
    const auto context = NewContext();
    const auto call = grpc::GenericStub(channel_).PrepareCall(context.get(), method, &queue);
    const auto await = [&] {
      void* tag = nullptr;
      bool ok = false;
      EXPECT_TRUE(queue.Next(&tag, &ok) && ok) << method;
    };
    call->StartCall(this);
    await();
    grpc::Slice slice(request);
    call->WriteLast(grpc::ByteBuffer(&slice, 1), {}, this);
    await();
    grpc::ByteBuffer response;
    call->Read(&response, this);
    await();
    EXPECT_TRUE(response.DumpToSingleSlice(&slice).ok());
    return {slice.begin(), slice.end()};
  }

  std::shared_ptr<grpc::Channel> channel_ =
      grpc::CreateChannel(SharedCluster().tcp_addresses()[0], grpc::InsecureChannelCredentials());
  std::string token_ = SharedCluster().token();
  std::string secret_;
};

TEST_F(StubsTest, ServesHealthAndReflection) {
  // As wire bytes: {status: SERVING}, {list_services: ""} and {file_containing_symbol: ...}.
  const std::string reflect = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
  EXPECT_EQ(CallRaw("/grpc.health.v1.Health/Check", ""), "\x08\x01");
  EXPECT_THAT(CallRaw(reflect, {0x3A, 0}),
              testing::AllOf(HasSubstr("ferry.v1.Ops"), HasSubstr("ferry.v1.Planner")));
  EXPECT_THAT(CallRaw(reflect, "\x22\x15grpc.health.v1.Health"), HasSubstr("NOT_SERVING"));
}

TEST_F(StubsTest, RunsAnAsynchronousMoveByUnaryCalls) {
  const std::string from = Allocate("dtype: DTYPE_UINT8 shape: 2"),
                    to = Allocate("dtype: DTYPE_INT16 shape: 2");
  Must(Call(&v1::Tensors::Stub::Write, "data: 'ab' tensor " + from));
  const auto move = Must(
      Call(&v1::Ops::Stub::Move, "task {sync_op: false} source " + from + " destination " + to));
  EXPECT_EQ(Must(Call(&v1::Tensors::Stub::Read, "tensor " + to)).data(), std::string("a\0b\0", 4));

  const std::string task = absl::StrFormat("task_id: %d", move.task_id());
  EXPECT_TRUE(Must(Call(&v1::Tasks::Stub::WaitTask, task)).done());
  EXPECT_THAT(Call(&v1::Tasks::Stub::WaitTask, task), Fails(StatusCode::kNotFound));
}

TEST_F(StubsTest, AHandleWorksOnlyWithItsSecretAndTheToken) {
  const std::string read = "tensor " + Allocate("dtype: DTYPE_UINT8");
  const std::string task = absl::StrFormat(
      "task_id: %d",
      Must(Call(&v1::Tensors::Stub::Synchronize, "task {sync_op: false} " + read)).task_id());
  secret_ = NewClient("");
  EXPECT_THAT(Call(&v1::Tensors::Stub::Read, read), Fails(StatusCode::kNotFound));
  EXPECT_THAT(Call(&v1::Tasks::Stub::WaitTask, task), Fails(StatusCode::kNotFound));
  EXPECT_THAT(Call(&v1::Tasks::Stub::CancelTask, task), Fails(StatusCode::kNotFound));

  token_ = "wrong";
  EXPECT_THAT(Call(&v1::Clients::Stub::Renew, ""), Fails(StatusCode::kPermissionDenied));
  const auto context = NewContext();
  EXPECT_EQ(v1::Clients::Stub(channel_).Submit(context.get())->Finish().error_code(),
            grpc::PERMISSION_DENIED);

  token_ = SharedCluster().token();
  Must(Call(&v1::Clients::Stub::Disconnect, ""));
  EXPECT_THAT(Call(&v1::Clients::Stub::Renew, ""),
              Fails(StatusCode::kUnavailable, "Clients.Connect"));
}

TEST_F(StubsTest, RefusesRequestsThatTheLibraryWouldNotSend) {
  const std::string large = "tensor " + Allocate("dtype: DTYPE_UINT8 shape: 40000000");
  const auto read = [&](const std::string& request) {
    return Call(&v1::Tensors::Stub::Read, request);
  };
  EXPECT_THAT(read(""), IsInvalid("missing"));
  EXPECT_THAT(read(large), IsInvalid("32 MiB"));
  EXPECT_THAT(read(large + " offset_bytes: -9223372036854775808"), IsInvalid("do not fit"));
  EXPECT_THAT(read(large + " offset_bytes: 9223372036854775807 size_bytes: 1"),
              IsInvalid("do not fit"));
  EXPECT_THAT(read(large + " size_bytes: 1 task {timeout {seconds: -1}}"), IsInvalid("negative"));
  EXPECT_THAT(read(large.substr(0, large.size() - 1) + " view {offset: 9223372036854775807}}"),
              IsInvalid("does not fit"));
  EXPECT_THAT(Call(&v1::Tensors::Stub::Allocate, ""), IsInvalid("not a dtype"));
  EXPECT_THAT(Call(&v1::Groups::Stub::Barrier, ""), IsInvalid("group_id"));
  const std::string source = "source " + Allocate("dtype: DTYPE_UINT8");
  EXPECT_THAT(Call(&v1::Ops::Stub::SliceIntervals, source), IsInvalid("intervals are missing"));
  EXPECT_THAT(Call(&v1::Ops::Stub::SliceIntervals, source + " intervals {bounds: [0, 1, 0]}"),
              IsInvalid("3 bounds"));
}

TEST_F(StubsTest, AnAbandonedJoinGivesItsSeatBack) {
  const auto join = [&](const std::string& request, absl::Time deadline) {
    auto context = NewContext();
    context->set_deadline(absl::ToChronoTime(deadline));
    v1::JoinGroupResponse response;
    const grpc::Status status = v1::Groups::Stub(channel_).JoinGroup(
        context.get(), Parse<v1::JoinGroupRequest>(request), &response);
    EXPECT_EQ(status.error_code(), grpc::DEADLINE_EXCEEDED) << status.error_message();
    return context;
  };
  join("name: 'abandoned' size: 3", absl::Now() + absl::Milliseconds(200));
  const auto again = join("name: 'abandoned' size: 3 timeout {nanos: 1}", Deadline());
  const auto ranks = again->GetServerTrailingMetadata().find("ferry-ranks");
  ASSERT_NE(ranks, again->GetServerTrailingMetadata().end());
  EXPECT_EQ(std::string(ranks->second.begin(), ranks->second.end()), "1,2");
}

TEST_F(StubsTest, TheStreamAnswersABatchInOrderAfterAHalfClose) {
  const std::string tensor = Allocate("dtype: DTYPE_UINT8 shape: 2");
  const auto context = NewContext();
  const auto stream = v1::Clients::Stub(channel_).Submit(context.get());
  stream->WriteLast(
      Parse<v1::SubmitRequest>(absl::StrFormat(
          "calls {write {tensor %s data: 'hi'}} calls {id: 1} calls {id: 2 read {tensor %s}}",
          tensor, tensor)),
      {});
  std::vector<v1::Result> results;
  for (v1::SubmitResponse batch; stream->Read(&batch);) {
    results.insert(results.end(), batch.results().begin(), batch.results().end());
  }
  EXPECT_TRUE(stream->Finish().ok());
  ASSERT_EQ(results.size(), 2);
  EXPECT_EQ(results[0].error().code(), grpc::UNIMPLEMENTED);
  EXPECT_EQ(results[1].read().data(), "hi");
}

TEST_F(StubsTest, ASilentClientEndsWhileTheLibraryRenews) {
  const auto cluster = StartCluster(1);
  ConnectOptions options = OptionsFor(*cluster, 0, Access::kRemote);
  options.idle_limit = absl::Seconds(1);
  const Client renewing = Must(Client::Connect(options));

  channel_ = grpc::CreateChannel(options.address, grpc::InsecureChannelCredentials());
  token_ = options.token;
  secret_ = NewClient("idle_limit {seconds: 2}");
  Allocate("dtype: DTYPE_UINT8");
  // A call that its caller has given up on does not keep the client alive.
  const auto context = NewContext();
  context->set_deadline(absl::ToChronoTime(absl::Now() + absl::Milliseconds(200)));
  v1::JoinGroupResponse never;
  EXPECT_FALSE(
      v1::Groups::Stub(channel_)
          .JoinGroup(context.get(), Parse<v1::JoinGroupRequest>("name: 'g' size: 2"), &never)
          .ok());
  EXPECT_TRUE(
      StatusBecomes(renewing, [](auto& status) { return status.memory(0).used_bytes() == 0; }));
  EXPECT_THAT(Call(&v1::Clients::Stub::Renew, ""), Fails(StatusCode::kUnavailable));
  EXPECT_OK(renewing.Empty({1}, DType::kBool));
}

}  // namespace
}  // namespace ferry
