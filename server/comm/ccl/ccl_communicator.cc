#include "server/comm/ccl/ccl_communicator.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/text.h"
#include "server/comm/ccl/ccl_team.h"
#include "server/comm/node_exchange.h"

namespace ferry::server {
namespace {

// Flags that are ANDed across all nodes before a collective.
struct Readiness {
  void Merge(const Readiness& other) {
    has_team &= other.has_team;
    has_turn &= other.has_turn;
    is_packed &= other.is_packed;
  }

  uint8_t has_team = 0;
  uint8_t has_turn = 0;
  uint8_t is_packed = 0;
};

// NCCL treats one GPU as two if the processes have different NCCL_HOSTID values.
std::string IdentityOf(const CudaDevice& device) {
  const char* host = std::getenv("NCCL_HOSTID");
  return device.gpu().info().uuid + (host == nullptr ? "" : " of host " + Quote(host));
}

// One collective, on one node.
struct Round {
  const Collective& collective;
  uint64_t tag;
  std::stop_token stop;
  std::shared_ptr<const CclLibrary> library;
  std::vector<CudaDevice*> devices;  // By local rank.
  GpuTurns::Gpus gpus;
};

class CclCommunicator : public Communicator {
 public:
  CclCommunicator(CclBackends& backends, const v1::Epoch& epoch, Placement placement,
                  std::shared_ptr<Transport> transport)
      : backends_(backends),
        placement_(std::move(placement)),
        transport_(std::move(transport)),
        turn_order_(placement_.node_count()) {
    std::iota(turn_order_.begin(), turn_order_.end(), 0);
    std::ranges::sort(turn_order_, {}, [&](int node) { return epoch.nodes(node).member().id(); });
  }

  void Start(const Collective& collective, uint64_t sequence, std::vector<RankBuffers> buffers,
             std::stop_token stop, Done done) override {
    auto run = [=, this, buffers = std::move(buffers), done = std::move(done)]() mutable {
      done(Run({collective, sequence, stop}, buffers));
    };
    placement_.node_count() > 1 ? run() : backends_.blocking.Run(std::move(run));
  }

 private:
  absl::Status Run(Round round, const std::vector<RankBuffers>& buffers) {
    FERRY_ASSIGN_OR_RETURN(round.library, backends_.Library(round.collective.backend));
    for (const RankBuffers& local : buffers) {
      FERRY_ASSIGN_OR_RETURN(round.devices.emplace_back(),
                             backends_.gpus.Open(local.device.ToString()));
      round.gpus.insert(local.device);
    }
    GpuTurns::Turn turn = backends_.turns.TryTake(round.gpus);
    Readiness all = {team_ != nullptr && team_->Has(round.devices), turn != nullptr,
                     std::ranges::all_of(buffers, IsPacked)};
    FERRY_RETURN_IF_ERROR(Disseminate(placement_, transport_.get(), round.tag, all));
    if (all.has_turn == 0) {
      turn = nullptr;
      FERRY_ASSIGN_OR_RETURN(turn, AwaitTurn(round));
    }
    if (all.has_team == 0) FERRY_RETURN_IF_ERROR(StartTeam(round));

    return Blame(team_->Run(
        [&](CclRank& rank, size_t index, std::stop_token stop, Done done) {
          rank.Issue(PlanCalls(round.collective, placement_.local_ranks()[index], buffers[index],
                               all.is_packed != 0),
                     buffers[index], std::move(stop), std::move(done));
        },
        round.stop));
  }

  // Every group locks its GPUs node by node, in the order of member ids, so two groups cannot
  // deadlock.
  absl::StatusOr<GpuTurns::Turn> AwaitTurn(const Round& round) {
    const auto self = std::ranges::find(turn_order_, placement_.self);
    std::byte baton{};
    if (self != turn_order_.begin()) {
      FERRY_RETURN_IF_ERROR(
          transport_->Transfer(round.tag, {}, {{self[-1], &baton, 1}}, kNoTimeout));
    }
    GpuTurns::Turn turn = backends_.turns.Take(round.gpus, round.stop);
    if (turn == nullptr) return absl::CancelledError("stopped");
    if (self + 1 != turn_order_.end()) {
      FERRY_RETURN_IF_ERROR(
          transport_->Transfer(round.tag, {{self[1], &baton, 1}}, {}, kNoTimeout));
    }
    Readiness barrier;
    FERRY_RETURN_IF_ERROR(Disseminate(placement_, transport_.get(), round.tag, barrier));
    return turn;
  }

