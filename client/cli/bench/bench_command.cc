#include <algorithm>
#include <cmath>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/any_daemon.h"
#include "client/cli/bench/bench_timer.h"
#include "client/cli/bench/collective_bench.h"
#include "client/cli/bench/layout_benches.h"
#include "client/cli/commands.h"
#include "client/cli/mapped.h"
#include "client/cli/reference.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::cli {
namespace {

struct Bench {
  Client client;
  BenchOptions options;
  BenchTimer timer;
};

absl::StatusOr<Mapped> Weights(const Client& client, int64_t count, DType dtype) {
  FERRY_ASSIGN_OR_RETURN(Mapped weights, Mapped::Zeros(client, {count}, dtype));
  FillWithWeights(dtype, 1, weights.bytes());
  return weights;
}

void Clear(const Mapped& mapped) { std::ranges::fill(mapped.bytes(), std::byte{0}); }

// Shuffled intervals, each the first half of its stride.
absl::Status BenchIntervals(const Bench& bench) {
  constexpr DType kDType = DType::kBFloat16;
  const Client& client = bench.client;
  const int64_t count = bench.options.elements;
  FERRY_ASSIGN_OR_RETURN(const Mapped source, Weights(client, count, kDType));
  FERRY_ASSIGN_OR_RETURN(const Mapped destination, Mapped::Zeros(client, {count}, kDType));
  for (const int64_t n : {1, 100, 1000, 10'000, 100'000}) {
    const int64_t stride = count / n;
    if (stride < 2) break;
    std::vector<Interval> intervals;
    for (int64_t i = 0; i < n; ++i) intervals.push_back({i * stride, i * stride + stride / 2});
    std::shuffle(intervals.begin(), intervals.end(), std::mt19937(n));
    FERRY_ASSIGN_OR_RETURN(const Tensor list, client.UploadIntervals(intervals));
    FERRY_ASSIGN_OR_RETURN(const Mapped packed, Mapped::Zeros(client, {n * (stride / 2)}, kDType));
    const std::string variant = absl::StrCat(NameOf(kDType), ", ", n, " intervals");
    const int64_t size = packed.mapping.size();

    FERRY_RETURN_IF_ERROR(bench.timer.Measure(
        {"slice_intervals", variant, {{source.mapping.data(), packed.mapping.data(), size}}},
        [&] { return client.SliceIntervals(source.tensor, list, packed.tensor); },
        [&] { Clear(packed); },
        [&] { return CheckPacked(source.bytes(), intervals, SizeOf(kDType), packed.bytes()); }));
    FERRY_RETURN_IF_ERROR(bench.timer.Measure(
        {"set_intervals", variant, {{packed.mapping.data(), destination.mapping.data(), size}}},
        [&] { return client.SetIntervals(packed.tensor, destination.tensor, list); },
        [&] { Clear(destination); },
        [&] {
          return CheckPacked(destination.bytes(), intervals, SizeOf(kDType), packed.bytes());
        }));
  }
  return absl::OkStatus();
}

absl::Status BenchFp8(const Bench& bench) {
  constexpr DType kFormat = DType::kFloat8E4M3FN;
  const Client& client = bench.client;
  const int64_t count = bench.options.elements;
  FERRY_ASSIGN_OR_RETURN(const Mapped fp8, Mapped::Zeros(client, {count}, kFormat));
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    FERRY_ASSIGN_OR_RETURN(const Mapped wide, Weights(client, count, dtype));
    FERRY_ASSIGN_OR_RETURN(const Mapped back, Mapped::Zeros(client, {count}, dtype));
    const float scale = LargestMagnitude(dtype, wide.bytes()) / 448;
    const std::vector<Memcpy> copy = {
        {wide.mapping.data(), back.mapping.data(), wide.mapping.size()}};

    FERRY_RETURN_IF_ERROR(bench.timer.Measure(
        {"convert_fp8", absl::StrCat(NameOf(dtype), " to E4M3"), copy},
        [&] { return client.ConvertFp8(wide.tensor, fp8.tensor, {.scale = scale}); },
        [&] { Clear(fp8); },
        [&] {
          return CheckConversion({.from = dtype, .to = kFormat, .divisor = scale}, wide.bytes(),
                                 fp8.bytes());
        }));
    FERRY_RETURN_IF_ERROR(bench.timer.Measure(
        {"convert_fp8", absl::StrCat("E4M3 to ", NameOf(dtype)), copy},
        [&] { return client.ConvertFp8(fp8.tensor, back.tensor, {.scale = scale}); },
        [&] { Clear(back); },
        [&] {
          return CheckConversion({.from = kFormat, .to = dtype, .factor = scale}, fp8.bytes(),
                                 back.bytes());
        }));
  }
  return absl::OkStatus();
}

