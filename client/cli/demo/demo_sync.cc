#include "client/cli/demo/demo_sync.h"

#include <algorithm>

#include "core/text.h"

namespace ferry::cli {
namespace {

constexpr char kModel[] = "demo";
constexpr int64_t kMostBytes = 128 * kMiB;

}  // namespace

DemoSync::DemoSync(Client client, int rank, int rank_count, const Checkpoint& checkpoint)
    : client_(std::move(client)),
      size_(rank_count / 2),
      rank_(rank % size_),
      is_trainer_(rank < size_) {
  int64_t total = 0;
  for (const NamedTensor& tensor : checkpoint.tensors) {
    if (tensor.bytes.empty() || total + std::ssize(tensor.bytes) > kMostBytes) continue;
    total += std::ssize(tensor.bytes);
    const int64_t rows = tensor.shape.empty() ? 1 : tensor.shape[0];
    matrices_.push_back({tensor,
                         rows,
                         ElementCount(tensor.shape) / rows,
                         {tensor.bytes.begin(), tensor.bytes.end()}});
  }
  for (const Weight& weight : OwnPart()) own_bytes_ += std::get<Array>(weight.tensor).nbytes();
}

Interval DemoSync::ShareOf(int64_t count) const {
  return {count * rank_ / size_, count * (rank_ + 1) / size_};
}

StateDict DemoSync::OwnPart() {
  StateDict state;
  for (auto& [tensor, rows, columns, model, fetched] : matrices_) {
    const int64_t width = SizeOf(tensor.dtype);
    const auto [start, end] = ShareOf(is_trainer_ ? rows : columns);
    if (is_trainer_) {
      state.push_back(
          {tensor.name,
           Array{model.data() + start * columns * width, tensor.dtype, {end - start, columns}},
           Shard{{rows, columns}, {start, 0}}});
    } else {
      fetched.resize(rows * (end - start) * width);
      state.push_back({tensor.name, Array{fetched.data(), tensor.dtype, {rows, end - start}},
                       Shard{{rows, columns}, {0, start}}});
    }
  }
  return state;
}

void DemoSync::TakeStep() {
  ++version_;
  for (Matrix& matrix : matrices_) {
    const int64_t step = 100 * SizeOf(matrix.tensor.dtype);
    for (int64_t i = 0; i < std::ssize(matrix.model); i += step) matrix.model[i] ^= std::byte{1};
  }
}

absl::Status DemoSync::Publish() {
  if (!is_trainer_) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const Task commit, client_.Publish(kModel, OwnPart(),
                                                            {.version = version_,
                                                             .rank = rank_,
                                                             .size = size_,
                                                             .run = "demo",
                                                             .timeout = absl::Minutes(2)}));
  return commit.Wait();
}

absl::Status DemoSync::Fetch() {
  if (is_trainer_) return absl::OkStatus();
  const StateDict into = OwnPart();
  FERRY_ASSIGN_OR_RETURN(const Fetched fetched,
                         client_.Fetch(kModel, {.version = version_, .into = &into}));
  received_bytes_ = fetched.bytes_received();
  return absl::OkStatus();
}

absl::Status DemoSync::CheckFetched() const {
  if (is_trainer_) return absl::OkStatus();
  for (const auto& [tensor, rows, columns, model, fetched] : matrices_) {
    const int64_t width = SizeOf(tensor.dtype);
    const auto [start, end] = ShareOf(columns);
    const int64_t row_bytes = (end - start) * width;
    for (int64_t row = 0; row < rows; ++row) {
      const auto own = fetched.begin() + row * row_bytes;
      if (std::equal(own, own + row_bytes, model.begin() + (row * columns + start) * width))
        continue;
      return absl::DataLossError(
          absl::StrFormat("row %d of %s was fetched wrong", row, Quote(tensor.name)));
    }
  }
  return absl::OkStatus();
}

}  // namespace ferry::cli