  absl::Status StartTeam(const Round& round) {
    FERRY_RETURN_IF_ERROR(CallTheRoll(round));
    const CclLibrary& library = *round.library;
    std::string id;
    if (placement_.self == 0) {
      id.resize(library.id_bytes);
      FERRY_RETURN_IF_ERROR(Blame(library.Check(library.make_id(id.data()), "making an id")));
    }
    FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> ids,
                           GatherStrings(placement_, transport_.get(), round.tag, id));
    if (ids[0].size() != library.id_bytes)
      return absl::DataLossError("a peer sent a malformed CCL id");
    team_ = std::make_unique<CclTeam>(backends_, round.library, round.devices);
    return Blame(team_->Run(
        [&](CclRank& rank, size_t index, std::stop_token stop, Done done) {
          rank.Start(ids[0], placement_.local_ranks()[index], placement_.size, std::move(stop),
                     std::move(done));
        },
        round.stop));
  }

  // Detects mixed library versions and ranks that share a GPU, which the library reports poorly.
  absl::Status CallTheRoll(const Round& round) {
    const std::string& name = round.library->name;
    std::string own = round.library->version;
    for (const CudaDevice* device : round.devices) absl::StrAppend(&own, "\n", IdentityOf(*device));
    FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> answers,
                           GatherStrings(placement_, transport_.get(), round.tag, own));
    const std::string version = answers[0].substr(0, answers[0].find('\n'));
    std::map<std::string, std::vector<int>> ranks_by_gpu;
    for (int node = 0; node < placement_.node_count(); ++node) {
      const std::vector<int>& ranks = placement_.ranks[node];
      const std::vector<std::string> lines = absl::StrSplit(answers[node], '\n');
      if (lines.size() != ranks.size() + 1)
        return absl::DataLossError("a peer sent a malformed list of GPUs");
      if (lines[0] != version) {
        return MismatchError(
            absl::StrFormat(
                "the daemon of %s has %s %s, and that of %s has %s; install one release",
                FormatRanks(placement_.ranks[0]), name, Printable(version, 40), FormatRanks(ranks),
                Printable(lines[0], 40)),
            ranks);
      }
      for (size_t i = 0; i < ranks.size(); ++i) ranks_by_gpu[lines[i + 1]].push_back(ranks[i]);
    }
    for (auto& [gpu, ranks] : ranks_by_gpu) {
      if (ranks.size() == 1) continue;
      std::ranges::sort(ranks);
      return MismatchError(
          absl::StrFormat(
              "%s share %s, and %s allows one rank on a GPU; give each its own, or join "
              "with backend gloo, which stages GPU tensors through the host",
              FormatRanks(ranks), Printable(gpu, 200), name),
          ranks);
    }
    return absl::OkStatus();
  }

  // Marks this node as the one at fault, which is how Group expects a backend's errors.
  absl::Status Blame(const absl::Status& status) const {
    return status.ok() ? status : WithRanksAtFault(status, {placement_.self});
  }

  CclBackends& backends_;
  const Placement placement_;
  const std::shared_ptr<Transport> transport_;
  std::vector<int> turn_order_;  // Node indices, sorted by member id.
  std::unique_ptr<CclTeam> team_;
};

}  // namespace

std::unique_ptr<Communicator> NewCclCommunicator(CclBackends& backends, const v1::Epoch& epoch,
                                                 Placement placement,
                                                 std::shared_ptr<Transport> transport) {
  return std::make_unique<CclCommunicator>(backends, epoch, std::move(placement),
                                           std::move(transport));
}

}  // namespace ferry::server
