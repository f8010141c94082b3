#include "server/ops/host_staging.h"

#include <algorithm>
#include <map>

namespace ferry::server {

absl::StatusOr<HostStaging> HostStaging::Make(Client& client, Device& gpu, RankBuffers& buffers,
                                              std::shared_ptr<Storage> for_outputs) {
  // An in-place block gets one offset. Sizes are multiples of one dtype's, so offsets are aligned.
  std::map<std::pair<std::byte*, size_t>, int64_t> offsets;
  int64_t size = 0;
  const auto add = [&](Block block) {
    if (!offsets.try_emplace({block.data(), block.size()}, size).second) return;
    size = std::min(size + std::ssize(block), kMaxElements);  // Saturates; Allocate() then fails.
  };
  std::ranges::for_each(buffers.inputs, add);
  if (for_outputs == nullptr) std::ranges::for_each(buffers.outputs, add);
  const absl::StatusOr<Tensor> host = client.tensors().Allocate({}, DType::kUInt8, {size});
  FERRY_RETURN_IF_ERROR(Annotate(host.status(), "staging through the host"));

  HostStaging staging;
  staging.gpu_ = &gpu;
  staging.memory_ = {host->storage, for_outputs};
  const auto place_of = [&](Block block) {
    return host->data() + offsets.at({block.data(), block.size()});
  };
  for (Block& block : buffers.inputs) {
    const Block on_gpu = std::exchange(block, {place_of(block), block.size()});
    staging.inputs_.sources.push_back({on_gpu.data(), {block.data()}, std::ssize(block)});
  }
  for (size_t offset = 0; Block & block : buffers.outputs) {
    std::byte* const place = for_outputs ? for_outputs->data + offset : place_of(block);
    staging.outputs_.sources.push_back({place, {block.data()}, std::ssize(block)});
    block = {place, block.size()};
    offset += block.size();
  }
  return staging;
}

void HostStaging::Surround(Op& op) && {
  op.held.insert(op.held.end(), memory_.begin(), memory_.end());
  RunFirst(*gpu_, std::move(inputs_), op);
  RunLast(*gpu_, std::move(outputs_), op);
}

}  // namespace ferry::server
