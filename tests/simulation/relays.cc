// Relays under faults: the product's relay table and parent searches, on nodes whose copies are
// counts of blocks. The rule is 8: no fills wait in a circle, and every reader finishes.
#include <optional>
#include <set>

#include "server/weights/catalog/relay_table.h"
#include "server/weights/relay/parent_search.h"
#include "tests/simulation/simulation.h"
#include "tests/simulation/world.h"

namespace ferry::simulation {
namespace {

class RelaySimulation {
 public:
  RelaySimulation(uint64_t seed, bool is_verbose) : world_(seed, is_verbose) {
    for (Reader& reader : readers_) reader.member_id = world_.NewId();
  }

  Report Run() {
    Tick();
    for (int fault = 0; fault < kFaultsPerSeed; ++fault) {
      for (Reader& reader : readers_) {
        if (!reader.fill && world_.Chance(60)) Fetch(reader);
      }
      world_.RunFor(world_.UpTo(300));
      InjectFault();
    }
    is_flaky_ = false;
    Settle("after the faults");

    Publish();
    const int sent_before = sent_by_shards_;
    Settle("with no fault");
    if (sent_by_shards_ - sent_before != kBlockCount) {
      world_.Violate(8, "the shards sent %d blocks of a copy of %d", sent_by_shards_ - sent_before,
                     kBlockCount);
    }

    has_shards_ = false;
    table_.emplace(1);
    Kill(readers_[0]);
    Settle("once the trainer and the coordinator's table had gone");
    report_.violation = world_.violation();
    report_.fingerprint = world_.fingerprint();
    return report_;
  }

 private:
  static constexpr int kBlockCount = 40;
  static constexpr milliseconds kBlockTime{10};

  struct Fill {
    uint64_t id;
    server::ParentSearch search;
    int block_count = 0;
    bool is_asking = false;
    std::optional<v1::Relay> parent;  // The shards if absent.
    Instant last_heard;
  };
  struct Reader {
    uint64_t member_id = 0;
    Instant frozen_until;
    std::optional<Fill> fill;
  };

  int IndexOf(const Reader& reader) const { return static_cast<int>(&reader - readers_.data()); }
  static bool IsWhole(const Reader& reader) {
    return reader.fill && reader.fill->block_count == kBlockCount;
  }

  void InjectFault() {
    Reader& reader = readers_[world_.Below(static_cast<int>(readers_.size()))];
    const std::vector<std::pair<const char*, std::function<void()>>> faults = {
        {"a relay is killed", [&] { Kill(reader); }},
        {"a relay freezes", [&] { reader.frozen_until = world_.now() + world_.UpTo(1500); }},
        {"a relay cancels or evicts its copy", [&] { reader.fill.reset(); }},
        {"the relay table is lost", [&] { table_.emplace(1 + world_.Below(40)); }},
        {"relays' calls turn flaky or sound", [&] { is_flaky_ = !is_flaky_; }},
        {"relays start on a new version", [&] { Publish(); }}};
    const auto& [name, inject] = faults[world_.Below(static_cast<int>(faults.size()))];
    world_.Trace("%s (reader %d)", name, IndexOf(reader));
    ++report_.counts[name];
    inject();
  }

  void Kill(Reader& reader) {
    world_.After(world_.UpTo(1000),
                 [this, id = reader.member_id] { table_->OnMemberLost(server::MemberId{id}); });
    reader = {world_.NewId()};
  }

  void Publish() {
    ++copy_id_;
    for (Reader& reader : readers_) reader.fill.reset();
  }

  void Settle(const char* when) {
    for (Reader& reader : readers_) {
      if (!reader.fill) Fetch(reader);
    }
    world_.RunFor(8 * kPeerTimeout);
    if (!std::ranges::all_of(readers_, IsWhole))
      world_.Violate(8, "a reader did not finish %s", when);
  }

