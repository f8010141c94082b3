#include "server/rpc/incoming_call.h"

#include "absl/strings/str_join.h"
#include "core/limits.h"
#include "core/text.h"
#include "server/rpc/parsed_size.h"

namespace ferry::server {
namespace {

// Smaller messages go uncounted, so that they get through whatever others send.
constexpr size_t kLargestFreeRequest = 16 * kKiB;
constexpr int64_t kLargestFreeParsedRequest = kMiB;
constexpr int64_t kLargestFreeResponse = 4 * kKiB;

absl::StatusOr<std::shared_ptr<void>> TakeShare(int64_t size, const std::shared_ptr<Budget>& own,
                                                Budget& common) {
  Budget& budget = own != nullptr && size <= own->limit() ? *own : common;
  FERRY_ASSIGN_OR_RETURN(Budget::Charge charge, budget.Reserve(size));
  return std::make_shared<std::pair<std::shared_ptr<Budget>, Budget::Charge>>(own,
                                                                              std::move(charge));
}

}  // namespace

absl::StatusOr<std::shared_ptr<void>> IncomingCall::Parse(Message& request,
                                                          const std::shared_ptr<Budget>& own) {
  absl::StatusOr<std::shared_ptr<void>> share = nullptr;
  if (received.Length() > kLargestFreeRequest) {
    grpc::ProtoBufferReader bytes(&received);
    const int64_t size = ParsedSize(bytes, *request.GetDescriptor(), overhead.limit());
    if (size > kLargestFreeParsedRequest) share = TakeShare(size, own, overhead);
    FERRY_RETURN_IF_ERROR(Annotate(share.status(), "the request is too large once parsed"));
  }
  if (grpc::SerializationTraits<Message>::Deserialize(&received, &request).ok()) return share;
  return InvalidArgument("the request is no %s; serialize one, with its strings in UTF-8",
                         request.GetTypeName());
}

void IncomingCall::Finish(const absl::Status& status) {
  // Both travel as metadata, of which clients accept 8 KiB, and percent-encoding triples the text.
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
