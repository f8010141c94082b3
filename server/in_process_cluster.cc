#include "server/in_process_cluster.h"

#include <sys/prctl.h>

#include <cerrno>
#include <list>

#include "core/mutex.h"
#include "core/wire.h"
#include "google/protobuf/text_format.h"
#include "server/ops/peers.h"
#include "server/rpc/call_table.h"
#include "server/transport/memory_transport.h"

namespace ferry::server {
namespace {

void Require(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

std::string AddressOf(int node) { return absl::StrCat("node", node, ":1"); }

template <typename Message>
Message Parsed(const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes))
    throw std::logic_error("a node sent a message that does not parse");
  return message;
}

}  // namespace

class InProcessCluster::Switchboard {
 public:
  PeerControl& LineOf(int node) { return lines_.emplace_back(*this, AddressOf(node)); }

  void Plug(int node, Node* served) {
    const MutexLock lock(mutex_);
    plugged_[AddressOf(node)] = served;
  }

  // Fails the open calls, as GrpcPeerControl does.
  void Stop() {
    MutexLock lock(mutex_);
    stopped_ = true;
    std::map<uint64_t, OpenCall> open = std::exchange(open_, {});
    lock.unlock();
    loop_->Stop();
    for (auto& [id, call] : open) call.reply(absl::UnavailableError("stopped"));
  }

 private:
  struct Line : PeerControl {
    Line(Switchboard& all, std::string own) : board(all), address(std::move(own)) {}
    void Call(const std::string& to, v1::PeerRequest request, absl::Duration timeout,
              PeerReply reply) override {
      request.set_protocol_version(kPeerProtocolVersion);
      board.Connect(address, to, request.SerializeAsString(), timeout, std::move(reply));
    }
    Switchboard& board;
    const std::string address;
  };
  struct OpenCall {
    PeerReply reply;
    EventLoop::Timer deadline;
  };

  // Each end serializes and parses on its own threads, so that a benchmark can tell their costs
  // apart.
  void Connect(const std::string& from, const std::string& to, std::string sent,
               absl::Duration timeout, PeerReply reply) {
    Deferred after;
    const MutexLock lock(mutex_);
    if (stopped_) return after.Reply(std::move(reply), absl::UnavailableError("stopped"));
    const uint64_t id = ++call_count_;
    open_[id] = {std::move(reply), loop_->After(timeout, [this, id] {
                   Answer(id, absl::UnavailableError("it did not answer"));
                 })};
    Node* const caller = plugged_[from];
    Node* const callee = plugged_[to];
    if (caller == nullptr || callee == nullptr) return;
    callee->loop.After(absl::ZeroDuration(), [this, id, caller, callee, sent = std::move(sent)] {
      ServePeer(*callee, Parsed<v1::PeerRequest>(sent),
                [this, id, caller](const absl::StatusOr<v1::PeerResponse>& response) {
                  std::string answer = response.ok() ? response->SerializeAsString() : "";
                  caller->loop.After(absl::ZeroDuration(), [this, id, status = response.status(),
                                                            answer = std::move(answer)] {
                    status.ok() ? Answer(id, Parsed<v1::PeerResponse>(answer)) : Answer(id, status);
                  });
                });
    });
  }

  void Answer(uint64_t id, absl::StatusOr<v1::PeerResponse> response) {
    MutexLock lock(mutex_);
    const auto call = open_.extract(id);
    lock.unlock();
    if (!call) return;
    loop_->Cancel(call.mapped().deadline);
    call.mapped().reply(std::move(response));
  }

  const std::unique_ptr<EventLoop> loop_ = *EventLoop::Start();
  std::list<Line> lines_;

  Mutex mutex_;
  std::map<std::string, Node*> plugged_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, OpenCall> open_ ABSL_GUARDED_BY(mutex_);
  uint64_t call_count_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

InProcessCluster::InProcessCluster(int node_count, ServerOptions options)
    : switchboard_(std::make_unique<Switchboard>()) {
  const TransportFactory for_groups = MemoryTransportFactory();
  const TransportFactory for_weights = MemoryTransportFactory();
  for (int index = 0; index < node_count; ++index) {
    options.node_name = absl::StrCat("node", index);
    prctl(PR_SET_NAME, options.node_name.c_str());  // The node's threads inherit it.
    if (index > 0) options.join = HostPort{"node0", 1};
    NodeParts& parts = *nodes_.emplace_back(std::make_unique<NodeParts>(
        options, *EventLoop::Start(),
        NodeParts::Network{switchboard_->LineOf(index), for_groups, for_weights}));
    if (node_count > 1) parts.node().cluster.SetAddress(AddressOf(index));
    if (!options.state_dir.empty()) {
      Require(
          parts.node().weights.shards().OpenStateDir(options.state_dir + "/" + options.node_name));
    }
    switchboard_->Plug(index, &parts.node());
    Require(parts.JoinCluster());
  }
  prctl(PR_SET_NAME, program_invocation_short_name);
}

InProcessCluster::~InProcessCluster() {
  for (const auto& parts : nodes_) parts->node().clients.Close();
  for (const auto& parts : nodes_) parts->Close();
  switchboard_->Stop();
  for (const auto& parts : nodes_) parts->StopThreads();
}

void InProcessCluster::CutOff(int node) { switchboard_->Plug(node, nullptr); }

InProcessClient::InProcessClient(NodeParts& node)
    : caller_{node.node(), *node.node().clients.Connect({.idle_limit = absl::Hours(1)})} {}

std::future<v1::Result> InProcessClient::Start(v1::Call call) {
  std::promise<v1::Result> promise;
  std::future<v1::Result> result = promise.get_future();
  Dispatch(caller_, call, [promise = std::move(promise)](v1::Result answer) mutable {
    promise.set_value(std::move(answer));
  });
  return result;
}

absl::StatusOr<v1::Result> InProcessClient::Call(const std::string& text) {
  std::future<v1::Result> pending = Start(FromText<v1::Call>(text));
  if (pending.wait_for(std::chrono::minutes(1)) != std::future_status::ready) {
    throw std::runtime_error("no answer to " + text);
  }
  v1::Result result = pending.get();
  FERRY_RETURN_IF_ERROR(FromProto(result.error()));
  return result;
}

void ParseText(const std::string& text, google::protobuf::Message& message) {
  if (!google::protobuf::TextFormat::ParseFromString(text, &message)) throw std::logic_error(text);
}

}  // namespace ferry::server
