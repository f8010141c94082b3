#include "core/wire.h"

#include <algorithm>

#include "core/text.h"
#include "google/protobuf/util/json_util.h"

namespace ferry {
namespace {

constexpr absl::Duration kLongest = absl::Hours(365 * 24);

}  // namespace

absl::StatusOr<DType> FromProto(v1::DType dtype) {
  if (dtype == v1::DTYPE_UNSPECIFIED || !v1::DType_IsValid(dtype)) {
    return InvalidArgument("%d is not a dtype; set one, such as DTYPE_FLOAT32", dtype);
  }
  return static_cast<DType>(dtype);
}

absl::StatusOr<Reduction> FromProto(v1::Reduction reduction) {
  if (reduction == v1::REDUCTION_UNSPECIFIED) return Reduction::kSum;
  if (v1::Reduction_IsValid(reduction)) return static_cast<Reduction>(reduction);
  return InvalidArgument("%d is not a reduction; use a value of ferry.v1.Reduction", reduction);
}

absl::StatusOr<Shape> FromProto(const ProtoShape& shape) {
  Shape decoded(shape.begin(), shape.end());
  FERRY_RETURN_IF_ERROR(CheckShape(decoded));
  return decoded;
}

v1::Shard ToProto(const Shard& shard) {
  v1::Shard proto;
  *proto.mutable_global_shape() = ToProto(shard.global_shape);
  *proto.mutable_offset() = ToProto(shard.offset);
  return proto;
}

Shard FromProto(const v1::Shard& shard) {
  return {.global_shape = {shard.global_shape().begin(), shard.global_shape().end()},
          .offset = {shard.offset().begin(), shard.offset().end()}};
}

v1::Scaling ToProto(const Scaling& scaling) {
  v1::Scaling proto;
  if (scaling.axis) proto.set_axis(*scaling.axis);
  if (scaling.block) proto.mutable_block()->Add(scaling.block->begin(), scaling.block->end());
  return proto;
}

absl::StatusOr<Scaling> FromProto(const v1::Scaling& proto) {
  Scaling scaling;
  if (proto.has_axis()) scaling.axis = proto.axis();
  if (proto.block_size() == 2) scaling.block = {proto.block(0), proto.block(1)};
  if (scaling.block || proto.block().empty()) return scaling;
  return InvalidArgument("the block has %d sizes; give its rows and columns", proto.block_size());
}

v1::Error ToProto(const absl::Status& status) {
  v1::Error error;
  error.set_code(static_cast<int>(status.code()));
  error.set_message(Printable(status.message(), 8192));
  for (const int rank : RanksAtFault(status)) error.add_ranks(rank);
  error.set_reason(static_cast<v1::Error::Reason>(ReasonOf(status)));
  return error;
}

absl::Status FromProto(const v1::Error& error) {
  const absl::Status status(static_cast<absl::StatusCode>(error.code()), error.message());
  return WithReason(WithRanksAtFault(status, error.ranks()), static_cast<Reason>(error.reason()));
}

google::protobuf::Duration ToProto(absl::Duration duration) {
  google::protobuf::Duration proto;
  proto.set_seconds(
      absl::IDivDuration(std::clamp(duration, -kLongest, kLongest), absl::Seconds(1), &duration));
  proto.set_nanos(static_cast<int32_t>(absl::ToInt64Nanoseconds(duration)));
  return proto;
}

absl::StatusOr<absl::Duration> FromProto(const google::protobuf::Duration& duration) {
  const absl::Duration decoded =
      absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
  if (decoded < absl::ZeroDuration()) {
    return InvalidArgument("the time limit %s must not be negative", absl::FormatDuration(decoded));
  }
  return std::min(decoded, kLongest);
}

absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string json;
  if (!google::protobuf::util::MessageToJsonString(message, &json, options).ok()) {
    return absl::DataLossError(message.GetTypeName() + " cannot be written as JSON");
  }
  return json;
}

}  // namespace ferry
