// How Gloo's pairs connect. In Debian 12's Gloo, each pair listens on a port of its own until it
// has a connection. In Debian 13's, a device keeps one port open for all its pairs, aborts if it
// cannot accept there, and calls back into pairs that have been destroyed. For that one, this
// closes the device's port and does as the older does, which also lets daemons of the two builds
// link up.
#pragma once

#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <cstring>
#include <filesystem>
#include <system_error>

#include "core/os/unique_fd.h"
#include "gloo/transport/tcp/context.h"
#include "gloo/transport/tcp/device.h"
#include "gloo/transport/tcp/pair.h"

namespace ferry::server::gloo_listening {

namespace tcp = gloo::transport::tcp;

#if !__has_include("gloo/transport/tcp/listener.h")

using Device = tcp::Device;

class Pair : public tcp::Pair {
 public:
  using tcp::Pair::Pair;
  void Listen() {}  // Gloo's constructor has done so.
};

#else

// Returns the result of a system call, and throws, as Gloo does, if that has failed.
inline int Checked(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return result;
}

// All zeros if `fd` is no socket.
inline sockaddr_storage AddressOf(int fd) {
  sockaddr_storage address = {};
  socklen_t size = sizeof(address);
  getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size);
  return address;
}

class Device : public tcp::Device {
 public:
  // The listener's descriptor is private, so it is found by its address.
  explicit Device(const tcp::attr& attr) : tcp::Device(attr) {
    static auto* const ignores = new IgnoresEvents();
    const sockaddr_storage wanted = nextAddress().getSockaddr();
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const int fd = std::stoi(entry.path().filename());
      const sockaddr_storage address = AddressOf(fd);
      if (std::memcmp(&address, &wanted, attr.ai_addrlen) != 0) continue;
      // Gloo's destructor expects the descriptor to be open and watched still.
      registerDescriptor(fd, EPOLLONESHOT, ignores);
      shutdown(fd, SHUT_RD);
    }
  }

  const tcp::attr& attr() const { return attr_; }

 private:
  struct IgnoresEvents : tcp::Handler {
    void handleEvents(int) override {}
  };
};

// In the state CONNECTING, `fd_` is first the listening socket. The end with the higher address
// then replaces it by one that dials the other end.
class Pair : public tcp::Pair {
 public:
  using tcp::Pair::Pair;

  void Listen() {
    const std::lock_guard lock(m_);
    UniqueFd listener = NewSocket();
    const auto* address = reinterpret_cast<const sockaddr*>(&attr().ai_addr);
    Checked(bind(listener.get(), address, attr().ai_addrlen), "bind");
    Checked(listen(listener.get(), 1), "listen");
    self_ = tcp::Address(AddressOf(listener.get()));
    Watch(std::move(listener), EPOLLIN, CONNECTING);
  }

  void connect(const std::vector<char>& bytes) override {
    std::unique_lock lock(m_);
    peer_ = tcp::Address(bytes);
    if (state_ != CLOSED && device_->isInitiator(self_, peer_)) {
      UniqueFd dialer = NewSocket();
      const auto* address = reinterpret_cast<const sockaddr*>(&peer_.getSockaddr());
      const int result = ::connect(dialer.get(), address, sizeof(sockaddr_storage));
      if (errno != EINPROGRESS) Checked(result, "connect");
      is_dialing_ = true;
      Watch(std::move(dialer), EPOLLOUT, CONNECTING);
    }
    waitUntilConnected(lock, /*useTimeout=*/true);
  }

  void handleEvents(int events) override {
    {
      // The lock's holder may be waiting for this thread. The event comes again.
      const std::unique_lock lock(m_, std::try_to_lock);
      if (!lock) return;
      if (state_ == CONNECTING) return is_dialing_ ? FinishDialing() : Accept();
    }
    tcp::Pair::handleEvents(events);
  }

 private:
  static constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

  const tcp::attr& attr() const { return static_cast<const Device*>(device_)->attr(); }

  // An accepted socket inherits TCP_NODELAY from its listener.
  UniqueFd NewSocket() const {
    UniqueFd fd(Checked(socket(attr().ai_family, SOCK_STREAM | kSocketFlags, 0), "socket"));
    const int on = 1;
    Checked(setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)), "setsockopt");
    return fd;
  }

  // Makes `fd` this pair's socket, in place of any other.
  void Watch(UniqueFd fd, int events, state next) {
    if (fd_ >= 0) {
      device_->unregisterDescriptor(fd_, this);
      ::close(fd_);
    }
    fd_ = fd.release();
    device_->registerDescriptor(fd_, events, this);
    changeState(next);
  }

  void Accept() {
    const int accepted = accept4(fd_, nullptr, nullptr, kSocketFlags);
    if (accepted < 0 && errno == EAGAIN) return;
    Watch(UniqueFd(Checked(accepted, "accept")), EPOLLIN, CONNECTED);
  }

  void FinishDialing() {
    int error = 0;
    socklen_t size = sizeof(error);
    Checked(getsockopt(fd_, SOL_SOCKET, SO_ERROR, &error, &size), "getsockopt");
    if (error != 0) throw std::system_error(error, std::generic_category(), "connect");
    device_->registerDescriptor(fd_, EPOLLIN, this);
    changeState(CONNECTED);
  }

  bool is_dialing_ = false;
};

#endif

}  // namespace ferry::server::gloo_listening
