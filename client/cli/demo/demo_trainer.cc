#include "client/cli/demo/demo_trainer.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <limits>

#include "absl/functional/function_ref.h"
#include "client/cli/demo/demo_sync.h"
#include "client/cli/demo/demo_weights.h"
#include "client/cli/mapped.h"
#include "client/cli/reference.h"

namespace ferry::cli {
namespace {

using Bytes = absl::Span<const std::byte>;

constexpr int kFileCount = kDemoSource.pp * kDemoSource.tp * kDemoSource.dp;

enum Step {
  kPlan,
  kSlice,
  kGather,
  kSet,
  kMove,
  kEncode,
  kDecode,
  kPublish,
  kFetch,
  kDelta,
  kStepCount
};
struct StepText {
  const char* op;
  const char* check;
};
constexpr std::array<StepText, kStepCount> kSteps = {{
    {"plan_reshape", "each source file is read once"},
    {"slice_intervals", "equal to the weights' own bytes"},
    {"all_gather", "equal to every rank's slice"},
    {"set_intervals", "equal to the whole model"},
    {"move (cast)", "equal to a scalar cast; source empty"},
    {"convert_fp8 (to)", "equal to a scalar E4M3 encoder"},
    {"convert_fp8 (from)", "equal to a scalar decoder"},
    {"publish (twice)", "committed, from two ranks' rows"},
    {"fetch", "equal to the model's columns"},
    {"fetch (1% changed)", "equal to the changed model's"},
}};

struct Tally {
  double seconds = 0;
  double bytes = 0;
  double wire_bytes = 0;  // Of a fetch.
};

class Trainer {
 public:
  Trainer(Client client, Group group) : client_(std::move(client)), group_(std::move(group)) {}

  absl::Status Plan() {
    absl::StatusOr<ReshapeMap> map;
    FERRY_RETURN_IF_ERROR(Time(
        kPlan, 0, [&] { return (map = client_.PlanReshape(kDemoSource, kDemoTarget)).status(); }));
    std::array<int, kFileCount> reads = {};
    for (const auto& replica : *map) {
      for (const std::vector<int32_t>& files : replica[0]) {
        files_of_rank_.push_back(files);
        for (const int32_t file : files) ++reads.at(file);
      }
    }
    if (files_of_rank_.size() == kDemoRanks && std::ranges::count(reads, 1) == kFileCount) {
      return absl::OkStatus();
    }
    return absl::DataLossError("the plan does not read each file once");
  }

  absl::Status Carry(const Bucket& bucket) {
    FERRY_ASSIGN_OR_RETURN(const Mapped weights, Allocate({bucket.numel()}, bucket.dtype));
    bucket.CopyTo(weights.mapping.data());
    FERRY_ASSIGN_OR_RETURN(const Tensor rebuilt, Regather(bucket, weights));
    if (!IsModelFloat(bucket.dtype)) return absl::OkStatus();
    FERRY_ASSIGN_OR_RETURN(const Mapped cast, Cast(rebuilt, weights.bytes()));
    return RoundTripThroughFp8(cast);
  }

  absl::Status Sync(const Checkpoint& weights) {
    DemoSync sync(client_, group_.rank(), kDemoRanks, weights);
    for (const Step step : {kFetch, kDelta}) {
      if (step == kDelta) sync.TakeStep();
      FERRY_RETURN_IF_ERROR(Time(kPublish, sync.published_bytes(), [&] { return sync.Publish(); }));
      FERRY_RETURN_IF_ERROR(Time(step, sync.fetched_bytes(), [&] { return sync.Fetch(); }));
      FERRY_RETURN_IF_ERROR(sync.CheckFetched());
      tallies_[step].wire_bytes = static_cast<double>(sync.received_bytes());
    }
    return absl::OkStatus();
  }

