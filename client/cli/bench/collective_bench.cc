#include "client/cli/bench/collective_bench.h"

#include <algorithm>
#include <array>
#include <future>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/bench/bench_timer.h"
#include "core/os/secret.h"
#include "core/text.h"

namespace ferry::cli {
namespace {

constexpr DType kDType = DType::kFloat32;

// A rank's input. Sums of these are exact in any order, for up to 16,384 ranks.
float InputAt(int rank, int64_t index) {
  return static_cast<float>((index + 31 * rank) % 1021 + 1);
}

// Where one rank is, in a call whose larger side has `part` elements for each rank.
struct Place {
  float SumAt(int64_t index) const {
    float sum = 0;
    for (int other = 0; other < size; ++other) sum += InputAt(other, index);
    return sum;
  }

  int rank;
  int size;
  int64_t part;
};

struct Kind {
  enum class Output { kInPlace, kWhole, kPart };

  absl::string_view name;
  bool input_is_part;
  Output output;
  // How many times the bytes cross a rank's link, as a multiple of (ranks - 1) / ranks. 0 is once.
  int crossings;
  absl::StatusOr<Task> (*run)(const Group&, const Tensor& out, const Tensor& in);
  float (*expected)(const Place&, int64_t index);
};

constexpr auto kKinds = std::to_array<Kind>({
    {"all_gather", true, Kind::Output::kWhole, 1,
     [](const Group& group, const Tensor& out, const Tensor& in) {
       return group.AllGather(out, in);
     },
     [](const Place& at, int64_t i) {
       return InputAt(static_cast<int>(i / at.part), i % at.part);
     }},
    {"all_reduce", false, Kind::Output::kInPlace, 2,
     [](const Group& group, const Tensor&, const Tensor& in) { return group.AllReduce(in); },
     [](const Place& at, int64_t i) { return at.SumAt(i); }},
    {"reduce_scatter", false, Kind::Output::kPart, 1,
     [](const Group& group, const Tensor& out, const Tensor& in) {
       return group.ReduceScatter(out, in);
     },
     [](const Place& at, int64_t i) { return at.SumAt(at.rank * at.part + i); }},
    {"broadcast", false, Kind::Output::kInPlace, 0,
     [](const Group& group, const Tensor&, const Tensor& in) { return group.Broadcast(in, 0); },
     [](const Place&, int64_t i) { return InputAt(0, i); }},
    {"all_to_all", false, Kind::Output::kWhole, 1,
     [](const Group& group, const Tensor& out, const Tensor& in) {
       return group.AllToAll(out, in);
     },
     [](const Place& at, int64_t i) {
       return InputAt(static_cast<int>(i / at.part), at.rank * at.part + i % at.part);
     }},
});

struct Rank {
  Client client;
  std::string device;
  std::optional<Group> group;
};

struct Outcome {
  std::vector<double> seconds;
  int64_t wrong_count = 0;
};

// Runs `work` for all ranks at once. One that fails ends its client, which releases the others.
absl::Status OnEveryRank(std::vector<Rank>& ranks, absl::FunctionRef<absl::Status(int)> work) {
  std::vector<std::future<absl::Status>> running;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    running.push_back(std::async(std::launch::async, [&, rank] {
      const absl::Status status = work(rank);
      if (!status.ok()) ranks[rank].client.Abort();
      return Annotate(status, absl::StrCat("rank ", rank));
    }));
  }
  absl::Status cause;
  absl::Status symptom;
  for (auto& rank : running) {
    const absl::Status status = rank.get();
    (absl::IsAborted(status) ? symptom : cause).Update(status);
  }
  return cause.ok() ? symptom : cause;
}

absl::StatusOr<std::vector<Rank>> JoinRanks(const ConnectOptions& connect,
                                            const BenchOptions& options) {
  FERRY_ASSIGN_OR_RETURN(const Client first, Client::Connect(connect));
  FERRY_ASSIGN_OR_RETURN(const v1::NodeStatus status, first.GetStatus());
  if (status.members().empty()) return absl::UnavailableError(status.coordinator_error());
  const bool is_known = std::ranges::count(status.members(), status.name(), &v1::Member::name) == 1;
  std::vector<Rank> ranks;
  for (const v1::Member& member : status.members()) {
    ConnectOptions own = connect;
    if (!is_known || member.name() != status.name()) own.address = member.address();
    const std::string name = Quote(member.name());
    absl::PrintF("# ranks %d to %d on node %s, called from here at %s\n", ranks.size(),
                 ranks.size() + options.ranks_per_node - 1, name, Printable(own.address, 256));
    for (int i = 0; i < options.ranks_per_node; ++i) {
      const absl::StatusOr<Client> client = Client::Connect(own);
      FERRY_RETURN_IF_ERROR(Annotate(client.status(), "node " + name));
      ranks.push_back({*client, options.on_gpus ? absl::StrCat("cuda:", i) : "cpu"});
    }
  }
  const std::string name = "bench-" + RandomSecret();
  FERRY_RETURN_IF_ERROR(OnEveryRank(ranks, [&](int rank) -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(ranks[rank].group,
                           ranks[rank].client.JoinGroup(name, rank, static_cast<int>(ranks.size()),
                                                        {.timeout = absl::Seconds(120)}));
    return absl::OkStatus();
  }));
  return ranks;
}

