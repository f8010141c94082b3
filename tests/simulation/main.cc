#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "tests/simulation/simulation.h"

int main(int argc, char** argv) {
  using ferry::simulation::kFaultsPerSeed;
  CLI::App app("Checks the rules for versions in simulated clusters, one for each seed");
  uint64_t first_seed = 1;
  int64_t fault_count = 100'000;
  bool replay = false;
  app.add_option("--seed", first_seed, "The first")->capture_default_str();
  app.add_option("--faults", fault_count, "Of versions, and again of relays")
      ->capture_default_str();
  app.add_flag("--replay", replay, "Run only that seed, and print each event");
  CLI11_PARSE(app, argc, argv);

  std::map<std::string, int64_t> counts;
  const int64_t seed_count = replay ? 1 : (fault_count + kFaultsPerSeed - 1) / kFaultsPerSeed;
  for (uint64_t seed = first_seed; seed < first_seed + seed_count; ++seed) {
    for (const auto simulate : {ferry::simulation::Simulate, ferry::simulation::SimulateRelays}) {
      const ferry::simulation::Report report = simulate(seed, replay);
      for (const auto& [name, count] : report.counts) counts[name] += count;
      if (report.violation.empty()) continue;
      absl::PrintF("seed %d breaks %s\nto see how: ./dev simulate --seed %d --replay\n", seed,
                   report.violation, seed);
      return 1;
    }
  }
  for (const auto& [name, count] : counts) absl::PrintF("%8d  %s\n", count, name);
  absl::PrintF("%d faults from seed %d on, and as many of relays, broke no rule\n",
               seed_count * kFaultsPerSeed, first_seed);
  return 0;
}