// A matrix in blocks of 128 by 128, with ragged edges.
absl::Status BenchQuantize(const Bench& bench) {
  constexpr int64_t kBlock = 128;
  constexpr DType kWide = DType::kBFloat16;
  constexpr DType kFormat = DType::kFloat8E4M3FN;
  const Scaling scaling = {.block = {{kBlock, kBlock}}};
  const Client& client = bench.client;
  const auto side = static_cast<int64_t>(std::sqrt(bench.options.elements));
  FERRY_ASSIGN_OR_RETURN(const Mapped wide, Mapped::Zeros(client, {side, side}, kWide));
  FERRY_ASSIGN_OR_RETURN(const Mapped back, Mapped::Zeros(client, {side, side}, kWide));
  FERRY_ASSIGN_OR_RETURN(const Mapped codes, Mapped::Zeros(client, {side, side}, kFormat));
  FERRY_ASSIGN_OR_RETURN(const Shape grid, ShapeOfScales({side, side}, scaling));
  FERRY_ASSIGN_OR_RETURN(const Mapped scales, Mapped::Zeros(client, grid, DType::kFloat32));
  FillWithWeights(kWide, 1, wide.bytes());

  // Calls `check(scale's index, first element, count)` for each row of each block.
  const auto for_each_run = [&](auto check) -> absl::Status {
    for (int64_t row = 0; row < side; ++row) {
      for (int64_t column = 0; column < side; column += kBlock) {
        FERRY_RETURN_IF_ERROR(check(row / kBlock * grid[1] + column / kBlock, row * side + column,
                                    std::min(kBlock, side - column)));
      }
    }
    return absl::OkStatus();
  };
  const auto part = [](const Mapped& whole, int64_t first, int64_t count) {
    const int64_t width = SizeOf(whole.tensor.dtype());
    return whole.bytes().subspan(first * width, count * width);
  };
  std::vector<float> expected(ElementCount(grid));
  FERRY_RETURN_IF_ERROR(for_each_run([&](int64_t scale, int64_t first, int64_t count) {
    expected[scale] =
        std::max(expected[scale], LargestMagnitude(kWide, part(wide, first, count)) / 448);
    return absl::OkStatus();
  }));

  const std::vector<Memcpy> copy = {
      {wide.mapping.data(), back.mapping.data(), wide.mapping.size()}};
  FERRY_RETURN_IF_ERROR(bench.timer.Measure(
      {"quantize_fp8", "bfloat16, 128x128 blocks", copy},
      [&] { return client.QuantizeFp8(wide.tensor, codes.tensor, scales.tensor, scaling); },
      [&] { Clear(codes); },
      [&] {
        return for_each_run([&](int64_t scale, int64_t first, int64_t count) {
          return CheckConversion({.from = kWide, .to = kFormat, .divisor = expected[scale]},
                                 part(wide, first, count), part(codes, first, count));
        });
      }));
  return bench.timer.Measure(
      {"dequantize_fp8", "bfloat16, 128x128 blocks", copy},
      [&] { return client.DequantizeFp8(codes.tensor, scales.tensor, back.tensor, scaling); },
      [&] { Clear(back); },
      [&] {
        return for_each_run([&](int64_t scale, int64_t first, int64_t count) {
          return CheckConversion({.from = kFormat, .to = kWide, .factor = expected[scale]},
                                 part(codes, first, count), part(back, first, count));
        });
      });
}

absl::Status BenchIdle(const Bench& bench) {
  constexpr absl::Duration kSpell = absl::Seconds(3);
  FERRY_ASSIGN_OR_RETURN(const v1::NodeStatus before, bench.client.GetStatus());
  absl::SleepFor(kSpell);
  FERRY_ASSIGN_OR_RETURN(const v1::NodeStatus after, bench.client.GetStatus());
  FERRY_ASSIGN_OR_RETURN(const absl::Duration start, FromProto(before.cpu_time()));
  FERRY_ASSIGN_OR_RETURN(const absl::Duration end, FromProto(after.cpu_time()));
  absl::PrintF("%-16s %.1f MB resident, and %.2f%% of a core over %s\n", "idle",
               static_cast<double>(after.resident_bytes()) / 1e6,
               100 * absl::FDivDuration(end - start, kSpell), absl::FormatDuration(kSpell));
  return absl::OkStatus();
}

struct Benchmark {
  absl::string_view name;
  absl::Status (*run)(const Bench&);
};
// Idle is first, while the daemon pools nothing.
constexpr auto kBenchmarks = std::to_array<Benchmark>({{"idle", BenchIdle},
                                                       {"intervals", BenchIntervals},
                                                       {"fp8", BenchFp8},
                                                       {"quantize", BenchQuantize}});

absl::Status BenchKernels(const ConnectOptions& connect, const BenchOptions& options) {
  const auto is_chosen = [&](const Benchmark& benchmark) {
    return options.Includes(benchmark.name);
  };
  if (std::ranges::none_of(kBenchmarks, is_chosen)) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  if (!client.is_local() && options.ops.empty()) return absl::OkStatus();
  if (!client.is_local()) {
    return InvalidArgument(
        "memcpy must run on the daemon's node; run this there, with --address unix:PATH");
  }
  FERRY_ASSIGN_OR_RETURN(const v1::NodeStatus status, client.GetStatus());
  const Bench bench = {client, options, BenchTimer(status.thread_count(), options.repeats)};
  bench.timer.PrintHeader();
  for (const Benchmark& benchmark : kBenchmarks) {
    if (is_chosen(benchmark)) FERRY_RETURN_IF_ERROR(benchmark.run(bench));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunBench(const ConnectOptions& connect, const BenchOptions& options) {
  for (const absl::string_view op : options.ops) {
    if (op != "plan" && op != "reshard" && !IsCollectiveBench(op) &&
        std::ranges::find(kBenchmarks, op, &Benchmark::name) == kBenchmarks.end()) {
      return InvalidArgument("%s is not a benchmark; choose from %s", Quote(op), kBenchmarkNames);
    }
  }
  // First, because it reports this process's peak memory.
  if (options.Includes("plan")) FERRY_RETURN_IF_ERROR(BenchPlan(options));
  if (options.Includes("reshard")) FERRY_RETURN_IF_ERROR(BenchReshard(options));
  const auto needs_no_daemon = [](const std::string& op) {
    return op == "plan" || op == "reshard";
  };
  if (!options.ops.empty() && std::ranges::all_of(options.ops, needs_no_daemon))
    return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const AnyDaemon daemon, AnyDaemon::Find(connect));
  FERRY_RETURN_IF_ERROR(BenchKernels(daemon.connect, options));
  return BenchCollectives(daemon.connect, options);
}

}  // namespace ferry::cli
