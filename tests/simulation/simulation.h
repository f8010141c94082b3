// A seeded, deterministic simulation of weight sync: the product's catalog, inventories and version
// searches on four nodes, with trainers, readers and disks, under faults. oracle.h has the rules
// that every event is checked against.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace ferry::simulation {

inline constexpr int kFaultsPerSeed = 50;

struct Report {
  std::string violation;  // Empty if there was none.
  uint64_t fingerprint = 0;
  std::map<std::string, int64_t> counts;  // Of each kind of fault, and of commits and fetches.
};

// `is_verbose` prints each event.
Report Simulate(uint64_t seed, bool is_verbose = false);
// The same for the relays among twelve reader nodes.
Report SimulateRelays(uint64_t seed, bool is_verbose = false);

}  // namespace ferry::simulation
