// The list is checked only when the op runs: an earlier op may be the one that fills it, and a long
// list would hold up a gRPC thread.
#include "core/limits.h"
#include "kernels/intervals/interval_plan.h"
#include "server/ops/operands.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

using Direction = IntervalPlan::Direction;

// What an interval op knows once it has been accepted.
struct IntervalWork {
  Direction direction = Direction::kSlice;
  Device* device = nullptr;
  TensorView whole;
  std::optional<TensorView> packed;  // Absent if `make_packed` is to make it.
  absl::AnyInvocable<absl::StatusOr<TensorView>(int64_t count)> make_packed;

  absl::Span<const Interval> intervals;  // In `bounds`, or in one of the op's tensors.
  google::protobuf::RepeatedField<int64_t> bounds;
  Budget::Charge scratch;
};

// Points `work` at the list, and has `op` read it.
absl::Status TakeIntervals(const Caller& caller, v1::Intervals& given, IntervalWork& work, Op& op) {
  const void* data = nullptr;
  int64_t count = 0;
  if (given.has_tensor()) {
    FERRY_ASSIGN_OR_RETURN(Tensor list, Resolve(*caller.client, given.tensor(), "the intervals"));
    if (!given.bounds().empty()) {
      return InvalidArgument("the intervals are given twice; give bounds or a tensor");
    }
    FERRY_RETURN_IF_ERROR(IntervalPlan::CheckList(list.dtype, list.shape));
    op.reads.push_back(list);
    if (list.device().id().is_gpu()) {
      FERRY_ASSIGN_OR_RETURN(const Tensor on_host,
                             caller.client->tensors().Allocate({}, list.dtype, list.shape));
      RunFirst(list.device(), CastKernel{list.view(), on_host.view()}, op);
      op.writes.push_back(list = on_host);
    }
    data = list.data();
    count = list.shape[0];
  } else {
    if (given.bounds_size() % 2 != 0) {
      return InvalidArgument("the intervals have %d bounds; give a start and an end for each",
                             given.bounds_size());
    }
    work.bounds.Swap(given.mutable_bounds());
    data = work.bounds.data();
    count = work.bounds.size() / 2;
  }
  work.intervals = {static_cast<const Interval*>(data), static_cast<size_t>(count)};

  // A short list is not charged, so that the ops still work when tensors fill the budget.
  const int64_t bytes =
      IntervalPlan::ScratchBytes(count, work.direction) + work.bounds.size() * int64_t{8};
  if (bytes <= 4 * kKiB) return absl::OkStatus();
  absl::StatusOr<Budget::Charge> charge = caller.node.memory.host_budget().Reserve(bytes);
  FERRY_RETURN_IF_ERROR(Annotate(charge.status(), absl::StrFormat("checking %d intervals", count)));
  work.scratch = *std::move(charge);
  return absl::OkStatus();
}

absl::StatusOr<IntervalsKernel> MakeKernel(IntervalWork& work) {
  FERRY_ASSIGN_OR_RETURN(IntervalPlan plan,
                         IntervalPlan::Make(work.intervals, work.whole.numel(), work.direction));
  if (!work.packed) {
    FERRY_ASSIGN_OR_RETURN(work.packed, work.make_packed(plan.packed_count()));
  }
  FERRY_RETURN_IF_ERROR(plan.CheckPacked(work.packed->dtype, work.packed->shape));
  return IntervalsKernel{std::make_shared<IntervalPlan>(std::move(plan)), work.whole,
                         work.packed->data};
}

// Completes `op`, whose tensors are set, and which owns `work` from here on.
template <typename Request>
absl::StatusOr<Op> MakeOp(const Caller& caller, Request& request,
                          std::unique_ptr<IntervalWork> work, Op op) {
  if (!request.has_intervals()) {
    return InvalidArgument("the intervals are missing; give bounds or a tensor");
  }
  op.start = [&threads = caller.node.threads, &work = *work](const Launcher& launch, Done done) {
    threads.Run([&work, launch, done = std::move(done)]() mutable {
      absl::StatusOr<IntervalsKernel> kernel = MakeKernel(work);
      if (!kernel.ok()) return done(kernel.status());
      launch(*work.device, *std::move(kernel), std::move(done));
    });
  };
  FERRY_RETURN_IF_ERROR(TakeIntervals(caller, *request.mutable_intervals(), *work, op));
  op.held.push_back(std::move(work));
  return op;
}

template <typename Request>
absl::StatusOr<Op> CopyBetween(const Caller& caller, Request& request, Direction direction) {
  FERRY_ASSIGN_OR_RETURN(const Tensor source,
                         Resolve(*caller.client, request.source(), "the source"));
  FERRY_ASSIGN_OR_RETURN(const Tensor destination,
                         Resolve(*caller.client, request.destination(), "the destination"));
  FERRY_RETURN_IF_ERROR(CheckSameDType(source.dtype, destination.dtype));
  FERRY_RETURN_IF_ERROR(CheckSeparate(source, destination));
  const bool slicing = direction == Direction::kSlice;
  auto work = std::make_unique<IntervalWork>(
      IntervalWork{.direction = direction,
                   .device = &source.device(),
                   .whole = (slicing ? source : destination).view(),
                   .packed = (slicing ? destination : source).view()});
  return MakeOp(caller, request, std::move(work), {.reads = {source}, .writes = {destination}});
}

}  // namespace

absl::StatusOr<Op> SliceIntervals(const Caller& caller, v1::SliceIntervalsRequest& request,
                                  v1::SliceIntervalsResponse& response) {
  if (request.has_destination()) return CopyBetween(caller, request, Direction::kSlice);
  if (!IsSync(request.task())) {
    return InvalidArgument(
        "an asynchronous slice needs a destination, since its length is known "
        "only when it runs");
  }
  FERRY_ASSIGN_OR_RETURN(const Tensor source,
                         Resolve(*caller.client, request.source(), "the source"));
  const auto made = std::make_shared<Tensor>();
  auto work = std::make_unique<IntervalWork>(
      IntervalWork{.device = &source.device(), .whole = source.view()});
  work->make_packed = [client = caller.client, made, device = source.device().id(),
                       dtype = source.dtype,
                       &response](int64_t count) -> absl::StatusOr<TensorView> {
    FERRY_ASSIGN_OR_RETURN(*made, client->tensors().Allocate(device, dtype, {count}));
    FERRY_ASSIGN_OR_RETURN(*response.mutable_destination(), Register(*client, *made));
    return made->view();
  };
  return MakeOp(caller, request, std::move(work),
                {.reads = {source},
                 .finish = [client = caller.client, made, &response](const absl::Status& outcome) {
                   if (!outcome.ok() && made->storage) {
                     Abandon(*client, response.destination().id(), *made->storage);
                   }
                 }});
}

absl::StatusOr<Op> SetIntervals(const Caller& caller, v1::SetIntervalsRequest& request,
                                v1::SetIntervalsResponse&) {
  return CopyBetween(caller, request, Direction::kSet);
}

}  // namespace ferry::server::ops
