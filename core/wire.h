// Value types to and from their proto messages. Decoding checks, since anyone may have sent them.
#pragma once

#include <string>

#include "absl/time/time.h"
#include "core/dtype.h"
#include "core/reduction.h"
#include "core/scale_grid.h"
#include "core/shape.h"
#include "core/status.h"
#include "google/protobuf/duration.pb.h"
#include "proto/types.pb.h"

namespace ferry {

inline v1::DType ToProto(DType dtype) { return static_cast<v1::DType>(dtype); }
absl::StatusOr<DType> FromProto(v1::DType dtype);

inline v1::Reduction ToProto(Reduction reduction) { return static_cast<v1::Reduction>(reduction); }
absl::StatusOr<Reduction> FromProto(v1::Reduction reduction);  // Unspecified means a sum.

using ProtoShape = google::protobuf::RepeatedField<int64_t>;
inline ProtoShape ToProto(const Shape& shape) { return {shape.begin(), shape.end()}; }
absl::StatusOr<Shape> FromProto(const ProtoShape& shape);

v1::Shard ToProto(const Shard& shard);
Shard FromProto(const v1::Shard& shard);  // Check it with CheckShard().

v1::Scaling ToProto(const Scaling& scaling);
absl::StatusOr<Scaling> FromProto(const v1::Scaling& scaling);  // Check it with ShapeOfScales().

v1::Error ToProto(const absl::Status& status);
absl::Status FromProto(const v1::Error& error);

// Anything longer than a year, infinity included, counts as a year. Decoding refuses a negative.
google::protobuf::Duration ToProto(absl::Duration duration);
absl::StatusOr<absl::Duration> FromProto(const google::protobuf::Duration& duration);

// With the proto's own field names, and with the fields that are at their defaults.
absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message);

}  // namespace ferry
