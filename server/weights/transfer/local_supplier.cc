#include <algorithm>
#include <atomic>

#include "server/weights/transfer/supplier.h"

namespace ferry::server {
namespace {

class MemorySupplier : public Supplier {
 public:
  MemorySupplier(const SupplierServices& services, Sources sources)
      : services_(services), sources_(std::move(sources)) {}

  absl::Status AwaitPinned(const std::stop_token&) override { return absl::OkStatus(); }

  absl::StatusOr<std::vector<float>> Measure(const Leg& leg, const std::stop_token& stop) override {
    FERRY_RETURN_IF_ERROR(CheckWithin(leg.order, sources_));
    return MeasureBlocks(leg.order, sources_, services_.blocking, ThreadsFor(leg), stop);
  }

  absl::StatusOr<int64_t> Deliver(const Leg& leg, const Delivery& delivery,
                                  const std::stop_token& stop) override {
    FERRY_RETURN_IF_ERROR(CheckWithin(leg.order, sources_));
    std::atomic<size_t> next = 0;
    const auto copy = [&](int, const std::stop_token& ended) -> absl::Status {
      Packer packer(leg.order, sources_, delivery.scales);
      Unpacker unpacker(leg, delivery.copy, nullptr, delivery.hint);
      for (size_t i = next++; i < leg.order.parcels.size(); i = next++) {
        if (ended.stop_requested()) return StoppedWaitingError();
        FERRY_ASSIGN_OR_RETURN(const auto bytes, packer.Pack(leg.order.parcels[i]));
        unpacker.Unpack(leg.order.parcels[i], bytes.data());
      }
      return absl::OkStatus();
    };
    FERRY_RETURN_IF_ERROR(RunTogether(services_.blocking, ThreadsFor(leg), stop, copy));
    return 0;
  }

 private:
  // More would only wait for the memory.
  static constexpr int64_t kMostThreads = 16;

  int ThreadsFor(const Leg& leg) const {
    return static_cast<int>(
        std::min<int64_t>({services_.thread_count, kMostThreads, std::ssize(leg.order.parcels)}));
  }

  const SupplierServices& services_;
  const Sources sources_;
};

class LocalSupplier : public Supplier {
 public:
  LocalSupplier(const SupplierServices& services, const v1::SessionRequest::Pin& pin,
                std::function<void()> on_evicted)
      : services_(services),
        pins_(std::move(on_evicted)),
        pinned_(services.store.Pin(pin, pins_)) {}

  absl::Status AwaitPinned(const std::stop_token&) override { return pinned_; }

  absl::StatusOr<std::vector<float>> Measure(const Leg& leg, const std::stop_token& stop) override {
    FERRY_ASSIGN_OR_RETURN(MemorySupplier ready, AwaitReady(stop));
    return ready.Measure(leg, stop);
  }

  absl::StatusOr<int64_t> Deliver(const Leg& leg, const Delivery& delivery,
                                  const std::stop_token& stop) override {
    FERRY_ASSIGN_OR_RETURN(MemorySupplier ready, AwaitReady(stop));
    return ready.Deliver(leg, delivery, stop);
  }

 private:
  absl::StatusOr<MemorySupplier> AwaitReady(const std::stop_token& stop) const {
    FERRY_RETURN_IF_ERROR(pinned_);
    FERRY_ASSIGN_OR_RETURN(Sources sources, pins_.AwaitSources(stop));
    return MemorySupplier(services_, std::move(sources));
  }

  const SupplierServices& services_;
  PinnedShards pins_;
  const absl::Status pinned_;
};

}  // namespace

std::unique_ptr<Supplier> NewLocalSupplier(const SupplierServices& services,
                                           const v1::SessionRequest::Pin& pin,
                                           std::function<void()> on_evicted) {
  return std::make_unique<LocalSupplier>(services, pin, std::move(on_evicted));
}

std::unique_ptr<Supplier> NewSiblingSupplier(const SupplierServices& services, Sources sources) {
  return std::make_unique<MemorySupplier>(services, std::move(sources));
}

}  // namespace ferry::server
