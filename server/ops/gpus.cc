#include "server/ops/ops.h"

namespace ferry::server::ops {

void OpenGpu(const Caller& caller, const v1::OpenGpuRequest& request,
             Reply<v1::OpenGpuResponse> reply) {
  caller.node.blocking.Run(
      [&gpus = caller.node.gpus, name = request.device(), reply = std::move(reply)]() mutable {
        const absl::StatusOr<CudaDevice*> device = gpus.Open(name);
        if (!device.ok()) return reply(device.status());
        v1::OpenGpuResponse response;
        response.set_device((*device)->gpu().info().device);
        response.set_uuid((*device)->gpu().info().uuid);
        reply(std::move(response));
      });
}

absl::StatusOr<v1::CreateEventResponse> CreateEvent(const Caller& caller,
                                                    const v1::CreateEventRequest& request) {
  EventTable& events = caller.client->events();
  FERRY_ASSIGN_OR_RETURN(CudaDevice* const device, caller.node.gpus.Open(request.device()));
  FERRY_ASSIGN_OR_RETURN(const uint64_t id, events.Create(*device));
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<SharedEvent> event, events.Find(id));
  v1::CreateEventResponse response;
  response.set_event_id(id);
  FERRY_ASSIGN_OR_RETURN(*response.mutable_handle(), event->event().Export());
  return response;
}

void WaitEvent(const Caller& caller, const v1::WaitEventRequest& request,
               Reply<v1::WaitEventResponse> reply) {
  const auto event = caller.client->events().Find(request.event_id());
  if (!event.ok()) return reply(event.status());
  (*event)->AwaitRecording([reply = std::move(reply)](absl::StatusOr<bool> recorded) mutable {
    if (!recorded.ok()) return reply(recorded.status());
    v1::WaitEventResponse response;
    response.set_recorded(*recorded);
    reply(std::move(response));
  });
}

}  // namespace ferry::server::ops
