#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "proto/node.pb.h"
#include "proto/peer_weights.pb.h"
#include "server/memory/memory_manager.h"
#include "server/runtime/waiting.h"
#include "server/weights/model_name.h"
#include "server/weights/route.h"

namespace ferry::server {

// A target's bytes of one version: whole, verified, and never written again.
struct Copy {
  uint64_t version_id() const { return manifest.info().id(); }
  const Target& target() const { return plan->target; }

  ModelName name;
  v1::Manifest manifest;
  std::shared_ptr<const CopyPlan> plan;
  std::shared_ptr<Storage> storage;  // Whoever else holds it has a lease.
};

// The copies that have been fetched to this node. They outlive their readers: two for each target,
// and any that are leased. The others go when memory is short. Any thread may use it.
class CopyCache {
 public:
  using Pointer = std::shared_ptr<const Copy>;

  explicit CopyCache(MemoryManager& memory) : memory_(memory) {}

  // The most recently used first.
  std::vector<Pointer> CopiesOf(const ModelName& name);

  Pointer Find(const ModelName& name, uint64_t version_id, uint64_t target_id);

  // Fills of one model take turns, so that each can use what those before it have received.
  absl::StatusOr<std::shared_ptr<void>> TakeTurn(const ModelName& name,
                                                 const std::stop_token& stop);

  // For a new copy of the target. It takes the place of all but the newest that no one is using.
  absl::StatusOr<std::shared_ptr<Storage>> Allocate(const ModelName& name, const Target& target);

  void Add(Pointer copy);
  void Hear(const v1::Verdict& verdict);

  // Gives up the least recently used copy that no one is using, if there is one.
  bool EvictOne();

  void Describe(v1::NodeStatus::Weights& status);

 private:
  struct Model {
    std::shared_ptr<Gate> turns = std::make_shared<Gate>(1);
    std::shared_ptr<Pool> pool;
  };

  std::list<Pointer> Extract(absl::FunctionRef<bool(const Pointer&)> is_unwanted);

  MemoryManager& memory_;

  std::mutex mutex_;
  std::map<ModelName, Model> models_;
  std::list<Pointer> copies_;  // The most recently used first.
};

}  // namespace ferry::server
