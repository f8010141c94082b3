#include "model/shard_writer.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <numeric>
#include <thread>

#include "core/mutex.h"
#include "kernels/copy/strided_copy.h"

namespace ferry {
namespace {

// Small enough to stay in the CPU cache between being filled and being written.
constexpr int64_t kChunkBytes = 2 * kMiB;
constexpr unsigned kMostThreads = 8;

// One transfer to one place, with its axes in the order in which the destination stores them.
struct Write {
  Write(const Transfer& transfer, const BufferPlace& place)
      : from{transfer.from.rank, transfer.from.buffer, transfer.from.offset},
        to{place.rank, place.buffer, place.offset} {
    std::vector<int> axes;
    for (int axis = 0; axis < transfer.box.axis_count(); ++axis) {
      if (transfer.box.shape[axis] > 1) axes.push_back(axis);
    }
    std::ranges::sort(axes, std::greater(), [&](int axis) { return place.strides[axis]; });
    for (const int axis : axes) {
      shape.push_back(transfer.box.shape[axis]);
      from.strides.push_back(transfer.from.strides[axis]);
      to.strides.push_back(place.strides[axis]);
    }
  }

  // How many of its elements lie before an element of the destination.
  int64_t CountBefore(int64_t element) const {
    int64_t rest = std::max<int64_t>(element - to.offset, 0);
    int64_t count = 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const int64_t steps = std::min(rest / to.strides[axis], shape[axis] - 1);
      count = count * shape[axis] + steps;
      rest -= steps * to.strides[axis];
    }
    return count + (rest > 0 ? 1 : 0);
  }

  Index shape;
  BufferPlace from;
  BufferPlace to;
};

// Of the element at `index`.
int64_t OffsetOf(const BufferPlace& place, const Index& index) {
  return std::inner_product(index.begin(), index.end(), place.strides.begin(), place.offset);
}

struct Chunk {
  int rank;
  int buffer;
  Interval elements;
};

class ShardWriter {
 public:
  ShardWriter(const StoredModel& source, const Layout& target, const TransferPlan& plan,
              const std::vector<RankFile>& files)
      : source_(source), target_(target), files_(files) {
    for (int rank = 0; const RankLayout& layout : target.ranks) {
      writes_.emplace_back(layout.buffers.size());
      for (int buffer = 0; const TensorSpec& spec : layout.buffers) {
        const int64_t count = ElementCount(spec.shape);
        for (int64_t first = 0, step = kChunkBytes / SizeOf(spec.dtype); first < count;
             first += step) {
          chunks_.push_back({rank, buffer, {first, std::min(first + step, count)}});
        }
        total_bytes_ += spec.bytes();
        ++buffer;
      }
      ++rank;
    }
    // Threads then write to different files, and read what is still in the cache.
    std::ranges::stable_sort(chunks_, {}, [](const Chunk& chunk) {
      return std::pair(chunk.buffer, chunk.elements.start);
    });
    for (const NodePlan& node : plan) {
      for (const Transfer& transfer : node.transfers) {
        for (const BufferPlace& to : transfer.to)
          writes_[to.rank][to.buffer].emplace_back(transfer, to);
      }
    }
  }

  absl::Status Run(const ReshardProgress& progress) {
    std::vector<std::jthread> threads(
        std::clamp(std::thread::hardware_concurrency(), 1U, kMostThreads));
    for (std::jthread& thread : threads) thread = std::jthread([&] { Work(progress); });
    threads.clear();
    const MutexLock lock(mutex_);
    return status_;
  }

 private:
  void Work(const ReshardProgress& progress) {
    std::vector<std::byte> memory(2 * kChunkBytes);
    for (size_t i = next_chunk_++; i < chunks_.size(); i = next_chunk_++) {
      const absl::StatusOr<int64_t> size =
          WriteChunk(chunks_[i], memory.data(), memory.data() + kChunkBytes);
      const MutexLock lock(mutex_);
      status_.Update(size.status());
      if (status_.ok() && progress) status_ = progress(written_bytes_ += *size, total_bytes_);
      if (!status_.ok()) return;
    }
  }

  absl::StatusOr<int64_t> WriteChunk(const Chunk& chunk, std::byte* bytes, std::byte* scratch) {
    const DType dtype = target_.ranks[chunk.rank].buffers[chunk.buffer].dtype;
    const auto [first, last] = chunk.elements;
    std::vector<std::pair<const Write*, Box>> parts;
    int64_t covered = 0;
    for (const Write& write : writes_[chunk.rank][chunk.buffer]) {
      const Interval within = {write.CountBefore(first), write.CountBefore(last)};
      if (within.start == within.end) continue;
      for (Box& box : BoxesOfRange(Box::Whole(write.shape), within))
        parts.emplace_back(&write, box);
      covered += within.end - within.start;
    }
    const int64_t size = (last - first) * SizeOf(dtype);
    if (covered < last - first) std::memset(bytes, 0, size);

    for (const auto& [write, box] : parts) {
      const BufferPlace place = {.offset = OffsetOf(write->to, box.offset) - first,
                                 .strides = write->to.strides};
      const Array to = ViewOf(box, place, bytes, dtype);
      std::byte* const dense = IsDense(to) ? static_cast<std::byte*>(to.data) : scratch;
      FERRY_RETURN_IF_ERROR(Read(write->from, box, dtype, dense));
      if (dense == scratch) StridedCopy(to).Unpack(scratch, 0, to.numel());
    }
    const RankFile& shard = files_[chunk.rank];
    FERRY_ASSIGN_OR_RETURN(const File file, File::Open(shard.path, File::Mode::kWrite));
    FERRY_RETURN_IF_ERROR(
        file.Write(shard.offsets[chunk.buffer] + first * SizeOf(dtype), bytes, size));
    return size;
  }

  // Files are opened for each use, since there may be more of them than descriptors.
  absl::Status Read(const BufferPlace& place, const Box& box, DType dtype, std::byte* dense) const {
    const StoredModel::Location location = source_.buffers[place.rank][place.buffer];
    FERRY_ASSIGN_OR_RETURN(const File file, source_.files[location.file].Reopen());
    const int64_t start = location.offset + OffsetOf(place, box.offset) * SizeOf(dtype);
    Array from = ViewOf(box, {.strides = place.strides}, nullptr, dtype);
    if (IsDense(from)) return file.Read(start, dense, from.nbytes());
    const auto size = static_cast<int64_t>(ExtentOf(from).end);
    FERRY_ASSIGN_OR_RETURN(const auto mapped, file.Map(start, size, /*populate=*/true));
    from.data = const_cast<std::byte*>(mapped.get());
    StridedCopy(from).Pack(0, from.numel(), dense);
    return absl::OkStatus();
  }

  const StoredModel& source_;
  const Layout& target_;
  const std::vector<RankFile>& files_;
  std::vector<std::vector<std::vector<Write>>> writes_;  // By rank, and then by buffer.
  std::vector<Chunk> chunks_;
  int64_t total_bytes_ = 0;
  std::atomic<size_t> next_chunk_ = 0;

  Mutex mutex_;
  int64_t written_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::Status WriteShards(const StoredModel& source, const Layout& target, const TransferPlan& plan,
                         const std::vector<RankFile>& files, const ReshardProgress& progress) {
  return ShardWriter(source, target, plan, files).Run(progress);
}

}  // namespace ferry
