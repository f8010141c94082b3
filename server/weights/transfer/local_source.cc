#include <algorithm>
#include <atomic>

#include "server/weights/transfer/node_source.h"

namespace ferry::server {
namespace {

class MemorySource : public NodeSource {
 public:
  MemorySource(const SourceServices& services, CurrentSources sources)
      : services_(services), sources_(std::move(sources)) {}

  absl::Status AwaitPinned(const std::stop_token&) override { return absl::OkStatus(); }

  absl::StatusOr<std::vector<float>> Measure(const SourcePlan& source_plan,
                                             const std::stop_token& stop) override {
    FERRY_RETURN_IF_ERROR(CheckWithin(source_plan.read_request, sources_()));
    return MeasureBlocks(source_plan.read_request, sources_, services_.blocking,
                         ThreadsFor(source_plan), stop);
  }

  absl::Status Deliver(const SourcePlan& source_plan, const Delivery& delivery,
                       const std::stop_token& stop) override {
    FERRY_RETURN_IF_ERROR(CheckWithin(source_plan.read_request, sources_()));
    const std::vector<ReadRequest::Parcel>& parcels = source_plan.read_request.parcels;
    const auto& only = delivery.only_parcels;
    std::atomic<size_t> next = 0;
    const auto copy = [&](int, const std::stop_token& ended) -> absl::Status {
      Packer packer(source_plan.read_request, sources_, delivery.scales);
      for (size_t i = next++; i < (only ? only->size() : parcels.size()); i = next++) {
        if (ended.stop_requested()) return StoppedWaitingError();
        const ReadRequest::Parcel& parcel = parcels[only ? (*only)[i] : i];
        FERRY_RETURN_IF_ERROR(packer.CopyTo(parcel, source_plan.destinations, delivery.copy,
                                            delivery.hint, delivery.is_relayed));
        delivery.on_delivered(parcel);
      }
      return absl::OkStatus();
    };
    return RunTogether(services_.blocking, ThreadsFor(source_plan), stop, copy);
  }

 private:
  // More threads would only contend for memory bandwidth.
  static constexpr int64_t kMostThreads = 16;

  int ThreadsFor(const SourcePlan& source_plan) const {
    return static_cast<int>(std::min<int64_t>(
        {services_.thread_count, kMostThreads, std::ssize(source_plan.read_request.parcels)}));
  }

  const SourceServices& services_;
  const CurrentSources sources_;
};

class LocalSource : public NodeSource {
 public:
  LocalSource(const SourceServices& services, const v1::SessionRequest::Pin& pin,
              std::function<void()> on_evicted)
      : services_(services),
        pins_(std::move(on_evicted)),
        pinned_(services.store.Pin(pin, pins_)) {}

  absl::Status AwaitPinned(const std::stop_token&) override { return pinned_; }

  absl::StatusOr<std::vector<float>> Measure(const SourcePlan& source_plan,
                                             const std::stop_token& stop) override {
    FERRY_ASSIGN_OR_RETURN(MemorySource ready, AwaitReady(stop));
    return ready.Measure(source_plan, stop);
  }

  absl::Status Deliver(const SourcePlan& source_plan, const Delivery& delivery,
                       const std::stop_token& stop) override {
    FERRY_ASSIGN_OR_RETURN(MemorySource ready, AwaitReady(stop));
    return ready.Deliver(source_plan, delivery, stop);
  }

 private:
  absl::StatusOr<MemorySource> AwaitReady(const std::stop_token& stop) const {
    FERRY_RETURN_IF_ERROR(pinned_);
    FERRY_RETURN_IF_ERROR(pins_.AwaitReady(stop));
    return MemorySource(services_, [this] { return pins_.Current(); });
  }

  const SourceServices& services_;
  PinnedShards pins_;
  const absl::Status pinned_;
};

}  // namespace

std::unique_ptr<NodeSource> NewLocalSource(const SourceServices& services,
                                           const v1::SessionRequest::Pin& pin,
                                           std::function<void()> on_evicted) {
  return std::make_unique<LocalSource>(services, pin, std::move(on_evicted));
}

std::unique_ptr<NodeSource> NewSiblingSource(const SourceServices& services, Sources sources) {
  return std::make_unique<MemorySource>(services,
                                        [sources = std::move(sources)] { return sources; });
}

}  // namespace ferry::server
