#include "server/weights/catalog/ledger.h"

#include <algorithm>

namespace ferry::server {
namespace {

// A leader without etcd cannot reserve more, so this must outlast any outage.
constexpr uint64_t kReservedSerials = uint64_t{1} << 30;

}  // namespace

Ledger::Ledger(const std::vector<v1::LedgerEntry>& stored, uint64_t least_serial)
    : first_serial_(std::max(least_serial, kLowestSerial)) {
  for (const v1::LedgerEntry& entry : stored) {
    if (IsSerial(entry.reserved_serial()))
      first_serial_ = std::max(first_serial_, entry.reserved_serial());
    if (entry.has_drop()) drops_.Add(entry.drop());
    if (entry.has_mark()) marks_.Add(entry.mark());
    if (entry.has_user()) users_.Apply(entry.user());
  }
  NoteSerial(first_serial_);
}

v1::CatalogRequest Ledger::Hello(MemberId coordinator_id) const {
  v1::CatalogRequest request;
  request.set_last_serial(first_serial_);
  v1::CatalogRequest::Hello& hello = *request.mutable_hello();
  hello.mutable_member()->set_id(Raw(coordinator_id));
  hello.set_has_state_dir(true);
  drops_.CopyTo(*hello.mutable_drops());
  marks_.CopyTo(*hello.mutable_marks());
  users_.CopyTo(*hello.mutable_users());
  return request;
}

void Ledger::Hear(const v1::CatalogUpdate& update) {
  for (const v1::Drop& drop : update.drops()) drops_.Add(drop);
  for (const v1::Mark& mark : update.marks()) marks_.Add(mark);
  for (const v1::ModelUser& user : update.users()) users_.Apply(user);
}

bool Ledger::NoteSerial(uint64_t serial) {
  if (serial + kReservedSerials / 2 <= reserved_serial_) return false;
  reserved_serial_ = serial + kReservedSerials;
  return true;
}

std::vector<v1::LedgerEntry> Ledger::Entries() const {
  std::vector<v1::LedgerEntry> entries(1);
  entries[0].set_reserved_serial(reserved_serial_);
  const v1::CatalogRequest all = Hello({});
  for (const v1::Drop& drop : all.hello().drops()) *entries.emplace_back().mutable_drop() = drop;
  for (const v1::Mark& mark : all.hello().marks()) *entries.emplace_back().mutable_mark() = mark;
  for (const v1::ModelUser& user : all.hello().users())
    *entries.emplace_back().mutable_user() = user;
  return entries;
}

}  // namespace ferry::server
