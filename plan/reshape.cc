#include "plan/reshape.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/limits.h"
#include "core/text.h"

namespace ferry {
namespace {

struct Axis {
  absl::string_view name;
  int32_t Topology::* degree;
};
constexpr std::array<Axis, 3> kAxes = {
    {{"pp", &Topology::pp}, {"tp", &Topology::tp}, {"dp", &Topology::dp}}};

std::string DivisorsUpTo(int32_t number, int32_t largest) {
  std::vector<int32_t> divisors;
  for (int32_t d = 1; d <= largest; ++d) {
    if (number % d == 0) divisors.push_back(d);
  }
  return absl::StrJoin(divisors, ", ");
}

// How many source files one (pp, tp) cell of the target holds, before the dp cut.
int32_t FilesPerCell(const Topology& source, const Topology& target) {
  return source.pp / target.pp * (source.tp / target.tp) * source.dp;
}

}  // namespace

absl::StatusOr<Topology> Topology::Parse(absl::string_view text) {
  Topology topology;
  std::set<absl::string_view> seen;
  for (absl::string_view field : absl::StrSplit(text, ',')) {
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(field, absl::MaxSplits('=', 1));
    const absl::string_view name = absl::StripAsciiWhitespace(parts.first);
    const auto* axis = std::ranges::find(kAxes, name, &Axis::name);
    if (axis == kAxes.end() || !seen.insert(name).second ||
        !absl::SimpleAtoi(parts.second, &(topology.*axis->degree))) {
      return InvalidArgument("cannot read %s in %s; give each degree once, like pp=2,tp=2,dp=1",
                             Quote(field), Quote(text));
    }
  }
  return topology;
}

std::string Topology::ToString() const { return absl::StrFormat("pp=%d,tp=%d,dp=%d", pp, tp, dp); }

absl::Status CheckReshape(const Topology& source, const Topology& target) {
  int64_t file_count = 1;
  for (const auto& [name, degree] : kAxes) {
    const int32_t from = source.*degree;
    const int32_t to = target.*degree;
    if (from < 1 || to < 1) {
      return InvalidArgument("%s: cannot reshape %d to %d; a degree is at least 1", name, from, to);
    }
    if (to > from) {
      return InvalidArgument(
          "%s: cannot grow from %d to %d, since a reshape only merges files; "
          "choose at most %d",
          name, from, to, from);
    }
    file_count *= from;
    if (file_count > kMaxReshapeFiles) {
      return InvalidArgument("%s: the source %s has more files than the limit of %d", name,
                             source.ToString(), kMaxReshapeFiles);
    }
  }
  if (source.tp % target.tp != 0) {
    return InvalidArgument("tp: %d does not divide the source's %d; choose one of %s", target.tp,
                           source.tp, DivisorsUpTo(source.tp, source.tp));
  }
  if (source.pp % target.pp != 0) {
    return InvalidArgument(
        "pp: %d does not divide the source's %d, so a stage would be split; choose one of %s",
        target.pp, source.pp, DivisorsUpTo(source.pp, source.pp));
  }
  if (const int32_t files = FilesPerCell(source, target); files % target.dp != 0) {
    return InvalidArgument(
        "dp: %d does not divide the %d files of each merged (pp, tp) cell; choose one of %s",
        target.dp, files, DivisorsUpTo(files, source.dp));
  }
  return absl::OkStatus();
}

absl::StatusOr<ReshapeMap> PlanReshape(const Topology& source, const Topology& target) {
  FERRY_RETURN_IF_ERROR(CheckReshape(source, target));
  const int32_t merged_stages = source.pp / target.pp;
  const int32_t merged_shards = source.tp / target.tp;
  const int32_t files_per_rank = FilesPerCell(source, target) / target.dp;

  ReshapeMap map(target.dp,
                 {static_cast<size_t>(target.pp), std::vector<std::vector<int32_t>>(target.tp)});
  for (int32_t pp = 0; pp < target.pp; ++pp) {
    for (int32_t tp = 0; tp < target.tp; ++tp) {
      // A cell lists its files by stage, then shard, then replica; the dp ranks take equal runs.
      int32_t position = 0;
      for (int32_t stage = pp * merged_stages; stage < (pp + 1) * merged_stages; ++stage) {
        for (int32_t shard = tp * merged_shards; shard < (tp + 1) * merged_shards; ++shard) {
          for (int32_t replica = 0; replica < source.dp; ++replica) {
            map[position++ / files_per_rank][pp][tp].push_back(
                (replica * source.pp + stage) * source.tp + shard);
          }
        }
      }
    }
  }
  return map;
}

}  // namespace ferry
