// Lets the wheel's programs run with GCC 11's libstdc++, as manylinux_2_34 asks. GCC 12 gave this
// one function a new symbol version, and they use nothing else that is newer.
#include <pthread.h>

#include <condition_variable>
#include <mutex>

void std::condition_variable::wait(std::unique_lock<std::mutex>& lock) {
  pthread_cond_wait(native_handle(), lock.mutex()->native_handle());
}
