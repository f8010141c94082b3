// Internal: copies many tensors into one tensor of bytes, in few calls, or out of one.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "client/cpp/client.h"
#include "client/cpp/internal/staging/stager.h"
#include "kernels/store_hint.h"

namespace ferry::internal {

// Add() each tensor, which checks it, then Open(), which gets all the memory, and then Run().
// Arrays on the host go straight through a mapping. On the way in, those on a GPU, and all of a
// remote client's, go in batches through a bounded window.
//
// On the way out, Open() maps or receives all the bytes. From its first write to this process's
// memory until its last, Run() needs nothing of the daemon.
class BatchCopier {
 public:
  enum class Direction { kIn, kOut };

  // The client, the stager and the operands must outlive this.
  BatchCopier(const Client& client, Stager& stager, Direction direction)
      : client_(client), stager_(stager), direction_(direction) {}

  // It lies dense at `offset`, as `dtype`. Only on the way in may that be another than its own.
  absl::Status Add(const Operand& operand, int64_t offset, DType dtype);

  absl::Status Open(const Tensor& bytes);
  absl::Status Run();

  // By Open(), from a remote daemon.
  int64_t received_bytes() const { return received_bytes_; }

 private:
  struct Item {
    int64_t end() const { return offset + size; }

    const Array* array = nullptr;  // If this process can copy it.
    const Operand* operand = nullptr;
    int64_t offset = 0;
    int64_t size = 0;
    DType dtype = DType::kUInt8;
  };
  using Batch = absl::Span<const Item>;

  // Memory on the arrays' device that stands for a batch's bytes.
  struct Window {
    std::byte* data = nullptr;
    std::shared_ptr<void> owner;
    std::optional<Tensor> tensor;  // If it is on a GPU.
    bool is_the_bytes = false;     // All of them, mapped.
  };

  absl::StatusOr<const Array*> Reach(const Operand& operand);
  std::vector<Batch> Batches(bool is_mapped);
  absl::StatusOr<Window> OpenWindow(std::optional<int> gpu, int64_t size);
  absl::Status OpenSource();
  absl::Status CopyByDaemon(const Item& item);
  absl::Status CopyIn(Batch batch, const Window& window);
  absl::Status PackOnGpu(Batch batch, std::byte* data, int64_t first);
  absl::Status CopyOutToGpu(Batch batch);
  void CopyOnHost(Batch batch, std::byte* data, int64_t first) const;
  void CopyOne(const Item& item, std::byte* dense, StoreHint hint) const;

  const Client& client_;
  Stager& stager_;
  const Direction direction_;
  std::vector<Item> items_;
  std::deque<Array> made_arrays_;
  std::optional<Tensor> bytes_;
  std::vector<Batch> batches_;
  std::map<std::optional<int>, Window> windows_;  // By GPU.

  // On the way out.
  struct Target {
    std::unique_ptr<cuda::Stream> stream;   // The caller's.
    std::unique_ptr<cuda::Memory> scratch;  // For arrays that are not dense.
  };
  std::map<int, Target> targets_;  // By GPU.
  Window source_;
  int64_t received_bytes_ = 0;
};

}  // namespace ferry::internal
