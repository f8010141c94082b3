// Layouts and plans to and from their proto messages.
#pragma once

#include "plan/transfer.h"
#include "proto/planner.pb.h"

namespace ferry {

v1::Layout ToProto(const Layout& layout);
absl::StatusOr<Layout> FromProto(const v1::Layout& layout);  // Check it with CheckLayout().

v1::PlanTransferResponse ToProto(const TransferPlan& plan);
TransferPlan FromProto(const v1::PlanTransferResponse& plan);

}  // namespace ferry
