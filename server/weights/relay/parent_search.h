#pragma once

#include <optional>
#include <vector>

#include "core/status.h"
#include "proto/peer_weights.pb.h"

namespace ferry::server {

// Chooses the relays for one fill, one after another. A state machine with no clock or socket:
//
//   while (auto parent = search.Next(search.request() ? Ask(*search.request()) : NoAnswer)) {
//     if (TakeFrom(*parent).ok()) return;
//   }
//   TakeFromShards();
class ParentSearch {
 public:
  explicit ParentSearch(v1::CatalogRequest::FindParent request) : request_(std::move(request)) {}

  // For a fill that has no shards to go to. These nodes are tried last, and serve only a whole
  // copy.
  void AddLastResorts(const google::protobuf::RepeatedPtrField<v1::Member>& caches);

  void WantNoParent() { request_.set_wants_no_parent(true); }

  // What to ask the coordinator next. Nothing if its first answer was lost: the table may then have
  // this fill under a ticket that it does not know, and a second ticket could close a circle.
  std::optional<v1::CatalogRequest> request() const;

  // The next relay to try, which counts as failed from then on. Nullopt for the shards.
  std::optional<v1::Parent> Next(const absl::StatusOr<v1::WeightsResponse>& answer);

 private:
  v1::CatalogRequest::FindParent request_;
  bool may_ask_ = true;
  std::vector<v1::Member> last_resorts_;
};

}  // namespace ferry::server
