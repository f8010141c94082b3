#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::cli {
namespace {

absl::Status Print(const std::vector<v1::VersionInfo>& versions, bool json) {
  if (json) {
    v1::ListVersionsResponse all;
    all.mutable_versions()->Add(versions.begin(), versions.end());
    FERRY_ASSIGN_OR_RETURN(const std::string text, ToJson(all));
    absl::PrintF("%s\n", text);
    return absl::OkStatus();
  }
  absl::PrintF("%-24s %10s %17s %6s %8s %11s  %s\n", "model", "version", "serial", "ranks",
               "tensors", "size", "state");
  const auto quote = [](std::string* out, const std::string& tag) { *out += Quote(tag); };
  for (const v1::VersionInfo& info : versions) {
    absl::PrintF("%-24s %10d %17d %6d %8d %11s  %s%s\n", Printable(info.model(), kMaxNameBytes),
                 info.version(), info.serial(), info.rank_count(), info.tensor_count(),
                 FormatSize(info.size_bytes()),
                 info.unavailable_reason().empty()
                     ? (info.on_disk() ? "whole, on disk" : "whole")
                     : "unavailable: " + Printable(info.unavailable_reason(), 512),
                 info.tags().empty() ? "" : ", tagged " + absl::StrJoin(info.tags(), ", ", quote));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunVersions(const ConnectOptions& connect, const std::string& model, bool json) {
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  FERRY_ASSIGN_OR_RETURN(const auto versions, client.Versions(model));
  return Print(versions, json);
}

absl::Status RunDrop(const ConnectOptions& connect, const std::string& model,
                     std::optional<int64_t> version, bool json) {
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  FERRY_ASSIGN_OR_RETURN(const auto dropped, client.Drop(model, version));
  if (json) return Print(dropped, json);
  for (const v1::VersionInfo& info : dropped) {
    absl::PrintF("dropped version %d of %s\n", info.version(), Quote(info.model()));
  }
  return absl::OkStatus();
}

absl::Status RunTag(const ConnectOptions& connect, const std::string& model, const std::string& tag,
                    const VersionRef& version, bool json) {
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  FERRY_ASSIGN_OR_RETURN(const v1::VersionInfo info, client.Tag(model, tag, version));
  if (json) return Print({info}, json);
  absl::PrintF("tagged version %d of %s as %s, %s\n", info.version(), Quote(model), Quote(tag),
               info.on_disk() ? "on disk" : "in memory");
  return absl::OkStatus();
}

absl::Status RunUntag(const ConnectOptions& connect, const std::string& model,
                      const std::string& tag) {
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  FERRY_RETURN_IF_ERROR(client.Untag(model, tag));
  absl::PrintF("removed the tag %s of %s\n", Quote(tag), Quote(model));
  return absl::OkStatus();
}

absl::Status RunRollback(const ConnectOptions& connect, const std::string& model,
                         const VersionRef& version, bool json) {
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  FERRY_ASSIGN_OR_RETURN(const v1::VersionInfo info, client.RollBack(model, version));
  if (json) return Print({info}, json);
  absl::PrintF("version %d of %s is the newest, with serial %d\n", info.version(), Quote(model),
               info.serial());
  return absl::OkStatus();
}

}  // namespace ferry::cli
