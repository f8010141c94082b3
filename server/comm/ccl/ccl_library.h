// NCCL and FlagCX, opened at run time, as one table of functions. Their collectives have the same
// parameters, and the same codes for types, reductions and results.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "core/status.h"

namespace ferry::server {

struct CclLibrary {
  using Result = int;
  using Comm = void*;
  using StreamArgument = void*;

  static constexpr Result kSuccess = 0;
  static constexpr Result kInProgress = 7;  // Ask `async_error` until it says otherwise.

  // OK for kSuccess and kInProgress. `what` is the step, as in "starting".
  absl::Status Check(Result result, absl::string_view what) const;

  std::string name;
  std::string version;
  size_t id_bytes = 0;
  bool start_blocks = false;     // `start` waits for all ranks, and cannot be cancelled.
  bool stream_is_boxed = false;  // Calls take a pointer to the CUstream.

  std::function<std::string(Result)> describe;
  std::function<Result(char* id)> make_id;
  std::function<Result(Comm*, int rank_count, const char* id, int rank)> start;
  std::function<Result(Comm)> async_error;
  std::function<Result(Comm)> group_start;
  std::function<Result(Comm)> group_end;
  Result (*abort)(Comm) = nullptr;
  Result (*close)(Comm) = nullptr;  // For an idle, healthy communicator.

  Result (*all_gather)(const void*, void*, size_t, int type, Comm, StreamArgument) = nullptr;
  Result (*all_reduce)(const void*, void*, size_t, int type, int op, Comm,
                       StreamArgument) = nullptr;
  Result (*broadcast)(const void*, void*, size_t, int type, int root, Comm,
                      StreamArgument) = nullptr;
  Result (*reduce)(const void*, void*, size_t, int type, int op, int root, Comm,
                   StreamArgument) = nullptr;
  Result (*reduce_scatter)(const void*, void*, size_t, int type, int op, Comm,
                           StreamArgument) = nullptr;
  Result (*send)(const void*, size_t, int type, int peer, Comm, StreamArgument) = nullptr;
  Result (*recv)(void*, size_t, int type, int peer, Comm, StreamArgument) = nullptr;
};

// Each gives NotFound if the file cannot be opened, and Unavailable if it is too old.
absl::StatusOr<CclLibrary> OpenNccl(const std::string& file);
absl::StatusOr<CclLibrary> OpenFlagcx(const std::string& file);

}  // namespace ferry::server
