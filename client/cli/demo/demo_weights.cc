#include "client/cli/demo/demo_weights.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "client/cli/reference.h"
#include "core/limits.h"

namespace ferry::cli {
namespace {

constexpr int64_t kBucketBytes = 64 * kMiB;

Checkpoint GenerateWeights() {
  constexpr int64_t kHidden = 512;
  Checkpoint model;
  const auto add = [&](std::string name, Shape shape) {
    model.tensors.push_back({std::move(name), DType::kFloat32, std::move(shape)});
  };
  add("embedding", {32'003, kHidden});
  for (int layer = 0; layer < 4; ++layer) {
    add(absl::StrCat(layer, ".norm"), {kHidden});
    add(absl::StrCat(layer, ".qkv"), {3 * kHidden, kHidden});
    add(absl::StrCat(layer, ".out"), {kHidden, kHidden});
    add(absl::StrCat(layer, ".up"), {4 * kHidden, kHidden});
    add(absl::StrCat(layer, ".down"), {kHidden, 4 * kHidden});
  }
  const auto buffers = std::make_shared<std::vector<std::vector<std::byte>>>();
  for (NamedTensor& tensor : model.tensors) {
    std::vector<std::byte>& bytes =
        buffers->emplace_back(ElementCount(tensor.shape) * SizeOf(tensor.dtype));
    FillWithWeights(tensor.dtype, buffers->size(), absl::MakeSpan(bytes));
    tensor.bytes = bytes;
  }
  model.memory = buffers;
  return model;
}

}  // namespace

absl::StatusOr<Checkpoint> LoadDemoWeights(const std::string& path) {
  return path.empty() ? GenerateWeights() : ReadSafetensors(path);
}

int64_t Bucket::numel() const {
  int64_t bytes = 0;
  for (const auto& piece : pieces) bytes += std::ssize(piece);
  return bytes / SizeOf(dtype);
}

std::vector<Interval> Bucket::IntervalsOfFile(int file, int file_count) const {
  std::vector<Interval> intervals;
  int64_t start = 0;
  for (const auto& piece : pieces) {
    const int64_t count = std::ssize(piece) / SizeOf(dtype);
    intervals.push_back(
        {start + count * file / file_count, start + count * (file + 1) / file_count});
    start += count;
  }
  return intervals;
}

void Bucket::CopyTo(std::byte* flat) const {
  for (const auto& piece : pieces) flat = std::ranges::copy(piece, flat).out;
}

std::vector<Bucket> CutIntoBuckets(const Checkpoint& checkpoint) {
  std::map<DType, std::vector<absl::Span<const std::byte>>> by_dtype;
  for (const NamedTensor& tensor : checkpoint.tensors) {
    by_dtype[tensor.dtype].push_back(tensor.bytes);
  }

  std::vector<Bucket> buckets;
  for (const auto& [dtype, tensors] : by_dtype) {
    size_t room = 0;
    for (absl::Span<const std::byte> rest : tensors) {
      while (!rest.empty()) {
        if (room == 0) {
          buckets.push_back({dtype});
          room = kBucketBytes;
        }
        const size_t size = std::min(room, rest.size());
        buckets.back().pieces.push_back(rest.first(size));
        rest.remove_prefix(size);
        room -= size;
      }
    }
  }
  return buckets;
}

}  // namespace ferry::cli
