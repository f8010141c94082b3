#pragma once

#include <future>
#include <memory>
#include <string>
#include <vector>

#include "proto/clients.pb.h"
#include "server/node_parts.h"

namespace ferry::server {

// For sanitizers, fuzzers and benchmarks: the daemons of a cluster as objects in this process, with
// neither gRPC nor Gloo between them. Node 0 coordinates. A node's threads have its name, as in
// "node0".
class InProcessCluster {
 public:
  // Each node gets these options, and if there is a state folder, one of its own within that.
  InProcessCluster(int node_count, ServerOptions options);
  ~InProcessCluster();

  NodeParts& operator[](int node) { return *nodes_[node]; }

  // From now on, no call to or from the node gets through.
  void CutOff(int node);

 private:
  class Switchboard;

  const std::unique_ptr<Switchboard> switchboard_;
  std::vector<std::unique_ptr<NodeParts>> nodes_;
};

// A client of an in-process node. It ends with this object, as if its process had died.
class InProcessClient {
 public:
  explicit InProcessClient(NodeParts& node);
  ~InProcessClient() { Die(); }

  const std::string& secret() const { return caller_.client->secret(); }
  void Die() { caller_.node.clients.End(*caller_.client, "its process died"); }

  std::future<v1::Result> Start(v1::Call call);
  // Takes a Call in protobuf's text format. Throws if the answer takes a minute.
  absl::StatusOr<v1::Result> Call(const std::string& text);

 private:
  Caller caller_;
};

// Parses protobuf's text format, and throws on malformed text.
void ParseText(const std::string& text, google::protobuf::Message& message);

template <typename Message>
Message FromText(const std::string& text) {
  Message message;
  ParseText(text, message);
  return message;
}

}  // namespace ferry::server
