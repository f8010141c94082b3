#include "plan/transfer.h"

#include <map>
#include <set>

#include "plan/summary.h"
#include "tests/harness/matchers.h"
#include "tests/harness/random_layouts.h"

namespace ferry {
namespace {

// The numbers of the elements that the ranks on a node have, or any rank.
std::set<int32_t> ElementsOf(const FilledLayout& filled, std::optional<int> node = std::nullopt) {
  std::set<int32_t> elements;
  for (size_t rank = 0; rank < filled.contents.size(); ++rank) {
    if (node && *node != filled.layout.ranks[rank].node) continue;
    for (const auto& buffer : filled.contents[rank]) elements.insert(buffer.begin(), buffer.end());
  }
  elements.erase(kPadding);
  return elements;
}

int64_t OffsetOf(int64_t number, const Box& box, const BufferPlace& place) {
  int64_t offset = place.offset;
  for (size_t axis = box.shape.size(); axis-- > 0; number /= box.shape[axis]) {
    offset += number % box.shape[axis] * place.strides[axis];
  }
  return offset;
}

// Runs a plan one element at a time.
void CheckPlan(const FilledLayout& source, const FilledLayout& target, const TransferPlan& plan) {
  auto result = target.contents;
  for (auto& rank : result) {
    for (auto& buffer : rank) std::ranges::fill(buffer, kPadding);
  }
  for (const auto& [node, transfers] : plan) {
    const std::set<int32_t> local = ElementsOf(source, node);
    std::set<int32_t> received;
    for (const auto& [tensor, box, from, places] : transfers) {
      for (int64_t i = 0; i < box.numel(); ++i) {
        const int32_t value = source.contents[from.rank][from.buffer].at(OffsetOf(i, box, from));
        ASSERT_NE(value, kPadding);
        ASSERT_TRUE(received.insert(value).second) << "it comes to the node twice";
        ASSERT_EQ(source.layout.ranks[from.rank].node == node, local.contains(value));
        for (const BufferPlace& to : places) {
          ASSERT_EQ(target.layout.ranks[to.rank].node, node);
          ASSERT_EQ(std::exchange(result[to.rank][to.buffer].at(OffsetOf(i, box, to)), value),
                    kPadding);
        }
      }
    }
  }
  ASSERT_EQ(result, target.contents);
}

TEST(TransferTest, RandomLayoutsMatchTheOracle) {
  int refused = 0;
  for (int seed = 0; seed < 3000; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::vector<TensorSpec> tensors = RandomTensors(random);
    const FilledLayout source = RandomLayout(tensors, /*complete=*/seed % 4 > 0, random);
    const FilledLayout target = RandomLayout(tensors, /*complete=*/seed % 2 > 0, random);
    const absl::StatusOr<TransferPlan> plan = PlanTransfer(source.layout, target.layout);
    if (!std::ranges::includes(ElementsOf(source), ElementsOf(target))) {
      ASSERT_THAT(plan, IsInvalid("which no rank of the source holds"));
      ++refused;
      continue;
    }
    ASSERT_NO_FATAL_FAILURE(CheckPlan(source, target, Must(plan)));
    for (const NodePlan& share : *plan) {
      ASSERT_TRUE(Must(PlanTransfer(source.layout, target.layout, {share.node})) ==
                  TransferPlan{share});
    }
  }
  EXPECT_GT(refused, 100);
}

// Each rank has one box of each tensor, and a node of its own.
Layout OfBoxes(const Shape& shape, const std::vector<Box>& boxes, int first_node = 0,
               int tensor_count = 1) {
  Layout layout;
  for (int i = 0; i < tensor_count; ++i) {
    layout.tensors.push_back({"w" + std::to_string(i), DType::kUInt8, shape});
  }
  for (const Box& box : boxes) {
    RankLayout& rank = layout.ranks.emplace_back(first_node++);
    for (int i = 0; const TensorSpec& tensor : layout.tensors) {
      rank.buffers.push_back({tensor.name, tensor.dtype, {box.shape.begin(), box.shape.end()}});
      rank.pieces.push_back(
          {.tensor = i, .box = box, .buffer = i, .position = Index(shape.size())});
      ++i;
    }
  }
  return layout;
}

TEST(TransferTest, ReplicasShareTheLoad) {
  const Box whole = {{0}, {100}};
  for (const auto& [replicas, readers, tensors] :
       {std::tuple(4, 1, 12), {4, 8, 1}, {6, 3, 2}, {200, 1, 200}, {200, 200, 1}}) {
    Layout source = OfBoxes({100}, std::vector(replicas, whole), 0, tensors);
    for (RankLayout& rank : source.ranks) rank.node /= 2;
    const Layout target = OfBoxes({100}, std::vector(readers, whole), 1000, tensors);
    std::map<int, int> reads;
    for (const NodePlan& node : Must(PlanTransfer(source, target))) {
      for (const Transfer& transfer : node.transfers) ++reads[transfer.from.rank];
    }
    const int fair = readers * tensors / replicas;
    for (const auto& [rank, count] : reads) {
      EXPECT_LE(count, fair + (fair == 1 && tensors > 1 ? 1 : 0)) << replicas << " " << readers;
    }
  }
}

TEST(TransferTest, CostFollowsOverlapsAndNotElements) {
  // 4,000 strips of 2^44 elements, each cut at another row: their edges cross in 16 million places.
  constexpr int64_t kStrips = 4000;
  constexpr int64_t kRows = int64_t{1} << 32;
  constexpr int64_t kWidth = 4096;
  std::vector<Box> held;
  std::vector<Box> wanted;
  for (int64_t i = 0; i < kStrips; ++i) {
    held.push_back({{0, i * kWidth}, {i + 1, kWidth}});
    held.push_back({{i + 1, i * kWidth}, {kRows - i - 1, kWidth}});
    wanted.push_back({{0, i * kWidth}, {kRows, kWidth}});
  }
  const Shape shape = {kRows, kStrips * kWidth};
  const Layout source = OfBoxes(shape, held);
  Layout target = OfBoxes(shape, wanted, 10'000);
  for (const bool on_one_node : {false, true}) {
    for (RankLayout& rank : target.ranks) rank.node = on_one_node ? 10'000 : rank.node;
    const TransferPlan plan = Must(PlanTransfer(source, target, {.max_copies = 4 * kStrips}));
    EXPECT_EQ(Summarize(source, target, plan).transfer_count, 2 * kStrips);
  }
}

TEST(TransferTest, APlanPastItsLimitIsRefused) {
  std::vector<Box> rows;
  std::vector<Box> columns;
  for (int64_t i = 0; i < 100; ++i) {
    rows.push_back({{i, 0}, {1, 100}});
    columns.push_back({{0, i}, {100, 1}});
  }
  const Layout source = OfBoxes({100, 100}, rows);
  const Layout target = OfBoxes({100, 100}, columns);
  EXPECT_OK(PlanTransfer(source, target, {.max_copies = 10'000}));
  EXPECT_THAT(PlanTransfer(source, target, {.max_copies = 9'999}),
              Fails(absl::StatusCode::kResourceExhausted, "9999 copies", "one node at a time"));
  size_t count = 0;
  Must(PlanEachNode(source, target, {.max_copies = 100},
                    [&](const NodePlan& share) { count += share.transfers.size(); }));
  EXPECT_EQ(count, 10'000);
}

TEST(TransferTest, SaysWhatIsWrongWithALayout) {
  const Layout good = OfBoxes({4, 6}, {{{0, 0}, {2, 6}}, {{2, 0}, {2, 6}}});
  const auto with = [&](auto change) {
    Layout bad = good;
    change(bad, bad.ranks[1].pieces[0]);
    const absl::Status as_source = PlanTransfer(bad, good).status();
    return as_source.ok() ? PlanTransfer(good, bad).status() : as_source;
  };
  EXPECT_THAT(with([](Layout&, Piece& p) { p.box.shape[1] = 5; }),
              IsInvalid("rank 1 wants [2:4, 5:6] of 'w0'"));
  EXPECT_THAT(with([](Layout&, Piece& p) { p.box.offset[0] = INT64_MAX; }),
              IsInvalid("the source layout: rank 1: piece 0", "do not fit in 'w0'"));
  EXPECT_THAT(with([](Layout&, Piece& p) { p.box.shape[0] = -1; }), IsInvalid("do not fit"));
  EXPECT_THAT(with([](Layout&, Piece& p) { p.box.offset.clear(); }), IsInvalid("do not fit"));
  EXPECT_THAT(with([](Layout&, Piece& p) { p.position = {0}; }), IsInvalid("do not fit"));
  EXPECT_THAT(with([](Layout&, Piece& p) { p.position = {0, 1}; }), IsInvalid("do not fit"));
  EXPECT_THAT(with([](Layout&, Piece& p) { p.transposed = true; }), IsInvalid("[6,2] elements"));
  EXPECT_THAT(with([](Layout&, Piece& p) { p.flat = {{0, 13}}; }), IsInvalid("[0, 13)"));
  EXPECT_THAT(with([](Layout&, Piece& p) { p.tensor = 1; }), IsInvalid("tensor 1 of 1"));
  EXPECT_THAT(with([](Layout&, Piece& p) { p.buffer = -1; }), IsInvalid("buffer -1 of 1"));
  EXPECT_THAT(with([](Layout& l, Piece p) { l.ranks[1].pieces.push_back(p); }),
              IsInvalid("rank 1 has pieces at both"));
  EXPECT_THAT(with([](Layout& l, Piece&) { l.tensors[0].name = "v"; }),
              IsInvalid("'w0', which the source lacks"));
  EXPECT_THAT(with([](Layout& l, Piece&) { l.tensors[0].shape[0] = 5; }),
              IsInvalid("uint8[5,6] in the source and uint8[4,6] in the target"));
  EXPECT_THAT(with([](Layout& l, Piece&) { l.tensors.push_back({"w0"}); }),
              IsInvalid("two tensors are called 'w0'"));
  EXPECT_THAT(with([](Layout& l, Piece&) { l.tensors[0].dtype = DType::kInt8; }),
              IsInvalid("one dtype"));
  EXPECT_THAT(PlanTransfer(good, good, {.node = 2}), IsInvalid("node 2"));
}

}  // namespace
}  // namespace ferry
