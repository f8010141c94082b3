// Calls into the C++ client from Python's threads.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <utility>

#include <atomic>
#include "absl/functional/function_ref.h"
#include "core/status.h"

namespace ferry::python {

// Raises the tensorferry.Error for a status that is not OK.
void Unwrap(const absl::Status& status);
template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  Unwrap(result.status());
  return *std::move(result);
}

// Lets other threads run during `work`. Raises what a signal handler has raised meanwhile.
void WithoutGil(absl::FunctionRef<void()> work);

// For ConnectOptions::interrupted: runs Python's signal handlers, and says whether one has raised,
// or whether this thread's `interruption` is set.
bool IsInterrupted();

// Lets another thread end this thread's waits.
inline thread_local const std::atomic<bool>* interruption = nullptr;

// For ConnectOptions::current_stream: asks Python, and leaves what that raises for WithoutGil().
void* CurrentStream(int gpu);

// For ConnectOptions::free_gpu_cache, in the same way.
bool FreeGpuCache();

// Returns the value of a call that blocks, or raises its error.
template <typename Call>
auto Await(Call call) {
  std::optional<decltype(call())> result;
  WithoutGil([&] { result.emplace(call()); });
  return Unwrap(*std::move(result));
}

// Wraps a blocking method so that it releases the GIL and raises its error.
template <typename Class, typename Result, typename... Arguments>
auto Blocking(Result (Class::*method)(Arguments...) const) {
  return [method](const Class& self, Arguments... arguments) {
    return Await([&] { return (self.*method)(arguments...); });
  };
}

// Wraps something that holds Python objects, so that any thread may drop it. The client's threads
// never take the GIL: its holder may be waiting for them, or the interpreter may have gone.
std::shared_ptr<void> DroppableAnywhere(std::shared_ptr<void> needs_gil);

}  // namespace ferry::python
