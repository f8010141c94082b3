#include "server/process/advertised.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/os/resolver.h"
#include "core/text.h"

namespace ferry::server {
namespace {

bool IsIpv6(const std::string& ip) { return absl::StrContains(ip, ':'); }
bool IsLoopback(const std::string& ip) { return ip.starts_with("127.") || ip == "::1"; }

// The numeric address, or empty if other hosts cannot use it, as with link-local IPv6.
std::string TextOf(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  const bool is_ip =
      address != nullptr && (address->sa_family == AF_INET || address->sa_family == AF_INET6);
  if (!is_ip) return "";
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return absl::StartsWith(text.data(), "fe80:") ? "" : text.data();
}

std::vector<Advertised> OwnAddresses() {
  std::vector<Advertised> all;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return all;
  for (const ifaddrs* next = first; next != nullptr; next = next->ifa_next) {
    const std::string ip = TextOf(next->ifa_addr);
    if (!ip.empty()) all.push_back({ip, ip, next->ifa_name, IsLoopback(ip)});
  }
  freeifaddrs(first);
  return all;
}

std::vector<std::string> LookUp(const std::string& host) {
  std::vector<std::string> ips;
  const absl::StatusOr<AddressList> list = ResolveHost(host);
  if (!list.ok()) return ips;
  for (const addrinfo* next = list->get(); next != nullptr; next = next->ai_next) {
    ips.push_back(TextOf(next->ai_addr));
  }
  return ips;
}

std::vector<Advertised> Candidates(const std::string& given, const std::vector<Advertised>& own) {
  std::vector<Advertised> found;
  if (if_nametoindex(given.c_str()) != 0) {
    std::ranges::copy_if(own, std::back_inserter(found),
                         [&](const Advertised& address) { return address.interface == given; });
    return found;
  }
  for (const std::string& ip : LookUp(given)) {
    if (const auto match = std::ranges::find(own, ip, &Advertised::ip); match != own.end()) {
      found.push_back({given, ip, match->interface, match->is_loopback});
    } else if (ip.starts_with("127.")) {
      found.push_back({given, ip, "lo", true});
    }
  }
  return found;
}

}  // namespace

absl::StatusOr<Advertised> Advertised::Resolve(const std::string& given, const HostPort& listen) {
  const std::vector<Advertised> own = OwnAddresses();
  std::vector<Advertised> found = Candidates(given, own);
  if (found.empty()) {
    const auto format = [](std::string* out, const Advertised& address) {
      absl::StrAppend(out, address.interface, " ", address.ip);
    };
    return InvalidArgument(
        "%s leads to no address of this node; give --advertise an interface or an address, from: "
        "%s",
        Quote(given), Printable(absl::StrJoin(own, ", ", format), 400));
  }
  const std::string example = found[0].ip;
  const std::vector<std::string> served = LookUp(listen.host);
  std::erase_if(found, [&](const Advertised& address) {
    if (listen.IsWildcard()) return IsIpv6(address.ip) && !IsIpv6(listen.host);
    return std::ranges::count(served, address.ip) == 0;
  });
  if (found.empty()) {
    return InvalidArgument(
        "--advertise %s is %s, which --listen %s does not serve; listen there, "
        "or on [::] for all addresses",
        Quote(given), example, listen.ToString());
  }
  return std::ranges::min(found, {}, [](const Advertised& address) {
    return std::pair(address.is_loopback, IsIpv6(address.ip));
  });
}

void Advertised::TellGpuLibraries() const {
  for (const std::string library : {"NCCL", "FLAGCX"}) {
    const std::string variable = library + "_SOCKET_IFNAME";
    if (std::getenv(variable.c_str()) != nullptr) continue;
    setenv(variable.c_str(), ("=" + interface).c_str(), 1);  // Without "=" it would be a prefix.
    setenv((library + "_SOCKET_FAMILY").c_str(), IsIpv6(ip) ? "AF_INET6" : "AF_INET", 0);
  }
}

std::string NetworkId() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return boot + std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return Printable(name.data(), name.size());
}

}  // namespace ferry::server
