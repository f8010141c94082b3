#pragma once

#include <ostream>

#include "client/cli/lateness.h"

namespace ferry::cli {

// Writes the Trace Event format, which Perfetto opens. Each node is a process, and each rank of a
// group, or else each client, a thread.
void WriteTimeline(const std::vector<NodeTrace>& nodes, const Lateness& lateness,
                   std::ostream& out);

}  // namespace ferry::cli
