#include "server/rpc/call_table.h"

#include "core/wire.h"
#include "server/ops/invoke.h"
#include "server/ops/ops.h"

namespace ferry::server {
namespace {

using OnResult = absl::AnyInvocable<void(v1::Result)>;

template <typename Response>
Reply<Response> ReplyInto(Response* (v1::Result::*field)(), uint64_t id, OnResult on_result) {
  return [field, id, on_result = std::move(on_result)](absl::StatusOr<Response> response) mutable {
    v1::Result result;
    result.set_id(id);
    if (response.ok()) {
      *(result.*field)() = *std::move(response);
    } else {
      *result.mutable_error() = ToProto(response.status());
    }
    on_result(std::move(result));
  };
}

}  // namespace

void Dispatch(const Caller& caller, v1::Call& call, OnResult on_result) {
  switch (call.request_case()) {
#define FERRY_DISPATCH(service, method, field)                  \
  case v1::Call::k##method:                                     \
    return Invoke(ops::method, caller, *call.mutable_##field(), \
                  ReplyInto(&v1::Result::mutable_##field, call.id(), std::move(on_result)));
    FERRY_CLIENT_CALLS(FERRY_DISPATCH)
#undef FERRY_DISPATCH
    case v1::Call::REQUEST_NOT_SET:
      return ReplyInto(&v1::Result::mutable_error, call.id(),
                       std::move(on_result))(absl::UnimplementedError(
          "the call has no request that this daemon knows; upgrade ferryd"));
  }
}

}  // namespace ferry::server
