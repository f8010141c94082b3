#include "server/comm/ccl/ccl_plan.h"

#include <algorithm>
#include <optional>

namespace ferry::server {
namespace {

using Kind = CclCall::Kind;

// A reduction in the libraries' type and op codes.
struct Arithmetic {
  int type;
  int op;
  int64_t width;
};

std::optional<Arithmetic> ArithmeticOf(DType dtype, Reduction reduction) {
  using enum DType;
  using enum Reduction;
  // In the order of their codes.
  constexpr std::array kTypes = {kInt8,   kUInt8,   kInt32,   kUInt32,  kInt64,
                                 kUInt64, kFloat16, kFloat32, kFloat64, kBFloat16};
  constexpr std::array kOps = {kSum, kProd, kMax, kMin, kAvg};

  // NCCL's min and max drop a NaN, which would hide it from a trainer that looks for one.
  if ((reduction == kMin || reduction == kMax) && !IsIntegral(dtype)) return std::nullopt;
  if (dtype == kBool) {
    dtype = kUInt8;
    reduction = reduction == kSum ? kMax : reduction == kProd ? kMin : reduction;
  } else if (IsComplex(dtype) && reduction != kProd) {
    dtype = dtype == kComplex64 ? kFloat32 : kFloat64;
  }
  const auto* type = std::ranges::find(kTypes, dtype);
  const auto* op = std::ranges::find(kOps, reduction);
  if (type == kTypes.end() || op == kOps.end()) return std::nullopt;
  return Arithmetic{static_cast<int>(type - kTypes.begin()), static_cast<int>(op - kOps.begin()),
                    SizeOf(dtype)};
}

bool ArePacked(const std::vector<Block>& blocks) {
  const auto breaks = [](Block low, Block high) {
    return low.size() != high.size() || low.end() != high.begin();
  };
  return std::ranges::adjacent_find(blocks, breaks) == blocks.end();
}

std::vector<CclCall> PlanReduction(const Collective& collective, int rank,
                                   const RankBuffers& buffers, bool all_packed) {
  const Arithmetic arithmetic = *ArithmeticOf(collective.dtype, collective.reduction);
  std::byte* const out = buffers.outputs.empty() ? nullptr : buffers.outputs[0].data();
  const auto call = [&](Kind kind, Block in, int root) {
    std::byte* const result = kind == Kind::kReduce && root != rank ? nullptr : out;
    return CclCall{kind, in.data(),       result,       in.size() / arithmetic.width,
                   root, arithmetic.type, arithmetic.op};
  };
  const Block first = buffers.inputs[0];
  if (collective.kind == Collective::Kind::kAllReduce) return {call(Kind::kAllReduce, first, 0)};
  if (collective.has_root()) return {call(Kind::kReduce, first, collective.root)};
  if (all_packed) return {call(Kind::kReduceScatter, first, 0)};
  std::vector<CclCall> calls;
  for (int root = 0; const Block part : buffers.inputs) {
    calls.push_back(call(Kind::kReduce, part, root++));
  }
  return calls;
}

std::vector<CclCall> PlanAllGather(int rank, const RankBuffers& buffers, bool all_packed) {
  const Block own = buffers.inputs[0];
  if (all_packed) return {{Kind::kAllGather, own.data(), buffers.outputs[0].data(), own.size()}};
  std::vector<CclCall> calls;
  for (int root = 0; const Block part : buffers.outputs) {
    calls.push_back(
        {Kind::kBroadcast, (root == rank ? own : part).data(), part.data(), part.size(), root});
    ++root;
  }
  return calls;
}

std::vector<CclCall> PlanExchange(int rank, const RankBuffers& buffers) {
  std::vector<CclCall> calls;
  for (int peer = 0; peer < std::ssize(buffers.inputs); ++peer) {
    const Block in = buffers.inputs[peer];
    const Block out = buffers.outputs[peer];
    if (peer != rank) {
      calls.push_back({Kind::kSend, in.data(), nullptr, in.size(), peer});
      calls.push_back({Kind::kRecv, nullptr, out.data(), out.size(), peer});
    } else if (in.data() != out.data()) {
      calls.push_back({Kind::kCopy, in.data(), out.data(), in.size()});
    }
  }
  return calls;
}

std::vector<CclCall> Plan(const Collective& collective, int rank, const RankBuffers& buffers,
                          bool all_packed) {
  using enum Collective::Kind;
  if (collective.reduces()) return PlanReduction(collective, rank, buffers, all_packed);
  if (collective.kind == kAllGather || collective.kind == kAllGatherShared) {
    return PlanAllGather(rank, buffers, all_packed);
  }
  if (collective.kind != kBroadcast) return PlanExchange(rank, buffers);
  const Block block = (rank == collective.root ? buffers.inputs : buffers.outputs)[0];
  return {{Kind::kBroadcast, block.data(), block.data(), block.size(), collective.root}};
}

}  // namespace

bool CclServes(const Collective& collective) {
  return !collective.reduces() || ArithmeticOf(collective.dtype, collective.reduction);
}

bool IsPacked(const RankBuffers& buffers) {
  return ArePacked(buffers.inputs) && ArePacked(buffers.outputs);
}

std::vector<CclCall> PlanCalls(const Collective& collective, int rank, const RankBuffers& buffers,
                               bool all_packed) {
  std::vector<CclCall> calls = Plan(collective, rank, buffers, all_packed);
  // The peer drops its matching empty calls too.
  std::erase_if(calls, [](const CclCall& call) { return call.count == 0; });
  return calls;
}

}  // namespace ferry::server
