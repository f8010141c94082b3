#include "absl/strings/str_join.h"
#include "client/cli/any_daemon.h"
#include "client/cli/commands.h"
#include "nlohmann/json.hpp"

namespace ferry::cli {

absl::Status RunPlanReshape(const ConnectOptions& connect, const std::string& from,
                            const std::string& to, bool json) {
  FERRY_ASSIGN_OR_RETURN(const Topology source, Topology::Parse(from));
  FERRY_ASSIGN_OR_RETURN(const Topology target, Topology::Parse(to));
  FERRY_ASSIGN_OR_RETURN(const AnyDaemon daemon, AnyDaemon::Find(connect));
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(daemon.connect));
  FERRY_ASSIGN_OR_RETURN(const ReshapeMap map, client.PlanReshape(source, target));
  if (json) {
    absl::PrintF("%s\n", nlohmann::json(map).dump());
    return absl::OkStatus();
  }
  absl::PrintF("# %s -> %s\n  dp  pp  tp  source files\n", source.ToString(), target.ToString());
  for (int dp = 0; dp < target.dp; ++dp) {
    for (int pp = 0; pp < target.pp; ++pp) {
      for (int tp = 0; tp < target.tp; ++tp) {
        absl::PrintF(" %3d %3d %3d  %s\n", dp, pp, tp, absl::StrJoin(map[dp][pp][tp], " "));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace ferry::cli
