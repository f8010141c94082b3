#include "client/cpp/internal/weights/tcp_store.h"

#include <sys/socket.h>

#include <cstring>

#include "core/os/resolver.h"
#include "core/os/unique_fd.h"

namespace ferry::internal {
namespace {

constexpr timeval kPatience = {.tv_sec = 30};

// The protocol of PyTorch 2.2 and later. A query is its type and its arguments, with numbers in the
// host's byte order, and each string after its 64-bit size.
constexpr uint8_t kValidate = 0;
constexpr uint8_t kCompareSet = 2;
constexpr uint32_t kMagicNumber = 0x3C85F7CE;

template <typename Number>
std::string BytesOf(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string WithSize(const std::string& text) { return BytesOf<uint64_t>(text.size()) + text; }

absl::StatusOr<UniqueFd> Connect(const std::string& host, int port) {
  FERRY_ASSIGN_OR_RETURN(const AddressList addresses, ResolveHost(host, port));
  int error = 0;
  for (const addrinfo* next = addresses.get(); next != nullptr; next = next->ai_next) {
    UniqueFd fd(socket(next->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &kPatience, sizeof kPatience);
    setsockopt(fd.get(), SOL_SOCKET, SO_RCVTIMEO, &kPatience, sizeof kPatience);
    if (TEMP_FAILURE_RETRY(connect(fd.get(), next->ai_addr, next->ai_addrlen)) == 0) return fd;
    error = errno;
  }
  return absl::UnavailableError(strerror(error));
}

}  // namespace

absl::StatusOr<std::string> SetIfAbsent(const std::string& host, int port, const std::string& key,
                                        const std::string& value) {
  FERRY_ASSIGN_OR_RETURN(const UniqueFd fd, Connect(host, port));
  const std::string queries = BytesOf(kValidate) + BytesOf(kMagicNumber) + BytesOf(kCompareSet) +
                              WithSize(key) + WithSize("") + WithSize(value);
  // Every value of the key has the same size.
  std::string answer = WithSize(value);
  if (TEMP_FAILURE_RETRY(send(fd.get(), queries.data(), queries.size(), MSG_NOSIGNAL)) !=
          std::ssize(queries) ||
      TEMP_FAILURE_RETRY(recv(fd.get(), answer.data(), answer.size(), MSG_WAITALL)) !=
          std::ssize(answer) ||
      !answer.starts_with(BytesOf<uint64_t>(value.size()))) {
    return absl::UnavailableError("it did not answer as the store of PyTorch 2.2 or later does");
  }
  return answer.substr(sizeof(uint64_t));
}

}  // namespace ferry::internal
