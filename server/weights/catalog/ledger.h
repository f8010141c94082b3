// What one elected coordinator leaves for the next: the drops, marks and users, and a bound on the
// serials. Without etcd, the coordinator's own daemon keeps these, since the next coordinator runs
// on the same node. With etcd the Ledger plays that daemon's part, under an id that is new in each
// term. To the Catalog, the leader's real daemon is then one more member, which may outlive the
// term, and the versions of that daemon's earlier terms are another coordinator's.
#pragma once

#include <vector>

#include "server/weights/common/drop_log.h"
#include "server/weights/common/mark_log.h"
#include "server/weights/common/user_table.h"

namespace ferry::server {

// Has no thread, clock, lock or socket. The caller stores Entries() after each change.
class Ledger {
 public:
  // The term's serials start above `least_serial`, and above all that earlier terms have reserved.
  Ledger(const std::vector<v1::LedgerEntry>& stored, uint64_t least_serial);

  // The Catalog's first request. Store Entries() before sending it.
  v1::CatalogRequest Hello(MemberId coordinator_id) const;

  void Hear(const v1::CatalogUpdate& update);
  // Reserves more serials well before they run out. Returns whether it did.
  bool NoteSerial(uint64_t serial);

  std::vector<v1::LedgerEntry> Entries() const;

 private:
  uint64_t first_serial_;
  uint64_t reserved_serial_ = 0;
  DropLog drops_;
  MarkLog marks_;
  UserTable users_;
};

}  // namespace ferry::server
