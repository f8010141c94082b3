#include "server/weights/store/local_readers.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "core/limits.h"

namespace ferry::server {
namespace {

v1::ClientReader Gone(v1::ClientReader state) {
  state.mutable_reader()->clear_serial();
  return state;
}

}  // namespace

absl::StatusOr<LocalReaders::Changes> LocalReaders::Set(const v1::ClientReader& state) {
  auto& own = clients_[ClientId{state.client_id()}];
  const auto known = own.find(KeyOf(state));
  const uint64_t serial = state.reader().serial();
  if (serial == (known == own.end() ? 0 : known->second.reader().serial())) return Changes();
  Changes changes = {state};
  if (serial == 0) {
    own.erase(known);
    --count_;
    return changes;
  }
  if (known == own.end() && own.size() == kMostOfAClient) {
    const auto oldest = std::ranges::min_element(
        own, {}, [](const auto& entry) { return entry.second.reader().serial(); });
    changes.push_back(Gone(std::move(own.extract(oldest).mapped())));
  } else if (known == own.end()) {
    if (count_ == kMaxReaders) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "this daemon has %d readers, which is the limit; close some clients", kMaxReaders));
    }
    ++count_;
  }
  own[KeyOf(state)] = state;
  return changes;
}

LocalReaders::Changes LocalReaders::OnClientEnded(ClientId client_id) {
  Changes changes;
  if (auto ended = clients_.extract(client_id)) {
    for (auto& [key, state] : ended.mapped()) changes.push_back(Gone(std::move(state)));
  }
  count_ -= std::ssize(changes);
  return changes;
}

void LocalReaders::Refresh(v1::ClientReader& state) const {
  const auto client = clients_.find(ClientId{state.client_id()});
  const bool is_there = client != clients_.end() && client->second.contains(KeyOf(state));
  state = is_there ? client->second.at(KeyOf(state)) : Gone(state);
}

std::vector<v1::ClientReader> LocalReaders::All() const {
  std::vector<v1::ClientReader> all;
  for (const auto& [id, own] : clients_) {
    for (const auto& [key, state] : own) all.push_back(state);
  }
  return all;
}

}  // namespace ferry::server
