// Internal: an op whose operands are all arrays of a local client, on one device. It runs in this
// process, which spares it two copies and a round trip.
#pragma once

#include <future>
#include <initializer_list>
#include <memory>
#include <vector>

#include "client/cpp/internal/staging/staging_area.h"
#include "kernels/fp8/fp8_plan.h"

namespace ferry::internal {

// Start() it, run kernels on its views, and Finish() it. On a GPU they go in the caller's stream.
class LocalOp {
 public:
  struct Argument {
    const Operand* operand;  // Null for one that the caller has left out.
    Use use;
  };

  // Waits for the earlier ops on the arrays. Null if the op is the daemon's to run.
  static absl::StatusOr<std::unique_ptr<LocalOp>> Start(Stager& stager,
                                                        std::initializer_list<Argument> arguments);
  LocalOp(const LocalOp&) = delete;
  ~LocalOp();

  // Dense, aligned, and apart from the others. An array that is not has a temporary copy.
  const TensorView& view(int argument) const { return entries_[argument].view; }

  absl::Status Zero(const TensorView& view);
  absl::Status Cast(const TensorView& from, const TensorView& to);
  absl::Status Run(const Fp8Kernel& kernel);
  absl::Status Run(const ScaledFp8Step& step);
  absl::StatusOr<std::vector<float>> ReadFloats(const TensorView& view);

  // On return, the outputs are in their arrays.
  absl::Status Finish();

 private:
  struct Entry {
    Array array;
    Use use;
    TensorView view;
  };

  LocalOp(Stager& stager, std::vector<Entry> entries)
      : stager_(stager), entries_(std::move(entries)) {}

  absl::Status Prepare();
  bool NeedsCopy(const Entry& entry) const;
  absl::Status MakeCopy(Entry& entry);

  Stager& stager_;
  std::vector<Entry> entries_;
  std::unique_ptr<cuda::Stream> stream_;  // Null on the host.
  std::vector<Array> host_copies_;
  std::vector<Stager::Buffer> gpu_copies_;
  std::vector<Claims::Id> claims_;
  std::promise<void> released_;
};

}  // namespace ferry::internal
