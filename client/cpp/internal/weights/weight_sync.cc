#include "client/cpp/internal/weights/weight_sync.h"

#include "core/text.h"

namespace ferry {
namespace internal {

Task WeightSync::StartTask(v1::Call call, uint64_t publish_id) const {
  const std::shared_ptr<Connection>& connection = stager_->connection();
  std::promise<Task::Outcome> end;
  Task::Running running = {
      .connection = connection, .end = end.get_future(), .publish_id = publish_id};
  const uint64_t task_id = call.wait_task().task_id();
  const uint64_t call_id = connection->Start(
      std::move(call), [&publishes = connection->publishes(), publish_id,
                        end = std::move(end)](const absl::StatusOr<v1::Result>& result) mutable {
        if (publish_id != 0) publishes.Settle(publish_id, result.status());
        end.set_value({result.status()});
      });
  running.cancel = [call_id, task_id](Connection& open) {
    if (task_id == 0) return open.Cancel(call_id);
    v1::Call cancel;
    cancel.mutable_cancel_task()->set_task_id(task_id);
    open.Post(std::move(cancel));
  };
  Task task;
  task.running_ = std::make_shared<const Task::Running>(std::move(running));
  return task;
}

}  // namespace internal

const std::vector<TensorSpec>& Fetched::buffers() const { return contents_->buffers; }

absl::StatusOr<Tensor> Fetched::Get(const std::string& name) const {
  if (!bytes_) return InvalidArgument("the tensors were written to `into`; find them there");
  const auto found = contents_->index_of_name.find(name);
  if (found == contents_->index_of_name.end()) {
    return absl::NotFoundError("no tensor " + Quote(name) + " was fetched; see buffers()");
  }
  const TensorSpec& buffer = contents_->buffers[found->second];
  return bytes_->View(contents_->offsets[found->second] / SizeOf(buffer.dtype), buffer.shape,
                      buffer.dtype);
}

}  // namespace ferry
