// What a client can do to the ring that it shares with its daemon.
#include <unistd.h>

#include "core/os/ring.h"
#include "core/text.h"
#include "tests/fuzz/targets.h"

namespace ferry::fuzz {
namespace {

// Each step takes three bytes: what to do, and a number. 'S' and 'T' overwrite the shared memory.
bool Rings(const std::string& input) {
  const UniqueFd memory = *Ring::NewMemory();
  const off_t memory_size = lseek(memory.get(), 0, SEEK_END);
  UniqueFd no_bell;
  Ring client = *Ring::Open(memory.get(), no_bell, Ring::End::kClient);
  Ring daemon = *Ring::Open(memory.get(), no_bell, Ring::End::kDaemon);
  std::string sent, received;
  bool is_honest = true;
  for (size_t at = 0; at + 3 <= input.size(); at += 3) {
    const size_t number =
        static_cast<uint8_t>(input[at + 1]) << 8 | static_cast<uint8_t>(input[at + 2]);
    std::string bytes(number, static_cast<char>(at));
    absl::string_view rest = bytes;
    if (input[at] == 'P') {
      client.PutOrAskForRoom(rest);
      sent.append(bytes, 0, bytes.size() - rest.size());
    } else if (input[at] == 'G') {
      const size_t length = received.size() + number;
      daemon.Take(received, length);
      Expect(received.size() <= length, "no more is taken than was asked for");
    } else if (input[at] == 'L') {
      daemon.TakeLength();
      is_honest = false;  // The length's bytes are missing from `received`.
    } else if (input[at] == 'A') {
      daemon.PutOrAskForRoom(rest);
      daemon.AskForBytes();
    } else if (input[at] == 'S' || input[at] == 'T') {
      const off_t offset = (input[at] == 'S' ? 0 : memory_size / 2 - 256) + std::ssize(bytes);
      const std::string word = input.substr(at + 3, 4);
      Expect(pwrite(memory.get(), word.data(), word.size(), offset) >= 0, "it can be written");
      is_honest = false;
    }
  }
  Expect(!is_honest || sent.starts_with(received), "bytes arrive as they were sent");
  Expect(IsUtf8(client.reason()), "the reason is text");
  return !received.empty();
}

}  // namespace

std::vector<Target> RingTargets() {
  using namespace std::string_literals;
  return {{"rings",
           Rings,
           {"P\xC0\1G\xA0\0P\xC0\2G\xFF\xFF"s,
            "P\0\11L\0\0G\0\1S\0\0\xFF\0\0G\xFF\xFFT\0\300A\xFF\xFF"s}}};
}

}  // namespace ferry::fuzz
