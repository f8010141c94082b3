// Finds stragglers. A collective ends at about the same time on all ranks, so the rank that spent
// the least time in it arrived last. That needs no common clock.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "proto/node.pb.h"

namespace ferry::cli {

struct NodeTrace {
  std::string name;
  v1::Trace trace;
};

struct Straggler {
  std::string group;
  int rank = 0;
  std::string node;
  int64_t last_count = 0;  // The collectives that it came last to.
  int64_t collective_count = 0;
  int64_t delay_ns = 0;  // How long their first ranks had waited by then.
};

struct Lateness {
  std::map<const v1::Trace::Op*, int64_t> delay_ns;  // For each call that came last.
  std::vector<Straggler> stragglers;                 // The worst first.
};

Lateness MeasureLateness(const std::vector<NodeTrace>& nodes);

}  // namespace ferry::cli
