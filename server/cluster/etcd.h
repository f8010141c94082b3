#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "absl/types/span.h"
#include "core/status.h"
#include "server/cluster/etcd_address.h"

namespace ferry::server {

// A client of etcd, for one cluster: keys are relative to the address's KeyPrefix(). Reads are
// linearizable. Any thread may call any method, and each blocks for a few seconds at most.
//   Unavailable: no endpoint answered, or etcd has no quorum. A write may still take effect.
//   PermissionDenied: etcd refuses this daemon's credentials, or this daemon etcd's certificate.
class Etcd {
 public:
  // etcd's default limit is 128 operations.
  static constexpr size_t kMostChanges = 64;

  struct Entry {
    std::string key;
    std::string value;
    int64_t revision = 0;  // Of its last change. 0 if the key is absent.
  };
  // Holds while the key has this revision, or this value.
  struct Condition {
    std::string key;
    std::variant<int64_t, std::string> expected;
  };
  struct Change {
    std::string key;
    std::optional<std::string> value;  // Nullopt removes the key.
    int64_t lease_id = 0;              // If set, the key ends with that lease.
  };

  virtual ~Etcd() = default;

  virtual const EtcdAddress& address() const = 0;

  virtual absl::StatusOr<Entry> Get(const std::string& key) = 0;
  // A folder is a prefix that ends in '/'.
  virtual absl::StatusOr<std::vector<Entry>> List(const std::string& folder) = 0;
  virtual absl::StatusOr<int64_t> Count(const std::string& folder) = 0;
  // Makes all the changes at once, if the condition holds. Returns whether it did.
  virtual absl::StatusOr<bool> Write(const Condition& condition,
                                     absl::Span<const Change> changes) = 0;

  // Starts a lease of two seconds or, if etcd allows none that short, of its minimum.
  virtual absl::Status Grant(int64_t lease_id) = 0;
  // False if the lease has ended.
  virtual absl::StatusOr<bool> Renew(int64_t lease_id) = 0;
  // Whether the lease has ended, or has gone more than kRenewalPeriod without a renewal.
  virtual absl::StatusOr<bool> HasLapsed(int64_t lease_id) = 0;
  virtual absl::Status Revoke(int64_t lease_id) = 0;

  // For each endpoint, whether a read through it succeeds.
  virtual std::vector<absl::Status> ProbeEndpoints() = 0;
};

// etcd reports a lease's remaining time in whole seconds, so no shorter lapse can be seen.
inline constexpr std::chrono::seconds kRenewalPeriod(1);

}  // namespace ferry::server
