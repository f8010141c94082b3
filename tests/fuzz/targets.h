#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "model/layout_spec.h"

// What ./dev fuzz runs under libFuzzer, and the tests run on the seeds and on what it has found.
namespace ferry::fuzz {

inline constexpr char kSeparator[] = "\xFF||\xFF";  // Between the parts of an input.

struct Target {
  std::string name;
  // Returns whether the input was accepted. Throws, or crashes, if the product is at fault.
  bool (*run)(const std::string& input);
  std::vector<std::string> seeds;  // All are accepted.
};

std::vector<Target> AgreementTargets();
std::vector<Target> DaemonTargets();
std::vector<Target> FormatTargets();
std::vector<Target> LinkTargets();
std::vector<Target> ModelTargets();
std::vector<Target> PortTargets();
std::vector<Target> TextTargets();

inline std::vector<Target> AllTargets() {
  std::vector<Target> all;
  for (const auto& some : {AgreementTargets(), DaemonTargets(), FormatTargets(), LinkTargets(),
                           ModelTargets(), PortTargets(), TextTargets()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

inline void Expect(bool condition, const char* expectation) {
  if (!condition) throw std::logic_error(std::string("expected that ") + expectation);
}

// A layout of more ranks is valid too, but would take the fuzzer's time.
inline bool HasFewRanks(const LayoutSpec& spec) {
  double rank_count = 1;
  for (const auto& [name, degree] : spec.options) rank_count *= degree;
  return rank_count <= 32;
}

}  // namespace ferry::fuzz
