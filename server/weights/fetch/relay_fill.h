#pragma once

#include <memory>
#include <optional>

#include "server/weights/relay/parent_search.h"
#include "server/weights/store/copy_cache.h"
#include "server/weights/transfer/node_source.h"

namespace ferry::server {

// A CopyJob's place in the chain of nodes that want its copy. Children can take from `copy` while
// this lives, and afterwards if the copy is whole. For one thread at a time.
class RelayFill {
 public:
  // `wishes` has the request's base and what it needs of a parent.
  RelayFill(const SourceServices& services, const RelayedCopies& copies,
            std::shared_ptr<RelayedCopy> copy, v1::CatalogRequest::FindParent wishes);
  ~RelayFill() { copy_->Abandon(); }

  const std::shared_ptr<RelayedCopy>& copy() const { return copy_; }
  ParentSearch& search() { return search_; }

  // Nullopt if the rest of the copy is to come from the shards. Blocks.
  std::optional<v1::Parent> NextParent(const std::stop_token& stop);

  // Returns whether the copy is whole. `holder` stands for the shards, and `base` may be null.
  // Requires that the copy has its storage. Blocks.
  bool TakeFrom(const v1::Parent& parent, const std::optional<v1::Member>& holder,
                const CachedCopy* base, std::atomic<int64_t>& received_bytes,
                const std::stop_token& stop);

 private:
  const SourceServices& services_;
  const RelayedCopies& copies_;
  const std::shared_ptr<RelayedCopy> copy_;
  ParentSearch search_;
};

}  // namespace ferry::server
