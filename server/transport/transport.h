#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "core/status.h"

namespace ferry::server {

// For the transfers of a collective, whose task has the deadline.
inline constexpr absl::Duration kNoTimeout = absl::InfiniteDuration();

// Collectives use their sequence numbers as tags, which never reach these values. Each tag from
// kFirstSendTag up to kFarewellTag carries one point-to-point message in each direction.
inline constexpr uint64_t kFirstSendTag = uint64_t{1} << 63;
inline constexpr uint64_t kFarewellTag = ~uint64_t{1};
inline constexpr uint64_t kGreetingTag = ~uint64_t{0};

constexpr bool IsPointToPoint(uint64_t tag) { return tag >= kFirstSendTag && tag < kFarewellTag; }

// One node's links to the other nodes of one epoch, which are numbered from 0. All methods block,
// and any thread may call Abort(). Point-to-point transfers may run beside each other and beside
// the rest, which run one at a time and in the same order at both ends of a link.
//
// After any error the links are closed for good, and no buffer is touched again. RanksAtFault() of
// an error is the *node* whose link failed, if that is known.
class Transport {
 public:
  struct Send {
    int node;
    const std::byte* data;
    int64_t size;
    bool may_be_shorter = false;  // Than its receive, which must say so too.
  };
  struct Receive {
    int node;
    std::byte* data;
    int64_t size;
    bool may_be_shorter = false;
  };

  virtual ~Transport() = default;

  // By node: what that node needs in order to connect to this one.
  virtual std::vector<std::string> Addresses() = 0;

  // By node: what that node's Addresses() had for this one.
  virtual absl::Status Connect(const std::vector<std::string>& addresses) = 0;

  // Runs all the transfers at once, and returns when all have ended. Between two nodes, those of
  // one tag match in order. A message must have its receive's size, unless it may be shorter.
  absl::Status Transfer(uint64_t tag, absl::Span<const Send> sends,
                        absl::Span<const Receive> receives, absl::Duration timeout) {
    return TransferWhile(tag, sends, receives, timeout, [] {});
  }

  // The same, and runs `meanwhile` on this thread once the transfers have started.
  virtual absl::Status TransferWhile(uint64_t tag, absl::Span<const Send> sends,
                                     absl::Span<const Receive> receives, absl::Duration timeout,
                                     absl::FunctionRef<void()> meanwhile) = 0;

  // Fails the running calls, and every later one.
  virtual void Abort() = 0;
};

inline absl::Status LinksAbortedError() { return absl::CancelledError("the links were aborted"); }

using TransportFactory =
    std::function<absl::StatusOr<std::shared_ptr<Transport>>(int node, int node_count)>;

}  // namespace ferry::server
