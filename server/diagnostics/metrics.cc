#include "server/diagnostics/metrics.h"

#include "core/limits.h"
#include "core/text.h"
#include "core/wire.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "prometheus/text_serializer.h"
#include "server/diagnostics/status.h"

namespace ferry::server {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Gauge;
using prometheus::Labels;
using prometheus::Registry;

Family<Counter>& Counters(Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildCounter().Name("ferry_" + name).Help(help).Register(registry);
}

Family<Gauge>& Gauges(Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildGauge().Name("ferry_" + name).Help(help).Register(registry);
}

std::string Text(absl::string_view name) { return Printable(name, 4 * kMaxNameBytes); }

double Seconds(const google::protobuf::Duration& duration) {
  return absl::ToDoubleSeconds(FromProto(duration).value_or(absl::ZeroDuration()));
}

// What is counted as ops end.
class OpMetrics {
 public:
  OpMetrics() {
    // Export each counter at 0, or Prometheus's rate() would miss the first error.
    for (int code = 1; code <= static_cast<int>(absl::StatusCode::kUnauthenticated); ++code) {
      ErrorsOf(static_cast<absl::StatusCode>(code));
    }
  }

  void Count(const OpLog::Record& op) {
    static const auto* const kBounds = new std::vector{1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1., 10., 100.};
    const Labels labels = {{"op", std::string(op.name)}};
    ops_.Add(labels).Increment();
    if (op.outcome != absl::StatusCode::kOk) return ErrorsOf(op.outcome).Increment();
    bytes_.Add(labels).Increment(static_cast<double>(op.bytes));
    const std::chrono::duration<double> time = *op.ended - *op.accepted;
    seconds_.Add(labels, *kBounds).Observe(time.count());
  }

  const Registry& registry() const { return registry_; }

 private:
  Counter& ErrorsOf(absl::StatusCode code) {
    return errors_.Add({{"error", std::string(ErrorName(code))}});
  }

  Registry registry_;
  Family<Counter>& ops_ = Counters(registry_, "ops_total", "Ops that have ended, well or not.");
  Family<Counter>& errors_ =
      Counters(registry_, "errors_total", "Ops that failed or were refused.");
  Family<Counter>& bytes_ = Counters(registry_, "op_bytes_total",
                                     "The larger of inputs and outputs, of ops that succeeded.");
  Family<prometheus::Histogram>& seconds_ = prometheus::BuildHistogram()
                                                .Name("ferry_op_duration_seconds")
                                                .Help("From accepting an op until it succeeded.")
                                                .Register(registry_);
};

// What is read from the node at each scrape.
class Snapshot {
 public:
  explicit Snapshot(Node& node) : status_(AwaitStatus(node)) {
    AddDaemon();
    AddMemory();
    AddGroups();
    AddWeights();
    auto& sent = Counters(registry_, "sent_bytes_total", "To other daemons, over Gloo or UCX.");
    for (const auto& [key, bytes] : node.cluster.traffic().Read()) {
      if (bytes == 0 && key.first == status_.name()) continue;
      const char* purpose = key.second == TrafficMeter::Purpose::kGroups ? "groups" : "weights";
      sent.Add({{"peer", Text(key.first)}, {"purpose", purpose}})
          .Increment(static_cast<double>(bytes));
    }
  }

  const Registry& registry() const { return registry_; }

 private:
  // Keeps the larger value if labels collide, as those of an ended group and its successor do.
  template <typename Number>
  void Set(const std::string& name, const std::string& help, Number value,
           const Labels& labels = {}) {
    Gauge& gauge = Gauges(registry_, name, help).Add(labels);
    gauge.Set(std::max(gauge.Value(), static_cast<double>(value)));
  }

  void AddDaemon() {
    Set("build_info", "The daemon's name and release.", 1,
        {{"node", Text(status_.name())}, {"version", status_.version()}});
    Set("draining", "1 once it has been told to stop.", status_.is_draining());
    Set("coordinator_up", "1 if the coordinator answers, and has admitted this daemon.",
        !status_.members().empty());
    Set("cluster_members", "As the coordinator counts them.", status_.members_size());
    if (status_.has_election()) {
      Set("etcd_up", "1 if this daemon's last call to etcd succeeded.",
          status_.election().etcd_error().empty());
      Set("election_term", "Rises with each new coordinator.",
          static_cast<double>(status_.election().term()));
    }
    Set("clients", "Those that are connected.", status_.client_count());
    Set("running_ops", "Those that have started, and not ended.", status_.running_op_count());
    Set("queued_ops", "Those that wait for their client's earlier ones.",
        status_.queued_op_count());
    for (const v1::NodeStatus::Gpu& gpu : status_.gpus()) {
      Set("gpu_failed", "1 if it serves nothing until a restart.", !gpu.failure().empty(),
          {{"device", gpu.device()}});
    }
  }

  void AddMemory() {
    Set("resident_bytes", "Of the daemon's process.", status_.resident_bytes());
    for (const v1::NodeStatus::Memory& memory : status_.memory()) {
      const Labels device = {{"device", memory.device()}};
      Set("memory_used_bytes", "Held by tensors and weights.", memory.used_bytes(), device);
      Set("memory_reserved_bytes", "Used, or pooled for reuse.", memory.reserved_bytes(), device);
      Set("memory_limit_bytes", "The most that may be reserved.", memory.limit_bytes(), device);
    }
  }

  void AddGroups() {
    for (const auto* groups : {&status_.groups(), &status_.forming_groups()}) {
      for (const v1::NodeStatus::Group& group : *groups) {
        Set("group_wait_seconds", "For how long ranks here have been in one collective or join.",
            Seconds(group.wait().duration()),
            {{"job_namespace", Text(group.namespace_())}, {"group", Text(group.name())}});
      }
    }
  }

  void AddWeights() {
    const v1::NodeStatus::Weights& weights = status_.weights();
    const std::string help = "Of the shards published here, and the copies fetched to here.";
    Set("weights_bytes", help, weights.shard_bytes(), {{"kind", "shards"}});
    Set("weights_bytes", help, weights.copy_bytes(), {{"kind", "copies"}});
    Set("storage_problems", "Failing saves and damaged files.", weights.storage_problems_size());
    for (const v1::NodeStatus::Weights::Feed& feed : weights.feeds()) {
      for (const std::string& node : feed.nodes()) {
        Set("weights_feed", "1 for each node that feeds this one its newest copy of a model.", 1,
            {{"job_namespace", Text(feed.namespace_())},
             {"model", Text(feed.model())},
             {"peer", Text(node)},
             {"source", feed.is_from_relay() ? "relay" : "shards"}});
      }
    }
    for (const v1::NodeStatus::Weights::Fetched& fetched : weights.fetched()) {
      // Only the coordinator knows the newest.
      if (status_.members().empty()) continue;
      Set("weights_version_lag",
          "The newest version's number, less that of the slowest reader here.", fetched.lag(),
          {{"job_namespace", Text(fetched.namespace_())}, {"model", Text(fetched.model())}});
    }
  }

  const v1::NodeStatus status_;
  Registry registry_;
};

}  // namespace

Page MetricsPage(Node& node) {
  const auto ops = std::make_shared<OpMetrics>();
  node.op_log.Observe([ops](const OpLog::Record& op) { ops->Count(op); });
  return {"/metrics", "text/plain; version=0.0.4; charset=utf-8", [ops, &node] {
            const prometheus::TextSerializer format;
            return format.Serialize(ops->registry().Collect()) +
                   format.Serialize(Snapshot(node).registry().Collect());
          }};
}

}  // namespace ferry::server
