#include "client/cpp/client.h"
#include "client/cpp/internal/weights/weight_sync.h"
#include "core/text.h"
#include "plan/transfer_wire.h"

namespace ferry {

absl::StatusOr<Task> Client::Publish(const std::string& model, const StateDict& state,
                                     const PublishOptions& options) const {
  return weights_->Publish(*this, model, state, options);
}

absl::StatusOr<Fetched> Client::Fetch(const std::string& model, const FetchOptions& options) const {
  return weights_->Fetch(*this, model, options);
}

absl::StatusOr<Task> Client::Prefetch(const std::string& model, const FetchOptions& options) const {
  return weights_->Prefetch(model, options);
}

absl::StatusOr<VersionContents> Client::Describe(const std::string& model,
                                                 std::optional<int64_t> version) const {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  v1::Call call;
  v1::FindVersionRequest& request = *call.mutable_find_version();
  request.set_model(model);
  request.set_describe(true);
  if (version) request.mutable_selector()->set_version(*version);
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  const v1::FindVersionResponse& found = result.find_version();
  FERRY_ASSIGN_OR_RETURN(Layout layout, FromProto(found.layout()));
  return VersionContents{
      found.version(), std::move(layout.tensors), {found.tied_to().begin(), found.tied_to().end()}};
}

absl::StatusOr<std::vector<v1::VersionInfo>> Client::Versions(const std::string& model) const {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  v1::Call call;
  call.mutable_list_versions()->set_model(model);
  std::vector<v1::VersionInfo> versions;
  do {
    FERRY_ASSIGN_OR_RETURN(v1::Result result, connection_->Call(call));
    v1::ListVersionsResponse& page = *result.mutable_list_versions();
    std::ranges::move(*page.mutable_versions(), std::back_inserter(versions));
    call.mutable_list_versions()->set_page_token(page.next_page_token());
  } while (!call.list_versions().page_token().empty());
  return versions;
}

absl::StatusOr<std::vector<v1::VersionInfo>> Client::Drop(const std::string& model,
                                                          std::optional<int64_t> version) const {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  v1::Call call;
  call.mutable_drop_versions()->set_model(model);
  if (version) call.mutable_drop_versions()->set_version(*version);
  // List the versions first: the drop's response omits metadata once it grows too large.
  std::vector<v1::VersionInfo> listed = Versions(model).value_or(std::vector<v1::VersionInfo>());
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  std::vector dropped(result.drop_versions().versions().begin(),
                      result.drop_versions().versions().end());
  for (v1::VersionInfo& info : dropped) {
    const auto own = std::ranges::find(listed, info.id(), &v1::VersionInfo::id);
    if (own != listed.end()) info.set_metadata(std::move(*own->mutable_metadata()));
  }
  return dropped;
}

}  // namespace ferry
