#pragma once

#include <map>
#include <mutex>

#include "server/runtime/strand.h"
#include "server/weights/layout_store.h"
#include "server/weights/ledger.h"

namespace ferry::server {

// The coordinator's part in weight sync: it keeps each model's ledger, brings its verdicts to the
// holders, and holds the calls of readers who wait. It keeps nothing that the holders cannot tell
// it again. Any thread may use it.
class Catalog {
 public:
  Catalog(const Peers& peers, LayoutStore& layouts, EventLoop& loop, BlockingPool& blocking)
      : peers_(peers), layouts_(layouts), loop_(loop), blocking_(blocking) {}

  // Does not block.
  void Serve(const v1::CatalogRequest& request, WeightsReply reply);

  void Describe(google::protobuf::RepeatedPtrField<v1::ModelStatus>& models);

  // The models that it keeps anything for.
  int64_t size();

  // Fails whatever waits, now and later.
  void Stop();

 private:
  using Clock = EventLoop::Clock;

  struct Reader {
    v1::CatalogRequest::Find request;
    WeightsReply reply;
    Clock::time_point held_until;
    Clock::time_point waits_until;
  };
  struct Model {
    Ledger ledger;
    Strand checks;  // So that versions commit in the order in which they became complete.
    std::list<Reader> readers;
    EventLoop::Timer alarm;
  };
  struct Holder {
    v1::Member member;
    Strand verdicts;
    std::stop_source lost;
  };

  // These need the lock.
  absl::Status Record(const ModelName& name, const v1::CatalogRequest& request);
  absl::Status Offer(const ModelName& name, const v1::ShardOffer& offer);
  absl::Status Hold(const ModelName& name, const v1::CatalogRequest::Find& request,
                    WeightsReply& reply);
  v1::WeightsResponse List(const ModelName& name);
  void Drop(const ModelName& name, const v1::DropVersionsRequest& request, WeightsReply reply,
            Deferred& after);
  Model& ModelOf(const ModelName& name);
  Holder& HolderOf(const v1::Member& member);
  void Tell(const v1::Member& member, const v1::Verdict& verdict, Done on_first_try = nullptr);
  absl::Status Restore(const ModelName& name, const v1::CatalogRequest::Restore& request);
  void Review(ModelName name, Deferred& after);

  void Check(const ModelName& name, const v1::Manifest& manifest);
  void Forget(const v1::Member& member, const std::string& cause);

  const Peers& peers_;
  LayoutStore& layouts_;
  EventLoop& loop_;
  BlockingPool& blocking_;
  const Clock::time_point started_ = Clock::now();
  std::stop_source stopping_;

  std::mutex mutex_;
  std::map<ModelName, Model> models_;
  std::map<uint64_t, Holder> holders_;
};

}  // namespace ferry::server
