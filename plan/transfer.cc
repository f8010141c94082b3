#include "plan/transfer.h"

#include <map>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "core/text.h"
#include "plan/holdings.h"
#include "plan/overlay.h"

namespace ferry {
namespace {

absl::Status Charge(const RankLayout& rank, PlanBudget& budget) {
  int64_t steps = 0;
  for (const Piece& piece : rank.pieces) {
    const int axes = piece.box.axis_count();
    const int most_fragments = piece.flat ? 2 * axes : 1;
    steps += int64_t{8} * axes * most_fragments;
  }
  return budget.Spend(steps);
}

// In a target, pieces that overlap in a buffer would be written twice.
absl::Status CheckApart(const RankLayout& rank, int rank_index, PlanBudget& budget) {
  std::vector<std::vector<Box>> places(rank.buffers.size());
  for (const Piece& piece : rank.pieces) {
    if (Box place = PlaceOf(piece); place.numel() > 0) {
      places[piece.buffer].push_back(std::move(place));
    }
  }
  std::vector<int> found;
  for (size_t buffer = 0; buffer < places.size(); ++buffer) {
    const int count = static_cast<int>(places[buffer].size());
    if (count < 2) continue;
    const BoxTree tree(std::move(places[buffer]));
    for (int i = 0; i < count; ++i, found.clear()) {
      FERRY_RETURN_IF_ERROR(budget.Spend(tree.Find(tree.box(i), found)));
      if (found.size() == 1) continue;
      return InvalidArgument("rank %d has pieces at both %s and %s of its buffer %s; move one",
                             rank_index, tree.box(found[0]).ToString(),
                             tree.box(found[1]).ToString(), Quote(rank.buffers[buffer].name));
    }
  }
  return absl::OkStatus();
}

// Chooses among the replicas of a box, for one receiving node.
class Balancer {
 public:
  // Nodes break ties in different ways, by their `ordinal`, or all would ask one rank first.
  Balancer(int node, int ordinal) : node_(node), ordinal_(ordinal) {}

  const Replica& Choose(const Holding& holding, int64_t bytes) {
    absl::Span<const Replica> replicas = holding.On(node_);
    if (replicas.empty()) replicas = holding.replicas;
    const size_t count = replicas.size();
    const size_t step = StepThrough(count);
    const Replica* best = nullptr;
    std::pair<double, double> least;
    for (size_t i = 0; i < std::min(count, kMostCompared); ++i) {
      const Replica& replica = replicas[(ordinal_ + turn_ + i) * step % count];
      const std::pair load(by_node_[replica.node], by_rank_[replica.rank]);
      if (best != nullptr && load >= least) continue;
      best = &replica;
      least = load;
    }
    if (count > kMostCompared) ++turn_;
    by_node_[best->node] += static_cast<double>(bytes);
    by_rank_[best->rank] += static_cast<double>(bytes);
    return *best;
  }

 private:
  // With more replicas than this, compares only a window that moves on with each choice.
  static constexpr size_t kMostCompared = 8;

  // A stride that visits every replica. It is long, because adjacent ranks tend to share a node.
  static size_t StepThrough(size_t count) {
    size_t step = count * 5 / 8 + 1;
    while (std::gcd(step, count) != 1) ++step;
    return step;
  }

  const int node_;
  const size_t ordinal_;
  size_t turn_ = 0;
  absl::flat_hash_map<int, double> by_node_;
  absl::flat_hash_map<int, double> by_rank_;
};

class Planner {
 public:
  Planner(const Layout& source, const Layout& target, PlanBudget& budget)
      : source_(source), target_(target), holdings_(source), budget_(budget) {
    for (int i = 0; const TensorSpec& tensor : source.tensors) source_tensors_[tensor.name] = i++;
  }

  absl::StatusOr<NodePlan> PlanNode(int node, int ordinal, const std::vector<int>& ranks) {
    std::map<int, std::vector<Fragment>> wanted;  // By tensor.
    for (const int index : ranks) {
      const RankLayout& rank = target_.ranks[index];
      FERRY_RETURN_IF_ERROR(Charge(rank, budget_));
      FERRY_RETURN_IF_ERROR(Annotate(CheckApart(rank, index, budget_), "the target layout"));
      for (const Piece& piece : rank.pieces) AddFragments(piece, rank, index, wanted[piece.tensor]);
    }
    NodePlan plan = {node};
    Balancer balancer(node, ordinal);
    for (const auto& [tensor, wants] : wanted) {
      if (!wants.empty()) FERRY_RETURN_IF_ERROR(PlanTensor(tensor, wants, balancer, plan));
    }
    plan.transfers.shrink_to_fit();
    return plan;
  }

 private:
  absl::StatusOr<int> FindInSource(const TensorSpec& tensor, int rank) const {
    const auto found = source_tensors_.find(tensor.name);
    if (found == source_tensors_.end()) {
      return InvalidArgument("rank %d wants %s, which the source lacks; give layouts of one model",
                             rank, Quote(tensor.name));
    }
    const TensorSpec& given = source_.tensors[found->second];
    if (given.dtype == tensor.dtype && given.shape == tensor.shape) return found->second;
    return InvalidArgument("%s is %s in the source and %s in the target; give layouts of one model",
                           Quote(tensor.name), FormatTensor(given.dtype, given.shape),
                           FormatTensor(tensor.dtype, tensor.shape));
  }

