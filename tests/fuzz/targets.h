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

inline std::vector<Target> AllTargets() {
  std::vector<Target> all = DaemonTargets();
  for (Target& target : FormatTargets()) all.push_back(std::move(target));
  return all;
}

inline void Expect(bool condition, const char* expectation) {
  if (!condition) throw std::logic_error(std::string("expected that ") + expectation);
}

}  // namespace ferry::fuzz
