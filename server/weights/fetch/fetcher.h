// The reader's side of weight sync. One fetch, from end to end: a VersionSearch asks the
// coordinator, which holds the call until there is a version. A CopyJob plans the copy, pins its
// sources, and takes the copy from another reader's node if there is one. Otherwise it waits for
// the model's turn, and fills the copy from the shards. If this node's sealed shards have every
// byte, the client copies from those instead. If the version is unavailable, the search moves on to
// the next. A fetch has a thread only while it plans or fills.
#pragma once

#include <memory>
#include <stop_token>

#include "server/runtime/work_queue.h"
#include "server/weights/fetch/copy_job.h"

namespace ferry::server {

// Any thread may use it, and no method blocks. A stop request ends a call with Cancelled.
class Fetcher {
 public:
  Fetcher(SourceServices services, EventLoop& loop, LayoutStore& layouts, CopyCache& copies,
          RelayedCopies& relayed_copies, int64_t parcel_bytes);

  // The version that a fetch would try first. `reply` may block.
  void Find(const ModelName& name, const v1::VersionSelector& selector, const std::stop_token& stop,
            Reply<v1::Found> reply);

  struct Fetched : CopyJob::Result {
    v1::VersionInfo info;
  };
  using FetchReply = absl::AnyInvocable<void(absl::StatusOr<Fetched>, int64_t received_bytes)>;
  // Pins on other nodes last no longer than `timeout`.
  void Fetch(const ModelName& name, v1::FetchRequest request, absl::Duration timeout,
             const std::stop_token& stop, FetchReply reply);

  // Whether a fetch is planning or filling. Waiting for a version does not count.
  bool is_busy() const { return activity_.use_count() > 1; }

 private:
  class Lookup;
  class Fetching;

  CopyJob::Context context_;
  EventLoop& loop_;
  const Strand lookups_;
  WorkQueue planning_;
  WorkQueue relaying_;
  WorkQueue filling_;
  const std::shared_ptr<void> activity_ = std::make_shared<char>();
};

}  // namespace ferry::server
