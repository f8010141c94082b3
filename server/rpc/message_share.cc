#include "server/rpc/message_share.h"

#include "server/rpc/parsed_size.h"

namespace ferry::server {

absl::StatusOr<std::shared_ptr<void>> TakeShare(int64_t size, const std::shared_ptr<Budget>& own,
                                                Budget& common) {
  Budget& budget = own != nullptr && size <= own->limit() ? *own : common;
  FERRY_ASSIGN_OR_RETURN(Budget::Charge charge, budget.Reserve(size));
  return std::make_shared<std::pair<std::shared_ptr<Budget>, Budget::Charge>>(own,
                                                                              std::move(charge));
}

absl::StatusOr<std::shared_ptr<void>> TakeShareForParsing(
    google::protobuf::io::ZeroCopyInputStream& bytes, const google::protobuf::Message& request,
    const std::shared_ptr<Budget>& own, Budget& common) {
  const int64_t size = ParsedSize(bytes, *request.GetDescriptor(), common.limit());
  if (size <= kLargestFreeParsedRequest) return nullptr;
  absl::StatusOr<std::shared_ptr<void>> share = TakeShare(size, own, common);
  FERRY_RETURN_IF_ERROR(Annotate(share.status(), "the request is too large once parsed"));
  return share;
}

absl::Status MalformedRequestError(const google::protobuf::Message& request) {
  return InvalidArgument("the request is no %s; serialize one, with its strings in UTF-8",
                         request.GetTypeName());
}

}  // namespace ferry::server
