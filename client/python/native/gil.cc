#include "client/python/native/gil.h"

#include <cxxabi.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <atomic>

#include "absl/cleanup/cleanup.h"

namespace ferry::python {
namespace {

namespace nb = nanobind;

// Objects dropped by threads without the GIL. Lock-free, since a fork could inherit a held lock.
struct Dropped {
  std::shared_ptr<void> needs_gil;
  Dropped* next = nullptr;
};
std::atomic<Dropped*> dropped = nullptr;

// Set while this thread is in WithoutGil().
thread_local PyThreadState* suspended = nullptr;

void DestroyDropped() {
  for (Dropped* next = dropped.exchange(nullptr); next != nullptr;) {
    delete std::exchange(next, next->next);
  }
}

// Whether this is one of Python's threads, outside WithoutGil(). The stable ABI cannot ask for the
// GIL's holder.
bool IsRunningPython() {
  return suspended == nullptr && Py_IsInitialized() != 0 &&
         PyGILState_GetThisThreadState() != nullptr;
}

void Suspend() { suspended = PyEval_SaveThread(); }

void Resume() {
  try {
    PyEval_RestoreThread(std::exchange(suspended, nullptr));
  } catch (abi::__forced_unwind&) {
    // Python is exiting, and ends its daemon threads. Unwinding this one would abort the process.
    while (true) pause();
  }
}

// Calls a function from one of Python's threads. If it raises, the result is zero.
template <typename Result, typename... Arguments>
Result AskPython(const char* module, const char* function, Arguments... arguments) {
  const bool resumes = suspended != nullptr;
  if (resumes) Resume();
  Result result = {};
  try {
    if (PyErr_Occurred() == nullptr) {
      result = nb::cast<Result>(nb::module_::import_(module).attr(function)(arguments...));
    }
  } catch (nb::python_error& error) {
    error.restore();
  }
  if (resumes) Suspend();
  return result;
}

}  // namespace

void Unwrap(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object error =
      nb::module_::import_("tensorferry.errors")
          .attr("_from_status")(status.raw_code(),
                                nb::bytes(status.message().data(), status.message().size()),
                                RanksAtFault(status));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  nb::raise_python_error();
}

void WithoutGil(absl::FunctionRef<void()> work) {
  {
    Suspend();
    const absl::Cleanup resume = Resume;
    work();
  }
  if (PyErr_Occurred() != nullptr) nb::raise_python_error();
  DestroyDropped();
}

bool IsInterrupted() {
  if (interruption != nullptr && *interruption) return true;
  // Only the main thread runs handlers.
  if (suspended == nullptr || gettid() != getpid()) return false;
  Resume();
  const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  Suspend();
  return raised;
}

void* CurrentStream(int gpu) {
  return reinterpret_cast<void*>(AskPython<uintptr_t>("tensorferry.streams", "current", gpu));
}

bool FreeGpuCache() { return AskPython<bool>("tensorferry._gpu_cache", "free"); }

std::shared_ptr<void> DroppableAnywhere(std::shared_ptr<void> needs_gil) {
  return {new Dropped{std::move(needs_gil)}, [](Dropped* entry) {
            if (IsRunningPython()) return delete entry;
            while (!dropped.compare_exchange_weak(entry->next, entry)) continue;
          }};
}

}  // namespace ferry::python
