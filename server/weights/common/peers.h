#pragma once

#include <functional>
#include <stop_token>

#include <optional>
#include "server/cluster/cluster.h"
#include "server/runtime/waiting.h"
#include "server/weights/common/versions.h"

namespace ferry::server {

// Weight sync's calls to any daemon, this one included. Unavailable means that no answer came. Any
// thread may use it.
class Peers {
 public:
  using Handler = std::function<void(const v1::WeightsRequest&, WeightsReply)>;

  Peers(Cluster& cluster, Handler own) : cluster_(cluster), own_(std::move(own)) {}

  Cluster& cluster() const { return cluster_; }
  bool IsSelf(const v1::Member& member) const { return IdOf(member) == IdOf(cluster_.self()); }

  // Neither blocks.
  void Call(const v1::Member& member, v1::WeightsRequest request, absl::Duration timeout,
            WeightsReply reply) const;
  void CallCoordinator(v1::WeightsRequest request, absl::Duration timeout,
                       WeightsReply reply) const;

  // These block, by default for up to the peer timeout.
  absl::StatusOr<v1::WeightsResponse> Ask(const v1::Member& member, v1::WeightsRequest request,
                                          const std::stop_token& stop,
                                          std::optional<absl::Duration> timeout = {}) const;
  absl::StatusOr<v1::WeightsResponse> AskCoordinator(
      v1::WeightsRequest request, const std::stop_token& stop,
      std::optional<absl::Duration> timeout = {}) const;

 private:
  Cluster& cluster_;
  const Handler own_;
};

inline v1::WeightsRequest ForCatalog(v1::CatalogRequest request) {
  v1::WeightsRequest whole;
  *whole.mutable_catalog() = std::move(request);
  return whole;
}

// Between tries at a daemon that does not answer.
inline constexpr absl::Duration kRetryPause = absl::Milliseconds(100);

}  // namespace ferry::server
