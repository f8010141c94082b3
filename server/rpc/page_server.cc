#include "server/rpc/page_server.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "server/runtime/quota.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kPatience = absl::Seconds(2);
constexpr size_t kLongestRequest = 16 << 10;

bool Await(int fd, int16_t events, absl::Time deadline) {
  pollfd watched = {.fd = fd, .events = events};
  const absl::Duration left = deadline - absl::Now();
  const timespec timeout = absl::ToTimespec(left);
  return left > absl::ZeroDuration() && ppoll(&watched, 1, &timeout, nullptr) == 1;
}

// Empty if it is too long, or does not come in time.
std::string ReadRequest(int fd) {
  const absl::Time deadline = absl::Now() + kPatience;
  std::string request;
  std::array<char, 4096> buffer{};
  while (!absl::StrContains(request, "\n\r\n") && !absl::StrContains(request, "\n\n")) {
    if (request.size() > kLongestRequest || !Await(fd, POLLIN, deadline)) return "";
    const ssize_t size = recv(fd, buffer.data(), buffer.size(), 0);
    if (size <= 0) return "";
    request.append(buffer.data(), size);
  }
  return request;
}

void Respond(int fd, absl::string_view status, absl::string_view type, absl::string_view body) {
  const std::string response = absl::StrFormat(
      "HTTP/1.1 %s\r\nContent-Type: %s\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s",
      status, type, body.size(), body);
  const absl::Time deadline = absl::Now() + kPatience;
  for (absl::string_view left = response; !left.empty() && Await(fd, POLLOUT, deadline);) {
    const ssize_t size = send(fd, left.data(), left.size(), MSG_NOSIGNAL);
    if (size <= 0) return;
    left.remove_prefix(size);
  }
}

void Serve(int fd, const Page& page) {
  const std::string request = ReadRequest(fd);
  if (request.empty()) return;
  const std::vector<absl::string_view> words =
      absl::StrSplit(request, absl::MaxSplits(absl::ByAnyChar(" ?"), 2));
  if (words.size() < 3 || words[0] != "GET" || words[1] != page.path) {
    return Respond(fd, "404 Not Found", "text/plain", "there is only GET " + page.path + "\n");
  }
  Respond(fd, "200 OK", page.content_type, page.render());
}

}  // namespace

Listener::Handler ServePage(Page page, BlockingPool& threads) {
  return [page = std::make_shared<Page>(std::move(page)), &threads,
          at_once = Quota(16, "the page", "readers")](UniqueFd fd, const absl::Status& refusal) {
    absl::StatusOr<std::shared_ptr<void>> place = at_once.Take();
    if (!refusal.ok() || !place.ok()) return;
    threads.Run([page, fd = std::move(fd), place = *std::move(place)] { Serve(fd.get(), *page); });
  };
}

}  // namespace ferry::server
