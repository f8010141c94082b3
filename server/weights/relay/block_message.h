// What a relay sends in a lane: the wanted blocks in the order in which it got them, each whole or
// as a delta, and heartbeats while it has none.
//
// A chain's first node verifies its parcels from the publisher's checksums, and hashes each block
// as it is completed. That checksum goes down the chain with the block, and every node checks the
// bytes in its own copy against it.
#pragma once

#include <memory>
#include <optional>

#include "absl/types/span.h"
#include "server/weights/store/relayed_copy.h"

namespace ferry::server {

// Room for one message: a heartbeat, a block, or a few blocks whose deltas are small. For one
// thread at a time.
class BlockMessage {
 public:
  explicit BlockMessage(RelayedCopy& copy);

  // For the relay. `base` is the receiver's base, or null. Requires !is_full().
  absl::Status Append(int block, const RelayedCopy* base);
  bool is_full() const;
  // Ends the message, which is a heartbeat if it has no block. The result is valid until the next
  // call. `hops` is the receiver's `hops_from_backlog`.
  absl::Span<const std::byte> Finish(int hops);

  // For the child.
  absl::Span<std::byte> inbox() const;
  struct Decoded {
    int block_count = 0;
    int64_t size = 0;  // Of the message.
    int hops = 0;
  };
  // Adds the inbox's blocks to the copy, and clears them in `wanted`. DataLoss at the first that is
  // not wanted, or fails its checksum.
  absl::StatusOr<Decoded> Decode(std::string& wanted, const std::byte* base);

 private:
  RelayedCopy& copy_;
  const std::unique_ptr<std::byte[]> bytes_;
  int64_t size_;  // Of the message that is being written.
  int block_count_ = 0;
};

}  // namespace ferry::server
