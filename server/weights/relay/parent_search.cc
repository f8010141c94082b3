#include "server/weights/relay/parent_search.h"

namespace ferry::server {
namespace {

// After this many, the fault is more likely this node's own.
constexpr int kMostParents = 16;

}  // namespace

void ParentSearch::AddLastResorts(const google::protobuf::RepeatedPtrField<v1::Member>& caches) {
  for (const v1::Member& cache : caches) {
    if (cache.id() != request_.asker().member().id()) last_resorts_.push_back(cache);
  }
}

std::optional<v1::CatalogRequest> ParentSearch::request() const {
  if (!may_ask_) return std::nullopt;
  v1::CatalogRequest request;
  *request.mutable_find_parent() = request_;
  return request;
}

std::optional<v1::Parent> ParentSearch::Next(const absl::StatusOr<v1::WeightsResponse>& answer) {
  if (answer.ok()) request_.set_ticket(answer->parent().ticket());
  may_ask_ = request_.ticket() != 0;
  if (answer.ok() && answer->parent().has_relay()) {
    request_.add_failed_fill_ids(answer->parent().relay().fill_id());
    if (request_.failed_fill_ids_size() >= kMostParents) WantNoParent();
    return answer->parent();
  }
  if (last_resorts_.empty()) return std::nullopt;
  v1::Parent parent;
  *parent.mutable_relay()->mutable_member() = std::move(last_resorts_.back());
  last_resorts_.pop_back();
  return parent;
}

}  // namespace ferry::server
