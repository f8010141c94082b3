#include "client/cpp/client.h"
#include "client/cpp/internal/weights/weight_sync.h"
#include "core/text.h"
#include "core/version_files.h"
#include "core/wire.h"
#include "plan/transfer_wire.h"

namespace ferry {

namespace {

// Fills in a request that is about one version.
template <typename Request>
absl::Status Select(const std::string& model, const VersionRef& version, absl::Duration timeout,
                    Request& request) {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  FERRY_RETURN_IF_ERROR(CheckName("tag", version.tag));
  request.set_model(model);
  v1::VersionSelector& selector = *request.mutable_selector();
  if (version.label) selector.set_version(*version.label);
  selector.set_tag(version.tag);
  selector.set_id(version.id);
  *selector.mutable_wait() = ToProto(timeout);
  // A little later, so that an error from the search, which says more, comes first.
  *request.mutable_task()->mutable_timeout() = ToProto(timeout + absl::Seconds(1));
  return absl::OkStatus();
}

}  // namespace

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

PendingFetch Client::StartFetch(const std::string& model, const FetchOptions& options) const {
  return weights_->StartFetch(*this, model, options);
}

absl::StatusOr<VersionContents> Client::Describe(const std::string& model,
                                                 const VersionRef& version,
                                                 absl::Duration timeout) const {
  v1::Call call;
  FERRY_RETURN_IF_ERROR(Select(model, version, timeout, *call.mutable_find_version()));
  call.mutable_find_version()->set_describe(true);
  call.mutable_find_version()->clear_task();  // It may also have to bring the layouts.
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  const v1::FindVersionResponse& found = result.find_version();
  FERRY_ASSIGN_OR_RETURN(Layout layout, FromProto(found.layout()));
  return VersionContents{found.version(),
                         std::move(layout.tensors),
                         {found.tied_to().begin(), found.tied_to().end()},
                         {found.file_sizes_bytes().begin(), found.file_sizes_bytes().end()}};
}

absl::StatusOr<SmallFiles> Client::FetchFiles(const std::string& model, const VersionRef& version,
                                              absl::Duration timeout) const {
  FERRY_ASSIGN_OR_RETURN(const VersionContents contents, Describe(model, version, timeout));
  SmallFiles files;
  FetchOptions options = {.timeout = timeout, .id = contents.info.id(), .applied = false};
  int64_t total = 0;
  for (const auto& [name, size] : contents.file_sizes) {
    FERRY_RETURN_IF_ERROR(CheckFileName(name));
    FERRY_RETURN_IF_ERROR(CheckFileSizes(std::ssize(contents.file_sizes), total += size));
    files[name].resize(size);
    if (size > 0) options.names.push_back(TensorOfFile(name));
  }
  if (options.names.empty()) return files;
  FERRY_ASSIGN_OR_RETURN(const Fetched fetched, Fetch(model, options));
  for (auto& [name, bytes] : files) {
    if (bytes.empty()) continue;
    FERRY_ASSIGN_OR_RETURN(const Tensor tensor, fetched.Get(TensorOfFile(name)));
    FERRY_RETURN_IF_ERROR(tensor.Read(bytes.data(), std::ssize(bytes)));
  }
  return files;
}

absl::StatusOr<v1::VersionInfo> Client::Tag(const std::string& model, const std::string& tag,
                                            const VersionRef& version,
                                            absl::Duration timeout) const {
  FERRY_RETURN_IF_ERROR(CheckName("tag", tag));
  v1::Call call;
  FERRY_RETURN_IF_ERROR(Select(model, version, timeout, *call.mutable_tag_version()));
  call.mutable_tag_version()->set_tag(tag);
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  return result.tag_version().version();
}

absl::Status Client::Untag(const std::string& model, const std::string& tag) const {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  FERRY_RETURN_IF_ERROR(CheckName("tag", tag));
  v1::Call call;
  call.mutable_untag_version()->set_model(model);
  call.mutable_untag_version()->set_tag(tag);
  return connection_->Call(std::move(call)).status();
}

absl::StatusOr<v1::VersionInfo> Client::RollBack(const std::string& model,
                                                 const VersionRef& version,
                                                 absl::Duration timeout) const {
  if (!version.label && version.tag.empty() && version.id == 0) {
    return InvalidArgument("nothing says which version to roll back to; give a version or a tag");
  }
  v1::Call call;
  FERRY_RETURN_IF_ERROR(Select(model, version, timeout, *call.mutable_roll_back()));
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  return result.roll_back().version();
}

absl::StatusOr<v1::VersionInfo> Client::WaitForDisk(const std::string& model,
                                                    const VersionRef& version,
                                                    absl::Duration timeout) const {
  v1::Call call;
  FERRY_RETURN_IF_ERROR(Select(model, version, timeout, *call.mutable_wait_for_disk()));
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  return result.wait_for_disk().version();
}

absl::StatusOr<std::vector<v1::Reader>> Client::Readers(const std::string& model) const {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  v1::Call call;
  call.mutable_list_readers()->set_model(model);
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  const auto& readers = result.list_readers().readers();
  return std::vector(readers.begin(), readers.end());
}

absl::StatusOr<std::vector<v1::Reader>> Client::WaitForReaders(const std::string& model,
                                                               uint64_t serial, int count,
                                                               absl::Duration timeout) const {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  v1::Call call;
  v1::WaitForReadersRequest& request = *call.mutable_wait_for_readers();
  request.set_model(model);
  request.set_serial(serial);
  request.set_count(count);
  *request.mutable_wait() = ToProto(timeout);
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  const auto& readers = result.wait_for_readers().readers();
  return std::vector(readers.begin(), readers.end());
}

absl::Status Client::ReportApplied(const std::string& model, const v1::VersionInfo& version,
                                   const std::string& reader) const {
  FERRY_RETURN_IF_ERROR(CheckName("model name", model));
  FERRY_RETURN_IF_ERROR(CheckName("reader's name", reader));
  return connection_->Call(internal::ReportAppliedCall(model, version, reader)).status();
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

absl::StatusOr<std::vector<v1::VersionInfo>> Client::DropOnly(
    const v1::VersionInfo& version) const {
  FERRY_RETURN_IF_ERROR(CheckName("model name", version.model()));
  if (version.id() == 0) return InvalidArgument("the version has no id; give one that was listed");
  v1::Call call;
  v1::DropVersionsRequest& request = *call.mutable_drop_versions();
  request.set_model(version.model());
  request.set_version(version.version());
  request.set_id(version.id());
  request.set_serial(version.serial());
  FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_->Call(std::move(call)));
  const auto& dropped = result.drop_versions().versions();
  return std::vector(dropped.begin(), dropped.end());
}

}  // namespace ferry
