// The bytes that a daemon reads without gRPC: a client's ring, and a request for the metrics page.
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/match.h"
#include "core/limits.h"
#include "core/text.h"
#include "server/rpc/page_server.h"
#include "server/rpc/ring_port.h"
#include "tests/fuzz/targets.h"

namespace ferry::fuzz {
namespace {

struct RingEnds {
  Ring Open(Ring::End end) const {
    UniqueFd no_bell;
    return *Ring::Open(memory.get(), no_bell, end);
  }

  UniqueFd memory = *Ring::NewMemory();
  Ring client = Open(Ring::End::kClient);
  Ring daemon = Open(Ring::End::kDaemon);
};

// Each step is a letter and a 16-bit number. 'P' puts that many bytes, and 'T' takes them. 'C', 'R'
// and 'E' overwrite a word of the shared memory: among the calls, the results, or at the end.
bool Bytes(const std::string& input) {
  RingEnds ring;
  const off_t size = lseek(ring.memory.get(), 0, SEEK_END);
  std::string sent, received;
  bool is_overwritten = false;
  for (size_t at = 0; at + 3 <= input.size() && sent.size() < kMiB; at += 3) {
    const int number =
        static_cast<uint8_t>(input[at + 1]) << 8 | static_cast<uint8_t>(input[at + 2]);
    const char step = input[at];
    if (step == 'P') {
      std::string bytes(number, '\0');
      std::iota(bytes.begin(), bytes.end(), at);
      absl::string_view unsent = bytes, reply = bytes;
      ring.client.PutOrAskForRoom(unsent);
      sent.append(bytes, 0, bytes.size() - unsent.size());
      ring.daemon.PutOrAskForRoom(reply);
    } else if (step == 'T') {
      const size_t length = received.size() + number;
      ring.daemon.Take(received, length);
      Expect(received.size() <= length, "no more is taken than was asked for");
      std::string reply;
      ring.client.Take(reply, number);
    } else if (step == 'C' || step == 'R' || step == 'E') {
      const off_t start = step == 'C' ? 0 : step == 'R' ? size / 2 - 256 : size - 4;
      const std::string word = input.substr(at + 3, 4);
      const off_t offset = step == 'E' ? start - number : start + number;
      Expect(pwrite(ring.memory.get(), word.data(), word.size(), offset) >= 0, "it is written");
      is_overwritten = true;
    }
  }
  if (!is_overwritten) {
    ring.daemon.Take(received, sent.size() + 1);
    Expect(received == sent, "bytes arrive as they were sent");
  }
  Expect(IsUtf8(ring.client.reason()), "the reason is text");
  return !received.empty();
}

// Framed requests, read until one is refused or the bytes run out.
bool Frames(const std::string& input) {
  RingEnds ring;
  absl::string_view unsent = input;
  ring.client.Put(unsent);
  server::Budget overhead(kMiB, "messages", "send less");
  const auto own = std::make_shared<server::Budget>(kMiB, "this client's messages", "send less");
  server::RingPort port(std::move(ring.daemon), overhead);
  int read_count = 0;
  for (bool is_read = true; is_read; read_count += is_read ? 1 : 0) {
    is_read = false;
    v1::SubmitRequest request;
    port.Read(request, own, [&](const auto& share) { is_read = share.ok(); });
    while (port.Step()) continue;
  }
  port.Abandon();
  Expect(read_count <= std::ssize(input) / 4, "each request has its own length");
  return read_count > 0;
}

bool Rings(const std::string& input) {
  return !input.empty() && (input[0] == 'F' ? Frames : Bytes)(input.substr(1));
}

std::vector<std::string> RingSeeds() {
  using namespace std::string_literals;
  v1::SubmitRequest request;
  request.add_calls();
  std::string frame;
  Ring::Frame(request, frame);
  return {"F" + frame + frame, "BP\xC0\1T\xA0\0P\xC0\2"s,
          "BP\0\11T\0\1C\0\0\xFF\0\0T\xFF\xFFR\0\xC0P\xFF\xFF"
          "E\0\xFC\xFF\xFF\xFF"s};
}

bool Pages(const std::string& input) {
  std::array<int, 2> fds = {};
  Expect(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds.data()) == 0, "there is a socket");
  const UniqueFd scraper(fds[0]);
  Expect(write(scraper.get(), input.data(), input.size()) == std::ssize(input), "it is sent");
  shutdown(scraper.get(), SHUT_WR);
  server::BlockingPool threads;
  server::ServePage({"/metrics", "text/plain", [] { return "the page"; }}, threads)(
      UniqueFd(fds[1]), absl::OkStatus());
  threads.Stop();
  std::string response(1024, '\0');
  response.resize(std::max<ssize_t>(0, read(scraper.get(), response.data(), response.size())));
  const bool is_served = absl::EndsWith(response, "the page");
  Expect(!is_served || absl::StrContains(input, "/metrics"), "only its path gives the page");
  return is_served;
}

}  // namespace

std::vector<Target> PortTargets() {
  return {{"rings", Rings, RingSeeds()},
          {"pages", Pages, {"GET /metrics?a=b HTTP/1.1\r\nHost: h\r\n\r\n"}}};
}

}  // namespace ferry::fuzz
