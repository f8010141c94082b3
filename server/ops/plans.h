#pragma once

#include "absl/status/statusor.h"
#include "proto/planner.pb.h"

// The Planner service. These may take seconds, and much memory.
namespace ferry::server::ops {

absl::StatusOr<v1::PlanReshapeResponse> PlanReshape(const v1::ReshapeRequest& request);
absl::StatusOr<v1::CanReshapeResponse> CanReshape(const v1::ReshapeRequest& request);
absl::StatusOr<v1::PlanTransferResponse> PlanTransfer(const v1::PlanTransferRequest& request);

}  // namespace ferry::server::ops