  absl::Status PlanTensor(int index, const std::vector<Fragment>& wants, Balancer& balancer,
                          NodePlan& plan) {
    const TensorSpec& tensor = target_.tensors[index];
    FERRY_ASSIGN_OR_RETURN(const int in_source, FindInSource(tensor, wants[0].place.rank));
    FERRY_ASSIGN_OR_RETURN(const std::vector<const Holding*> holdings,
                           holdings_.Near(in_source, wants, budget_));
    std::vector<int64_t> written(wants.size());
    FERRY_RETURN_IF_ERROR(Overlay(
        tensor.shape, wants, holdings, plan.node, budget_,
        [&](const Box& cell, absl::Span<const Fragment* const> wanters, const Holding* holding) {
          if (holding == nullptr) {
            return InvalidArgument(
                "rank %d wants %s of %s, which no rank of the source holds; add the missing shard",
                wanters[0]->place.rank, cell.ToString(), Quote(tensor.name));
          }
          const int64_t count = cell.numel();
          const Replica& replica = balancer.Choose(*holding, count * SizeOf(tensor.dtype));
          Transfer& transfer =
              plan.transfers.emplace_back(index, cell, holdings_.Locate(replica, cell));
          for (const Fragment* want : wanters) {
            transfer.to.push_back(want->At(cell));
            written[want - wants.data()] += count;
          }
          return budget_.AddCopies(std::ssize(wanters));
        }));
    // Cells are disjoint, so this shows that each element is written once.
    if (std::ranges::equal(written, wants, {}, {},
                           [](const Fragment& want) { return want.box.numel(); })) {
      return absl::OkStatus();
    }
    return absl::InternalError("the plan for " + Quote(tensor.name) + " does not add up");
  }

  const Layout& source_;
  const Layout& target_;
  absl::flat_hash_map<absl::string_view, int> source_tensors_;
  Holdings holdings_;
  PlanBudget& budget_;
};

absl::Status Plan(const Layout& source, const Layout& target, const TransferOptions& options,
                  bool limit_each_node, absl::FunctionRef<void(NodePlan)> visit) {
  FERRY_RETURN_IF_ERROR(Annotate(CheckLayout(source), "the source layout"));
  FERRY_RETURN_IF_ERROR(Annotate(CheckLayout(target), "the target layout"));
  std::map<int, std::vector<int>> ranks_by_node;
  for (int i = 0; const RankLayout& rank : target.ranks) ranks_by_node[rank.node].push_back(i++);
  if (options.node && !ranks_by_node.contains(*options.node)) {
    return InvalidArgument("no rank of the target is on node %d; give a node that has one",
                           *options.node);
  }

  PlanBudget budget(options.max_copies);
  for (const RankLayout& rank : source.ranks) FERRY_RETURN_IF_ERROR(Charge(rank, budget));
  Planner planner(source, target, budget);
  for (int ordinal = 0; const auto& [node, ranks] : ranks_by_node) {
    if (options.node.value_or(node) == node) {
      if (limit_each_node) budget = PlanBudget(options.max_copies);
      FERRY_ASSIGN_OR_RETURN(NodePlan share, planner.PlanNode(node, ordinal, ranks));
      visit(std::move(share));
    }
    ++ordinal;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TransferPlan> PlanTransfer(const Layout& source, const Layout& target,
                                          const TransferOptions& options) {
  TransferPlan plan;
  FERRY_RETURN_IF_ERROR(Plan(source, target, options, /*limit_each_node=*/false,
                             [&](NodePlan share) { plan.push_back(std::move(share)); }));
  return plan;
}

absl::Status PlanEachNode(const Layout& source, const Layout& target,
                          const TransferOptions& options, absl::FunctionRef<void(NodePlan)> visit) {
  return Plan(source, target, options, /*limit_each_node=*/true, visit);
}

Array ViewOf(const Box& box, const BufferPlace& place, void* buffer, DType dtype) {
  return {.data = static_cast<std::byte*>(buffer) + place.offset * SizeOf(dtype),
          .dtype = dtype,
          .shape = {box.shape.begin(), box.shape.end()},
          .strides = {place.strides.begin(), place.strides.end()}};
}

std::vector<Interval> IntervalsOf(const Box& box, const BufferPlace& place) {
  std::vector<StridedAxis> axes =
      MergedAxes({.shape = {box.shape.begin(), box.shape.end()},
                  .strides = {place.strides.begin(), place.strides.end()}});
  const bool has_runs = axes[0].stride_bytes == 1;
  std::vector<Interval> intervals = {{place.offset, place.offset + (has_runs ? axes[0].size : 1)}};
  for (const auto [size, stride] : absl::MakeSpan(axes).subspan(has_runs ? 1 : 0)) {
    const int64_t count = std::ssize(intervals);
    for (int64_t i = 0; i < count * (size - 1); ++i) {
      intervals.push_back({intervals[i].start + stride, intervals[i].end + stride});
    }
  }
  return intervals;
}

}  // namespace ferry
