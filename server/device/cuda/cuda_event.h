#pragma once

#include <memory>

#include "kernels/cuda/gpu.h"
#include "server/device/device.h"

namespace ferry::server {

// The daemon creates all events, so that it never passes a client's handle to the driver, and an
// event survives its client's death.
class CudaEvent : public Event {
 public:
  explicit CudaEvent(std::unique_ptr<cuda::Event> event) : event_(std::move(event)) {}

  static cuda::Event& Of(const Event& event) {
    return *static_cast<const CudaEvent&>(event).event_;
  }

  absl::StatusOr<std::string> Export() const override { return event_->Export(); }

 private:
  const std::unique_ptr<cuda::Event> event_;
};

}  // namespace ferry::server
