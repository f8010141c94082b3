#include "server/rpc/incoming_call.h"

#include "absl/strings/str_join.h"
#include "core/limits.h"
#include "core/text.h"
#include "server/rpc/message_share.h"

namespace ferry::server {
namespace {

constexpr int64_t kLargestFreeResponse = 4 * kKiB;

}  // namespace

absl::StatusOr<std::shared_ptr<void>> IncomingCall::Parse(Message& request,
                                                          const std::shared_ptr<Budget>& own) {
  absl::StatusOr<std::shared_ptr<void>> share = nullptr;
  if (received.Length() > kLargestFreeRequest) {
    grpc::ProtoBufferReader bytes(&received);
    share = TakeShareForParsing(bytes, request, own, overhead);
    FERRY_RETURN_IF_ERROR(share.status());
  }
  if (grpc::SerializationTraits<Message>::Deserialize(&received, &request).ok()) return share;
  return MalformedRequestError(request);
}

void IncomingCall::Finish(const absl::Status& status) {
  // Message and ranks travel as metadata, limited to 8 KiB. Percent-encoding can triple the text.
  constexpr size_t kMaxTextBytes = 1800;
  constexpr size_t kMaxRanksListed = 256;
  if (const std::vector<int> ranks = RanksAtFault(status); !ranks.empty()) {
    context.AddTrailingMetadata(
        "ferry-ranks", absl::StrJoin(absl::MakeSpan(ranks).subspan(0, kMaxRanksListed), ","));
  }
  stream.Finish(
      {static_cast<grpc::StatusCode>(status.code()), Printable(status.message(), kMaxTextBytes)},
      Tag([self = shared_from_this()](bool) {}));
}

void IncomingCall::Finish(const Message& response, const std::shared_ptr<Budget>& own) {
  const auto size = static_cast<int64_t>(response.ByteSizeLong());
  const auto share = size > kLargestFreeResponse ? TakeShare(size, own, overhead) : nullptr;
  if (!share.ok()) return Finish(Annotate(share.status(), "earlier answers have not been read"));
  stream.WriteAndFinish(response, {}, grpc::Status::OK,
                        Tag([self = shared_from_this(), share](bool) {}));
}

}  // namespace ferry::server
