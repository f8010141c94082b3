#pragma once

#include <set>
#include <string>
#include <vector>

#include "proto/stored.pb.h"
#include "server/cluster/etcd.h"

namespace ferry::server {

// Ignores fields that a later release has added.
absl::StatusOr<v1::LedgerEntry> ParseLedgerEntry(const std::string& text);

// A Ledger's entries in etcd, each under its checksum, since one value may hold only 1.5 MiB. Only
// the leader of the current term can write them. For one caller at a time; both methods block.
class LedgerStore {
 public:
  LedgerStore(Etcd& etcd, const v1::Term& term);

  absl::StatusOr<std::vector<v1::LedgerEntry>> Load();
  // Makes these the only entries. After an error, etcd may hold old and new entries together.
  absl::Status Save(const std::vector<v1::LedgerEntry>& entries);

 private:
  Etcd& etcd_;
  const Etcd::Condition is_leader_;
  std::set<std::string> stored_keys_;
  std::set<std::string> uncertain_keys_;  // Those of writes that have failed.
};

}  // namespace ferry::server