  absl::Status Report() {
    FERRY_ASSIGN_OR_RETURN(const Tensor own, client_.FromBytes(tallies_.data(), sizeof(tallies_),
                                                               {kStepCount, 3}, DType::kFloat64));
    FERRY_ASSIGN_OR_RETURN(const Mapped all,
                           Allocate({kDemoRanks, kStepCount, 3}, DType::kFloat64));
    FERRY_RETURN_IF_ERROR(group_.AllGather(all.tensor, own).status());
    if (group_.rank() != 0) return absl::OkStatus();

    absl::PrintF("%-20s %9s %9s %7s   %s\n", "operation", "MB", "ms", "GB/s",
                 "checked on every rank");
    for (int step = 0; step < kStepCount; ++step) {
      Tally total;
      for (int rank = 0; rank < kDemoRanks; ++rank) {
        const Tally& tally = all.mapping.As<Tally>()[rank * kStepCount + step];
        total = {std::max(total.seconds, tally.seconds), total.bytes + tally.bytes,
                 total.wire_bytes + tally.wire_bytes};
      }
      const auto figure = [&](double value) {
        return total.bytes > 0 ? absl::StrFormat("%.1f", value) : "-";
      };
      absl::PrintF(
          "%-20s %9s %9.1f %7s   %s%s\n", kSteps[step].op, figure(total.bytes / 1e6),
          total.seconds * 1e3, figure(total.bytes / 1e9 / total.seconds),
          total.seconds > 0 ? kSteps[step].check : "skipped: no float32, float16 or bfloat16",
          total.wire_bytes > 0 ? absl::StrFormat("; %.1f MB on the wire", total.wire_bytes / 1e6)
                               : "");
    }
    absl::PrintF(
        "MB adds up all ranks' larger operands; ms is the slowest rank's, with all running at "
        "once.\n");
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Mapped> Allocate(const Shape& shape, DType dtype) {
    return Mapped::Zeros(client_, shape, dtype);
  }

  // The barriers keep one rank's checking out of another's time.
  absl::Status Time(Step step, int64_t bytes, absl::FunctionRef<absl::Status()> op) {
    FERRY_RETURN_IF_ERROR(group_.Barrier().status());
    const auto start = std::chrono::steady_clock::now();
    FERRY_RETURN_IF_ERROR(Annotate(op(), kSteps[step].op));
    tallies_[step].seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    tallies_[step].bytes += static_cast<double>(bytes);
    return group_.Barrier().status();
  }

  // Slices out this rank's files, gathers all ranks' slices, and puts the bucket together again.
  absl::StatusOr<Tensor> Regather(const Bucket& bucket, const Mapped& weights) {
    const int64_t width = SizeOf(bucket.dtype);
    std::array<std::vector<Interval>, kDemoRanks> intervals;
    std::array<int64_t, kDemoRanks> counts = {};
    for (int rank = 0; rank < kDemoRanks; ++rank) {
      for (const int32_t file : files_of_rank_[rank]) {
        for (const Interval& interval : bucket.IntervalsOfFile(file, kFileCount)) {
          intervals[rank].push_back(interval);
          counts[rank] += interval.end - interval.start;
        }
      }
    }
    const auto check_slice = [&](int rank, Bytes from, Step step) {
      return Annotate(
          CheckPacked(weights.bytes(), intervals[rank], width, from.first(counts[rank] * width)),
          kSteps[step].op);
    };

    // all_gather takes equal lengths, so the slices are padded to the longest.
    const int own = group_.rank();
    const int64_t padded = std::ranges::max(counts);
    FERRY_ASSIGN_OR_RETURN(const Mapped slice, Allocate({padded}, bucket.dtype));
    FERRY_ASSIGN_OR_RETURN(const Tensor unpadded, slice.tensor.View(0, {counts[own]}));
    FERRY_RETURN_IF_ERROR(Time(kSlice, unpadded.nbytes(), [&] {
      return client_.SliceIntervals(weights.tensor, intervals[own], unpadded);
    }));
    FERRY_RETURN_IF_ERROR(check_slice(own, slice.bytes(), kSlice));

    FERRY_ASSIGN_OR_RETURN(const Mapped gathered, Allocate({kDemoRanks, padded}, bucket.dtype));
    FERRY_RETURN_IF_ERROR(Time(kGather, gathered.tensor.nbytes(), [&] {
      return group_.AllGather(gathered.tensor, slice.tensor).status();
    }));
    for (int rank = 0; rank < kDemoRanks; ++rank) {
      FERRY_RETURN_IF_ERROR(
          check_slice(rank, gathered.bytes().subspan(rank * padded * width), kGather));
    }

    FERRY_ASSIGN_OR_RETURN(const Mapped rebuilt, Allocate({bucket.numel()}, bucket.dtype));
    FERRY_RETURN_IF_ERROR(Time(kSet, rebuilt.tensor.nbytes(), [&]() -> absl::Status {
      for (int rank = 0; rank < kDemoRanks; ++rank) {
        FERRY_ASSIGN_OR_RETURN(const Tensor part,
                               gathered.tensor.View(rank * padded, {counts[rank]}));
        FERRY_RETURN_IF_ERROR(client_.SetIntervals(part, rebuilt.tensor, intervals[rank]));
      }
      return absl::OkStatus();
    }));
    FERRY_RETURN_IF_ERROR(Annotate(CheckEqual(rebuilt.bytes(), weights.bytes()), kSteps[kSet].op));
    return rebuilt.tensor;
  }

  absl::StatusOr<Mapped> Cast(const Tensor& source, Bytes original) {
    const DType dtype = source.dtype() == DType::kBFloat16 ? DType::kFloat16 : DType::kBFloat16;
    FERRY_ASSIGN_OR_RETURN(Mapped cast, Allocate(source.shape(), dtype));
    FERRY_RETURN_IF_ERROR(
        Time(kMove, source.nbytes(), [&] { return client_.Move(source, cast.tensor); }));
    if (source.numel() != 0) return absl::DataLossError("the move did not empty its source");
    FERRY_RETURN_IF_ERROR(CheckConversion({source.dtype(), dtype}, original, cast.bytes()));
    return cast;
  }

  absl::Status RoundTripThroughFp8(const Mapped& wide) {
    const DType dtype = wide.tensor.dtype();
    constexpr DType kFormat = DType::kFloat8E4M3FN;
    const float scale =
        std::max(LargestMagnitude(dtype, wide.bytes()) / 448, std::numeric_limits<float>::min());
    FERRY_ASSIGN_OR_RETURN(const Mapped fp8, Allocate(wide.tensor.shape(), kFormat));
    FERRY_ASSIGN_OR_RETURN(const Mapped back, Allocate(wide.tensor.shape(), dtype));
    FERRY_RETURN_IF_ERROR(Time(kEncode, wide.tensor.nbytes(), [&] {
      return client_.ConvertFp8(wide.tensor, fp8.tensor, {.scale = scale});
    }));
    FERRY_RETURN_IF_ERROR(Time(kDecode, wide.tensor.nbytes(), [&] {
      return client_.ConvertFp8(fp8.tensor, back.tensor, {.scale = scale});
    }));
    FERRY_RETURN_IF_ERROR(CheckConversion({.from = dtype, .to = kFormat, .divisor = scale},
                                          wide.bytes(), fp8.bytes()));
    return CheckConversion({.from = kFormat, .to = dtype, .factor = scale}, fp8.bytes(),
                           back.bytes());
  }

  const Client client_;
  const Group group_;
  std::vector<std::vector<int32_t>> files_of_rank_;
  std::array<Tally, kStepCount> tallies_ = {};
};

}  // namespace

absl::Status RunDemoTrainer(const ConnectOptions& connect, int rank,
                            const std::string& checkpoint) {
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  FERRY_ASSIGN_OR_RETURN(const Group group,
                         client.JoinGroup("demo", rank, kDemoRanks, {.timeout = absl::Minutes(2)}));
  FERRY_ASSIGN_OR_RETURN(const Checkpoint weights, LoadDemoWeights(checkpoint));
  Trainer trainer(client, group);
  FERRY_RETURN_IF_ERROR(trainer.Plan());
  for (const Bucket& bucket : CutIntoBuckets(weights)) FERRY_RETURN_IF_ERROR(trainer.Carry(bucket));
  FERRY_RETURN_IF_ERROR(trainer.Sync(weights));
  return trainer.Report();
}

}  // namespace ferry::cli