// The first call warms up. The last starts from fresh operands, and is checked.
absl::StatusOr<Outcome> Measure(const Kind& kind, const Rank& own, int64_t part, int repeats) {
  const Group& group = *own.group;
  const Place place = {group.rank(), group.size(), part};
  std::vector<float> input(kind.input_is_part ? part : part * place.size);
  for (int64_t i = 0; i < std::ssize(input); ++i) input[i] = InputAt(place.rank, i);
  std::vector<float> output(kind.output == Kind::Output::kPart ? part : part * place.size);
  FERRY_ASSIGN_OR_RETURN(const Tensor in,
                         own.client.Zeros({std::ssize(input)}, kDType, {own.device}));
  Tensor out = in;
  if (kind.output != Kind::Output::kInPlace) {
    FERRY_ASSIGN_OR_RETURN(out, own.client.Zeros({std::ssize(output)}, kDType, {own.device}));
  }

  Outcome outcome;
  for (int run = 0; run <= repeats; ++run) {
    if (run == 0 || run == repeats) {
      FERRY_RETURN_IF_ERROR(in.Write(input.data(), in.nbytes()));
      FERRY_RETURN_IF_ERROR(group.Barrier().status());
    }
    const absl::Time start = absl::Now();
    FERRY_ASSIGN_OR_RETURN(const Task task, kind.run(group, out, in));
    FERRY_RETURN_IF_ERROR(task.Synchronize());
    if (run > 0) outcome.seconds.push_back(absl::ToDoubleSeconds(absl::Now() - start));
  }
  FERRY_RETURN_IF_ERROR(out.Read(output.data(), out.nbytes()));
  for (int64_t i = 0; i < std::ssize(output); ++i) {
    outcome.wrong_count += output[i] != kind.expected(place, i) ? 1 : 0;
  }
  return outcome;
}

// Returns how many elements were wrong.
absl::StatusOr<int64_t> PrintRow(const Kind& kind, std::vector<Rank>& ranks, int64_t size,
                                 int repeats) {
  const int64_t rank_count = std::ssize(ranks);
  const int64_t part = std::max<int64_t>(size / SizeOf(kDType) / rank_count, 1);
  std::vector<Outcome> outcomes(rank_count);
  FERRY_RETURN_IF_ERROR(OnEveryRank(ranks, [&](int rank) -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(outcomes[rank], Measure(kind, ranks[rank], part, repeats));
    return absl::OkStatus();
  }));
  double seconds = 0;
  int64_t wrong_count = 0;
  for (const Outcome& outcome : outcomes) {
    seconds = std::max(seconds, Median(outcome.seconds));
    wrong_count += outcome.wrong_count;
  }
  const int64_t bytes = part * rank_count * SizeOf(kDType);
  const double bandwidth = static_cast<double>(bytes) / 1e9 / seconds;
  const double others = 1 - 1 / static_cast<double>(rank_count);
  absl::PrintF("%14d %12d %8s %10.1f %8.2f %8.2f %7d\n", bytes, part * rank_count, NameOf(kDType),
               seconds * 1e6, bandwidth,
               bandwidth * (kind.crossings > 0 ? kind.crossings * others : 1), wrong_count);
  std::fflush(stdout);
  return wrong_count;
}

}  // namespace

bool IsCollectiveBench(absl::string_view name) {
  return std::ranges::count(kKinds, name, &Kind::name) > 0;
}

absl::Status BenchCollectives(const ConnectOptions& connect, const BenchOptions& options) {
  std::vector<Rank> ranks;
  int64_t wrong_count = 0;
  for (const Kind& kind : kKinds) {
    if (!options.Includes(kind.name)) continue;
    if (ranks.empty()) {
      FERRY_ASSIGN_OR_RETURN(ranks, JoinRanks(connect, options));
    }
    absl::PrintF("#\n# %s on %s: the slowest rank's median of %d calls\n", kind.name,
                 options.on_gpus ? "GPUs" : "the host", options.repeats);
    constexpr char kHeader[] = "# %12s %12s %8s %10s %8s %8s %7s\n";
    absl::PrintF(kHeader, "size", "count", "type", "time", "algbw", "busbw", "#wrong");
    absl::PrintF(kHeader, "(B)", "(elements)", "", "(us)", "(GB/s)", "(GB/s)", "");
    for (int64_t size = options.min_bytes;; size *= 4) {
      FERRY_ASSIGN_OR_RETURN(
          const int64_t wrong,
          PrintRow(kind, ranks, std::min(size, options.max_bytes), options.repeats));
      wrong_count += wrong;
      if (size >= options.max_bytes) break;
    }
  }
  if (wrong_count == 0) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(wrong_count, " elements were wrong; check the nodes' memory and network"));
}

}  // namespace ferry::cli
