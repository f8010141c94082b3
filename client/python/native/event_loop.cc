// What lets an asyncio loop wait for tasks, with no thread for each.
#include <sys/eventfd.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "client/cpp/task.h"
#include "client/python/native/bindings.h"
#include "client/python/native/gil.h"
#include "core/os/unique_fd.h"

namespace ferry::python {
namespace {

// The tokens of the tasks that have ended, behind a descriptor that is readable while there are
// any. The client's threads add to it, without the GIL.
class Completions {
 public:
  int fileno() const { return state_->event.get(); }

  void Watch(const Task& task, uint64_t token) const {
    task.OnDone([state = state_, token] {
      const std::lock_guard lock(state->mutex);
      state->tokens.push_back(token);
      eventfd_write(state->event.get(), 1);
    });
  }

  std::vector<uint64_t> Take() const {
    const std::lock_guard lock(state_->mutex);
    eventfd_t ignored = 0;
    eventfd_read(state_->event.get(), &ignored);
    return std::exchange(state_->tokens, {});
  }

 private:
  struct State {
    UniqueFd event{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    std::mutex mutex;
    std::vector<uint64_t> tokens;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace

void BindEventLoop(nb::module_& module) {
  nb::class_<Completions>(module, "Completions")
      .def("__init__",
           [](Completions* self) {
             Completions made;
             if (made.fileno() < 0) Unwrap(ErrnoError("cannot make an eventfd"));
             new (self) Completions(std::move(made));
           })
      .def("fileno", &Completions::fileno)
      .def("watch", &Completions::Watch)
      .def("take", &Completions::Take);
}

}  // namespace ferry::python
