#include "server/weights/catalog/ledger_store.h"

#include "core/text.h"
#include "core/wire.h"
#include "kernels/checksum/checksum.h"
#include "server/cluster/election.h"
#include "server/runtime/stored_json.h"

namespace ferry::server {
namespace {

constexpr char kLedgerFolder[] = "ledger/";

}  // namespace

absl::StatusOr<v1::LedgerEntry> ParseLedgerEntry(const std::string& text) {
  v1::LedgerEntry entry;
  if (ParseStoredJson(text, entry)) return entry;
  return absl::DataLossError("no ferryd wrote it; restore it from a backup of etcd, or remove it");
}

LedgerStore::LedgerStore(Etcd& etcd, const v1::Term& term)
    : etcd_(etcd), is_leader_{kLeaderKey, PrintTerm(term)} {}

absl::StatusOr<std::vector<v1::LedgerEntry>> LedgerStore::Load() {
  FERRY_ASSIGN_OR_RETURN(const std::vector<Etcd::Entry> found, etcd_.List(kLedgerFolder));
  std::vector<v1::LedgerEntry> entries;
  stored_keys_.clear();
  for (const Etcd::Entry& one : found) {
    absl::StatusOr<v1::LedgerEntry> entry = ParseLedgerEntry(one.value);
    FERRY_RETURN_IF_ERROR(
        Annotate(entry.status(), "the key " + Quote(etcd_.address().KeyPrefix() + one.key)));
    if (entry->entry_case() == v1::LedgerEntry::ENTRY_NOT_SET) continue;  // A later release's.
    entries.push_back(*std::move(entry));
    stored_keys_.insert(one.key);
  }
  return entries;
}

absl::Status LedgerStore::Save(const std::vector<v1::LedgerEntry>& entries) {
  std::set<std::string> unwanted = stored_keys_;
  unwanted.insert(uncertain_keys_.begin(), uncertain_keys_.end());
  std::vector<Etcd::Change> changes;
  for (const v1::LedgerEntry& entry : entries) {
    const std::string key =
        absl::StrFormat("%s%016x", kLedgerFolder, ChecksumOfText(entry.SerializeAsString()));
    unwanted.erase(key);
    if (stored_keys_.contains(key)) continue;
    FERRY_ASSIGN_OR_RETURN(std::string value, ToJson(entry));
    changes.push_back({key, std::move(value)});
  }
  // Removals come last, so that an entry is never gone before the one that replaces it is there.
  for (const std::string& key : unwanted) changes.push_back({key});
  for (size_t first = 0; first < changes.size(); first += Etcd::kMostChanges) {
    const auto batch = absl::MakeConstSpan(changes).subspan(first, Etcd::kMostChanges);
    for (const Etcd::Change& change : batch) {
      stored_keys_.erase(change.key);
      uncertain_keys_.insert(change.key);
    }
    FERRY_ASSIGN_OR_RETURN(const bool is_written, etcd_.Write(is_leader_, batch));
    if (!is_written) return absl::UnavailableError("another daemon has been elected");
    for (const Etcd::Change& change : batch) {
      uncertain_keys_.erase(change.key);
      if (change.value) stored_keys_.insert(change.key);
    }
  }
  return absl::OkStatus();
}

}  // namespace ferry::server
