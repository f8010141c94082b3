#pragma once

#include <stdexcept>
#include <string>
#include <vector>

// What ./dev fuzz runs under libFuzzer, and the tests run on the seeds and on what it has found.
namespace ferry::fuzz {

struct Target {
  std::string name;
  // Returns whether the input was accepted. Throws, or crashes, if the product is at fault.
  bool (*run)(const std::string& input);
  std::vector<std::string> seeds;  // All are accepted.
};

std::vector<Target> DaemonTargets();
std::vector<Target> FormatTargets();
std::vector<Target> LinkTargets();
std::vector<Target> TextTargets();

inline std::vector<Target> AllTargets() {
  std::vector<Target> all;
  for (const auto& some : {DaemonTargets(), FormatTargets(), LinkTargets(), TextTargets()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

inline void Expect(bool condition, const char* expectation) {
  if (!condition) throw std::logic_error(std::string("expected that ") + expectation);
}

}  // namespace ferry::fuzz
