#include "server/cluster/etcd_address.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/text.h"

namespace ferry::server {

absl::StatusOr<EtcdAddress> EtcdAddress::Parse(absl::string_view text) {
  // The error must not quote a password.
  if (absl::StrContains(text, '@')) {
    return InvalidArgument(
        "the address has a user in it; give --etcd_user and --etcd_password_file");
  }
  const auto refuse = [whole = text](absl::string_view why) {
    return InvalidArgument("%s %s; write etcd://HOST:PORT[,HOST:PORT...]/CLUSTER", Quote(whole),
                           why);
  };
  if (!absl::ConsumePrefix(&text, kScheme) || absl::StrContains(text, "://")) {
    return refuse("has another scheme");
  }
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits('/', 1));
  EtcdAddress address = {.cluster = std::string(absl::StripSuffix(parts.second, "/"))};
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("._-", c);
  };
  if (address.cluster.empty()) return refuse("names no cluster");
  if (address.cluster.size() > 64 || !std::ranges::all_of(address.cluster, is_plain)) {
    return refuse("needs a cluster name of up to 64 letters, digits, '.', '_' and '-'");
  }
  for (const absl::string_view word : absl::StrSplit(parts.first, ',')) {
    const absl::StatusOr<HostPort> endpoint = HostPort::Parse(absl::StripAsciiWhitespace(word));
    if (!endpoint.ok() || endpoint->port == 0) {
      return refuse("has the endpoint " + Quote(word) + ", which is no host and port");
    }
    address.endpoints.push_back(*endpoint);
  }
  return address;
}

std::string EtcdAddress::ToString() const {
  const auto append = [](std::string* out, const HostPort& one) { *out += one.ToString(); };
  return absl::StrCat(kScheme, absl::StrJoin(endpoints, ",", append), "/", cluster);
}

}  // namespace ferry::server
