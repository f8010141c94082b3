// Checks one rank's operands for a collective, and gathers what the group and the scheduler need to
// know of them.
#pragma once

#include <memory>
#include <vector>

#include "core/collective.h"
#include "proto/groups.pb.h"
#include "server/comm/communicator.h"
#include "server/comm/group_registry.h"
#include "server/exec/client.h"

namespace ferry::server {

// `role` names the value, as in "the root".
absl::Status CheckRank(absl::string_view role, int rank, const RankSlot& slot);

inline Block BlockOf(const Tensor& tensor) { return Block(tensor.data(), tensor.bytes()); }

// An operand that has been cut into blocks.
struct Operand {
  static Operand Whole(const Tensor& tensor);

  std::vector<int64_t> Counts() const;

  std::vector<Tensor> tensors;
  std::vector<Block> blocks;
};

struct CollectiveCall {
  int rank() const { return slot.rank(); }
  int size() const { return slot.group->placement().size; }
  bool is_root() const { return rank() == collective.root; }

  // Resolves an operand, and checks that it is on the same device as the call's others.
  absl::StatusOr<Tensor> Take(const v1::TensorRef& ref, absl::string_view role);

  // The tensor whose dtype and shape all ranks must agree on.
  absl::StatusOr<Tensor> TakeMain(const v1::TensorRef& ref, absl::string_view role);

  absl::Status TakeRoot(int root);
  absl::Status TakeReduction(v1::Reduction reduction);  // After TakeMain().

  // `side` is "input" or "output". The parts have one dtype.
  absl::StatusOr<Operand> ResolveParts(const v1::Parts& parts, absl::string_view side);

  // Like ResolveParts(), but the parts must have the main tensor's dtype, and this rank's part its
  // size. Other parts may differ in size only without a root, which makes the collective uneven.
  absl::StatusOr<Operand> TakeParts(const v1::Parts& parts, absl::string_view side);

  // Makes a tensor like the main one for each rank.
  absl::StatusOr<Operand> MakeList(google::protobuf::RepeatedPtrField<v1::TensorInfo>& infos);

  // Gives an output that was made for this call a handle, which is taken back if the op fails.
  absl::StatusOr<v1::TensorInfo> Hand(const Tensor& made);

  // Refuses overlapping operands, except an input that is exactly this rank's own output part.
  absl::Status SetOperands(Operand input, Operand output);

  std::shared_ptr<Client> client;
  RankSlot slot;
  uint64_t sequence = 0;

  Collective collective;
  Device* device = nullptr;  // Null for a barrier.
  RankBuffers buffers;
  std::vector<Tensor> reads;
  std::vector<Tensor> writes;
  std::vector<std::pair<uint64_t, std::shared_ptr<Storage>>> handed;
};

}  // namespace ferry::server
