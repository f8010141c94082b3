#include "client/cpp/internal/memory/sealed_views.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "client/cpp/internal/memory/deferred_free.h"
#include "core/limits.h"
#include "core/os/unique_fd.h"

namespace ferry::internal {
namespace {

constexpr size_t kMostKept = 3;
constexpr int64_t kSmallestKept = kMiB;

// Whether any page has been copied on write. Also true if the kernel will not say.
bool HasPagesOfItsOwn(uintptr_t first_page, size_t page_count) {
  constexpr uint64_t kPresentOrSwapped = uint64_t{3} << 62;
  constexpr uint64_t kShared = uint64_t{1} << 61;
  const UniqueFd table(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  std::vector<uint64_t> entries(page_count);
  const auto size = static_cast<ssize_t>(page_count * sizeof(uint64_t));
  return pread(table.get(), entries.data(), size,
               static_cast<off_t>(first_page * sizeof(uint64_t))) != size ||
         std::ranges::any_of(entries, [](uint64_t entry) {
           return (entry & kPresentOrSwapped) != 0 && (entry & kShared) == 0;
         });
}

bool UndoWrites(std::byte* data, int64_t size) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto start = reinterpret_cast<uintptr_t>(data);
  const size_t page_count = (start + size - 1) / page - start / page + 1;
  return !HasPagesOfItsOwn(start / page, page_count) ||
         madvise(data - start % page, page_count * page, MADV_DONTNEED) == 0;
}

}  // namespace

struct SealedViews::View {
  enum class State { kInUse, kSpare, kRetired };

  bool Change(State from, State to) { return state.compare_exchange_strong(from, to); }

  const Range range;
  Bytes bytes;
  std::atomic<State> state = State::kInUse;
};

absl::StatusOr<SealedViews::Bytes> SealedViews::Map(
    const Range& range, absl::FunctionRef<absl::StatusOr<Bytes>()> map_anew) {
  using enum View::State;
  if (range.size < kSmallestKept) return map_anew();
  std::shared_ptr<View> view;
  for (const std::weak_ptr<View>& kept : views_) {
    view = kept.lock();
    if (view != nullptr && view->range == range && view->Change(kSpare, kInUse) &&
        UndoWrites(view->bytes.get(), range.size)) {
      break;
    }
    view = nullptr;
  }
  if (view == nullptr) {
    FERRY_ASSIGN_OR_RETURN(Bytes bytes, map_anew());
    view.reset(new View{range, std::move(bytes)});
    views_.push_back(view);
    Keep(kMostKept);
  }
  return Bytes(view->bytes.get(), [view](std::byte*) mutable {
    if (view->Change(kInUse, kSpare)) KeepAWhile(view);
    view = nullptr;
  });
}

void SealedViews::Keep(size_t count) {
  for (; views_.size() > count; views_.pop_front()) {
    const std::shared_ptr<View> view = views_.front().lock();
    if (view != nullptr && view->state.exchange(View::State::kRetired) == View::State::kSpare) {
      view->bytes = nullptr;
    }
  }
}

}  // namespace ferry::internal
