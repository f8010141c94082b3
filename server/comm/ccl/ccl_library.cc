#include "server/comm/ccl/ccl_library.h"

#include <array>
#include <climits>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "core/os/shared_library.h"
#include "core/text.h"

namespace ferry::server {
namespace {

using Comm = CclLibrary::Comm;
using Result = CclLibrary::Result;

// The first release with non-blocking communicators that can be aborted at any time.
constexpr int kOldestNccl = 21800;

struct NcclId {
  std::array<char, 128> bytes;
};

// ncclConfig_t as of 2.14, and the field that has since taken its padding. NCCL fills in the rest.
struct NcclConfig {
  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xCAFEBEEF;
  unsigned version = 21400;
  int blocking = 0;
  int cga_cluster_size = INT_MIN;
};

std::string FormatNcclVersion(int code) {
  const int scale = code < 10000 ? 1000 : 10000;
  return absl::StrCat(code / scale, ".", code % scale / 100, ".", code % 100);
}

absl::StatusOr<SharedLibrary> OpenFile(const std::string& file, absl::string_view name,
                                       absl::string_view flag) {
  absl::StatusOr<SharedLibrary> opened = SharedLibrary::Open(file);
  if (opened.ok()) return opened;
  return absl::NotFoundError(absl::StrFormat(
      "ferryd cannot open %s (%s); install it, or give its path with %s, or use backend gloo", name,
      opened.status().message(), flag));
}

void BindCommon(SharedLibrary& file, const std::string& prefix, CclLibrary& library) {
  const auto bind = [&](const char* name, auto& function) {
    file.Bind((prefix + name).c_str(), function);
  };
  bind("AllGather", library.all_gather);
  bind("AllReduce", library.all_reduce);
  bind("Broadcast", library.broadcast);
  bind("CommAbort", library.abort);
  bind("Recv", library.recv);
  bind("Reduce", library.reduce);
  bind("ReduceScatter", library.reduce_scatter);
  bind("Send", library.send);

  Result (*make_id)(char*) = nullptr;
  Result (*async_error)(Comm, Result*) = nullptr;
  bind("GetUniqueId", make_id);
  bind("CommGetAsyncError", async_error);
  library.make_id = make_id;
  library.async_error = [async_error](Comm comm) {
    Result error = CclLibrary::kSuccess;
    const Result asked = async_error(comm, &error);
    return asked == CclLibrary::kSuccess ? error : asked;
  };
}

}  // namespace

absl::Status CclLibrary::Check(Result result, absl::string_view what) const {
  if (result == kSuccess || result == kInProgress) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrFormat("%s failed while %s: %s", name, what, Printable(describe(result), 600)));
}

absl::StatusOr<CclLibrary> OpenNccl(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(SharedLibrary file, OpenFile(path, "NCCL", "--nccl_library"));
  Result (*get_version)(int*) = nullptr;
  file.Bind("ncclGetVersion", get_version);
  FERRY_RETURN_IF_ERROR(Annotate(file.status(), "that is not NCCL, so check --nccl_library"));
  int version = 0;
  get_version(&version);
  if (version < kOldestNccl) {
    return absl::UnavailableError(absl::StrFormat("%s is NCCL %s; install %s or later", Quote(path),
                                                  FormatNcclVersion(version),
                                                  FormatNcclVersion(kOldestNccl)));
  }

  CclLibrary library = {"NCCL", FormatNcclVersion(version), sizeof(NcclId)};
  BindCommon(file, "nccl", library);
  library.close = library.abort;  // ncclCommDestroy waits for the node's other ranks.
  const char* (*error_string)(Result) = nullptr;
  const char* (*last_error)(Comm) = nullptr;
  Result (*init)(Comm*, int, NcclId, int, NcclConfig*) = nullptr;
  Result (*group_start)() = nullptr;
  Result (*group_end)() = nullptr;
  file.Bind("ncclGetErrorString", error_string);
  file.Bind("ncclGetLastError", last_error);
  file.Bind("ncclCommInitRankConfig", init);
  file.Bind("ncclGroupStart", group_start);
  file.Bind("ncclGroupEnd", group_end);
  FERRY_RETURN_IF_ERROR(file.status());

  library.describe = [=](Result result) {
    const std::string detail = last_error(nullptr);
    return absl::StrCat(error_string(result), detail.empty() ? "" : " (" + detail + ")");
  };
  library.start = [init](Comm* comm, int rank_count, const char* bytes, int rank) {
    NcclId id = {};
    std::memcpy(&id, bytes, sizeof(id));
    NcclConfig config;
    return init(comm, rank_count, id, rank, &config);
  };
  library.group_start = [group_start](Comm) { return group_start(); };
  library.group_end = [group_end](Comm) { return group_end(); };
  return library;
}

absl::StatusOr<CclLibrary> OpenFlagcx(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(SharedLibrary file, OpenFile(path, "FlagCX", "--flagcx_library"));
  // flagcxGetVersion returns a constant, so detect 0.13 by a symbol that it introduced.
  if (file.Has("flagcxGetUniqueId") && !file.Has("flagcxDeviceHandleInit")) {
    return absl::UnavailableError(Quote(path) +
                                  " is FlagCX 0.12 or older, whose flagcxGetUniqueId has another "
                                  "ABI; install FlagCX 0.13 or later");
  }
  CclLibrary library = {.name = "FlagCX",
                        .version = "0.13 or later",
                        .id_bytes = 256,
                        .start_blocks = true,
                        .stream_is_boxed = true};
  BindCommon(file, "flagcx", library);
  Result (*init)(Comm*, int, const char*, int) = nullptr;
  Result (*group_start)(Comm) = nullptr;
  Result (*group_end)(Comm) = nullptr;
  file.Bind("flagcxCommInitRank", init);
  file.Bind("flagcxCommDestroy", library.close);
  file.Bind("flagcxGroupStart", group_start);
  file.Bind("flagcxGroupEnd", group_end);
  FERRY_RETURN_IF_ERROR(Annotate(file.status(), "that is not FlagCX, so check --flagcx_library"));
  library.start = init;
  library.group_start = group_start;
  library.group_end = group_end;

  // FlagCX cannot report async errors across GPU vendors; only op deadlines catch those.
  library.async_error = [ask = library.async_error](Comm comm) {
    constexpr Result kNotSupported = 9;
    const Result result = ask(comm);
    return result == kNotSupported ? CclLibrary::kSuccess : result;
  };
  // flagcxGetErrorString gives one text for all.
  library.describe = [](Result result) {
    static constexpr auto kKinds = std::to_array<absl::string_view>(
        {"", "device error", "system error", "internal error", "invalid argument", "invalid usage",
         "remote error", "", "error of the maker's library", "not supported"});
    return absl::StrCat(
        result > 0 && result < std::ssize(kKinds) ? kKinds[result] : "unknown error", " (", result,
        "; FLAGCX_DEBUG=INFO tells more)");
  };
  return library;
}

}  // namespace ferry::server
