#include "core/os/parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <system_error>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/rounding.h"

namespace ferry {

void ForEachPart(int64_t count, absl::FunctionRef<void(int64_t)> run) {
  constexpr int64_t kMostThreads = 8;  // More would only wait for the memory.
  // The caller may flush denormals, or round another way. New threads inherit the default too.
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  const absl::Cleanup restore = [&] { std::fesetenv(&callers); };
  if (count == 1) return run(0);
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t part = next++; part < count; part = next++) run(part);
  };
  const int64_t thread_count =
      std::min<int64_t>({kMostThreads, std::thread::hardware_concurrency(), count / 4});
  std::vector<std::jthread> helpers;
  try {
    while (std::ssize(helpers) + 1 < thread_count) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // With fewer threads it only takes longer.
  }
  work();
}

void ForEachRange(int64_t count, int64_t width,
                  absl::FunctionRef<void(int64_t begin, int64_t end)> run) {
  const int64_t step = kPartBytes / width;
  ForEachPart(DivideRoundingUp(count, step),
              [&](int64_t part) { run(part * step, std::min(count, (part + 1) * step)); });
}

}  // namespace ferry
