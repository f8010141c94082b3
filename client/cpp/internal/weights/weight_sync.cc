#include "client/cpp/internal/weights/weight_sync.h"

#include <unistd.h>
#include <array>
#include <climits>
#include "absl/strings/str_cat.h"
#include "core/text.h"

namespace ferry {
namespace internal {

Task WeightSync::StartTask(v1::Call call, uint64_t publish_id, Keep keep) const {
  const std::shared_ptr<Connection>& connection = stager_->connection();
  Task::Running running = {
      .connection = connection, .end = std::make_shared<Task::End>(), .publish_id = publish_id};
  const uint64_t task_id = call.wait_task().task_id();
  auto on_result = [&open = *connection, publish_id, end = running.end,
                    keep = std::move(keep)](absl::StatusOr<v1::Result> result) mutable {
    if (publish_id != 0) open.publishes().Settle(publish_id, result.status());
    Task::Outcome outcome = {result.status()};
    if (result.ok()) {
      outcome.version = std::make_shared<v1::VersionInfo>(
          result->has_fetch() ? result->fetch().version() : result->wait_task().version());
    }
    if (!keep) return end->Set(std::move(outcome));
    // On the worker, since `keep` may hold the last reference to tensors, or to the connection.
    open.worker().Run([keep = std::move(keep), end, outcome, result = std::move(result)]() mutable {
      if (result.ok()) keep(*std::move(result));
      end->Set(std::move(outcome));
    });
  };
  const uint64_t call_id = connection->Start(std::move(call), std::move(on_result));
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

v1::Call ReportAppliedCall(const std::string& model, const v1::VersionInfo& version,
                           const std::string& reader) {
  std::array<char, HOST_NAME_MAX + 1> host = {};
  if (reader.empty()) gethostname(host.data(), host.size() - 1);
  v1::Call call;
  v1::ReportAppliedRequest& request = *call.mutable_report_applied();
  request.set_model(model);
  request.set_reader(reader.empty()
                         ? absl::StrCat(Printable(host.data(), host.size()), ":", CurrentProcess())
                         : reader);
  request.set_version(version.version());
  request.set_serial(version.serial());
  return call;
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
