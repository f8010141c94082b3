#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "server/cluster/test_port.h"
#include "server/diagnostics/findings.h"
#include "server/diagnostics/status.h"
#include "server/diagnostics/survey.h"

namespace ferry::server {
namespace {

void ExamineTcp(const NodeSetup& setup, const std::string& advertised, Findings& findings) {
  if (setup.advertised_ip.empty()) {
    return findings.Problem("tcp",
                            Quote(advertised) + " is no address of this node; set --advertise");
  }
  const char* nccl = std::getenv("NCCL_SOCKET_IFNAME");
  const std::string detail = absl::StrFormat(
      "%s is advertised as %s%s, with Gloo on %s%s, %s, %s", setup.listen, advertised,
      setup.only_this_host ? " to this host only" : "", setup.advertised_ip,
      nccl == nullptr ? "" : absl::StrCat(", NCCL_SOCKET_IFNAME ", Quote(nccl)),
      setup.has_token ? "a token" : "no token", setup.has_tls ? "and TLS" : "and no TLS");
  if (setup.has_token) return findings.Ok("tcp", detail);
  findings.Warn("tcp", detail + "; give it --token_file, or anyone can use it");
}

void ExamineLinks(const TransportChoice::Report& report, Findings& findings) {
  const int64_t count = *report.fallback_count;
  if (count > 0) {
    return findings.Warn(
        "links", absl::StrFormat("%s, but %d have fallen back to Gloo over TCP, since another "
                                 "daemon has no RDMA; run ferry doctor on the others",
                                 report.description, count));
  }
  report.falls_back ? findings.Warn("links", report.description)
                    : findings.Ok("links", report.description);
}

void ExamineEtcd(Etcd& etcd, const v1::ElectionStatus& election, Findings& findings) {
  const std::vector<absl::Status> outcomes = etcd.ProbeEndpoints();
  const bool any_answers = std::ranges::any_of(outcomes, &absl::Status::ok);
  for (size_t i = 0; const absl::Status& outcome : outcomes) {
    const std::string endpoint = etcd.address().endpoints[i++].ToString();
    if (outcome.ok()) {
      findings.Ok("etcd", endpoint + " answers, and has a quorum");
    } else if (any_answers) {
      findings.Warn("etcd", absl::StrCat(outcome.message(), "; check that member of etcd"));
    } else {
      findings.Problem(
          "etcd",
          absl::StrCat(outcome.message(),
                       "; until etcd answers, no other daemon can take over from the coordinator"));
    }
  }
  if (any_answers && !election.etcd_error().empty()) findings.Warn("etcd", election.etcd_error());
}

void ExaminePeers(Node& node, absl::Span<const v1::Member> peers, Findings& findings) {
  const auto answers = Inspect(node, peers, v1::PeerRequest::Inspect::PART_TEST_PORT);
  std::vector<std::string> ports;
  ports.reserve(answers.size());
  for (const auto& answer : answers) ports.push_back(answer.ok() ? answer->test_port() : "");
  const std::vector<absl::Status> reached = TryTestPorts(ports, kStatusPatience);
  for (size_t i = 0; i < peers.size(); ++i) {
    const std::string who = absl::StrCat(Quote(peers[i].name()), " at ", peers[i].address());
    if (!answers[i].ok()) {
      findings.Problem("peer", absl::StrCat(who, ": ", answers[i].status().message(),
                                            "; check that daemon, and its --advertise"));
    } else if (!reached[i].ok()) {
      findings.Problem("peer",
                       absl::StrCat(who, " answers, but not on the ports of Gloo and NCCL (",
                                    reached[i].message(),
                                    "); let the daemons reach each other on any TCP port"));
    } else {
      findings.Ok("peer", who + " answers, also on the ports of Gloo and NCCL");
    }
  }
}

}  // namespace

void ExamineNetwork(Node& node, const v1::NodeStatus& status, Findings& findings) {
  if (node.setup.listen.empty()) {
    return findings.Add("tcp", v1::Diagnosis::LEVEL_ABSENT,
                        "this daemon has no --listen, so it works alone");
  }
  const v1::Member& self = node.cluster.self();
  ExamineTcp(node.setup, self.address(), findings);
  ExamineLinks(node.setup.transport, findings);
  if (status.members().empty()) {
    findings.Problem(
        "cluster",
        status.coordinator_error() +
            (status.has_election()
                 ? "; wait --peer_timeout for another daemon to take over, and then check etcd"
                 : "; check that daemon, and --join"));
  } else {
    findings.Ok("cluster",
                absl::StrCat(status.members_size(), " nodes, coordinated by ",
                             Quote(status.members(0).name()),
                             status.has_election()
                                 ? absl::StrCat(", the leader in term ", status.election().term())
                                 : ""));
  }
  if (Etcd* const etcd = node.cluster.etcd()) ExamineEtcd(*etcd, status.election(), findings);
  std::vector<v1::Member> peers = KnownMembers(node, status);
  std::erase_if(peers, [&](const v1::Member& member) { return member.id() == self.id(); });
  constexpr size_t kAtOnce = 256;
  for (size_t first = 0; first < peers.size(); first += kAtOnce) {
    ExaminePeers(node, absl::MakeConstSpan(peers).subspan(first, kAtOnce), findings);
  }
}

}  // namespace ferry::server