  void Fetch(Reader& reader) {
    v1::CatalogRequest::FindParent request;
    request.set_copy_id(copy_id_);
    request.set_block_count(kBlockCount);
    request.mutable_asker()->mutable_member()->set_id(reader.member_id);
    request.mutable_asker()->set_fill_id(world_.NewId());
    reader.fill = {request.asker().fill_id(), server::ParentSearch(request)};
    v1::Found found;
    for (const Reader& other : readers_) {
      if (!has_shards_ && IsWhole(other)) found.add_caches()->set_id(other.member_id);
    }
    reader.fill->search.AddLastResorts(found.caches());
    Ask(reader);
  }

  // A flaky call may take effect after its caller has given up.
  void Ask(Reader& reader) {
    reader.fill->is_asking = true;
    const auto go_on = [this, &reader, id = reader.fill->id,
                        is_open = std::make_shared<bool>(true)](
                           const absl::StatusOr<v1::WeightsResponse>& answer) {
      if (!std::exchange(*is_open, false) || !reader.fill || reader.fill->id != id) return;
      const std::optional<v1::Parent> parent = reader.fill->search.Next(answer);
      reader.fill->parent = parent ? std::optional(parent->relay()) : std::nullopt;
      reader.fill->is_asking = false;
      reader.fill->last_heard = world_.now();
      const Reader* const relay = ParentOf(reader);
      world_.Trace("reader %d takes from %d", IndexOf(reader), relay ? IndexOf(*relay) : -1);
      CheckForCircle(reader);
    };
    const std::optional<v1::CatalogRequest> request = reader.fill->search.request();
    if (!request) return go_on(absl::UnavailableError("not asked"));
    const auto delay = [this] { return world_.UpTo(is_flaky_ && world_.Chance(30) ? 600 : 4); };
    world_.After(kPeerTimeout / 4, [go_on] { go_on(absl::UnavailableError("no answer")); });
    world_.After(delay(), [=, this] {
      v1::WeightsResponse answer;
      *answer.mutable_parent() = table_->Assign(request->find_parent());
      world_.After(delay(), [go_on, answer] { go_on(answer); });
    });
  }

  // Null unless the reader has a parent that would serve it.
  const Reader* ParentOf(const Reader& reader) const {
    if (!reader.fill || reader.fill->is_asking || !reader.fill->parent) return nullptr;
    const v1::Relay& relay = *reader.fill->parent;
    const auto parent = std::ranges::find(readers_, relay.member().id(), &Reader::member_id);
    const bool serves = parent != readers_.end() && parent->fill &&
                        (parent->fill->id == relay.fill_id() || IsWhole(*parent));
    return serves ? &*parent : nullptr;
  }

  void CheckForCircle(const Reader& start) {
    std::set<const Reader*> seen;
    for (const Reader* next = &start; next != nullptr && !IsWhole(*next); next = ParentOf(*next)) {
      if (seen.insert(next).second) continue;
      return world_.Violate(8, "reader %d waits in a circle of relays", IndexOf(start));
    }
  }

  void Tick() {
    for (Reader& reader : readers_) {
      const bool is_running = reader.fill && !reader.fill->is_asking && !IsWhole(reader);
      if (is_running && reader.frozen_until < world_.now()) TakeABlock(reader);
    }
    world_.After(kBlockTime, [this] { Tick(); });
  }

  void TakeABlock(Reader& reader) {
    Fill& fill = *reader.fill;
    if (!fill.parent) {
      fill.block_count += has_shards_;
      sent_by_shards_ += has_shards_;
      return;
    }
    const Reader* const parent = ParentOf(reader);
    if (parent == nullptr || world_.now() > fill.last_heard + kPeerTimeout / 2) {
      ++report_.counts["relays left"];
      return Ask(reader);
    }
    if (parent->frozen_until >= world_.now()) return;
    fill.last_heard = world_.now();
    fill.block_count += parent->fill->block_count > fill.block_count;
    report_.counts["relayed copies"] += IsWhole(reader);
  }

  World world_;
  Report report_;
  std::array<Reader, 12> readers_;
  std::optional<server::RelayTable> table_{1};
  uint64_t copy_id_ = 1;
  bool has_shards_ = true;
  bool is_flaky_ = false;
  int sent_by_shards_ = 0;
};

}  // namespace

Report SimulateRelays(uint64_t seed, bool is_verbose) {
  return RelaySimulation(seed, is_verbose).Run();
}

}  // namespace ferry::simulation
