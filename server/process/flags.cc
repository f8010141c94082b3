#include "server/process/flags.h"

#include <grp.h>

#include <algorithm>
#include <functional>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "core/os/secret.h"
#include "core/os/text_file.h"
#include "core/text.h"
#include "core/version.h"

namespace ferry::server {
namespace {

constexpr char kExamples[] = R"(Examples:
  ferryd
  ferryd --listen node0:7070 --token_file token
  ferryd --listen node1:7070 --token_file token --join node0:7070
  ferryd --listen node1:7070 --token_file token --join etcd://etcd0:2379/rl --etcd_ca ca.pem
  ferryd --listen '[::]:7070' --advertise eth0 --token_file token --join node0:7070 \
      --metrics '[::]:7071' --log_format json --state_dir /var/lib/ferry

Each flag is also read from its variable. Sizes are like 512M or 2GiB, and times like 500ms or 2m.)";

absl::StatusOr<std::string> AsText(const std::string& text) { return text; }

absl::StatusOr<decltype(ServerOptions::join)> ParseJoin(const std::string& text) {
  if (absl::StrContains(text, "://")) return EtcdAddress::Parse(text);
  return HostPort::Parse(text);
}

absl::StatusOr<std::string> ReadPasswordFile(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(std::string password, ReadAsciiFile(path, 4 * kKiB));
  password.erase(password.find_last_not_of('\n') + 1);
  if (!password.empty() && !absl::StrContains(password, '\n')) return password;
  return InvalidArgument("%s must have the password as its only line", Quote(path));
}

absl::StatusOr<int> ParseThreadCount(const std::string& text) {
  constexpr int kMaxThreads = 1024;
  if (int count = 0; absl::SimpleAtoi(text, &count) && count >= 1 && count <= kMaxThreads) {
    return count;
  }
  return InvalidArgument("%s is not a number from 1 to %d", Quote(text), kMaxThreads);
}

absl::StatusOr<std::string> ParseHost(const std::string& text) {
  for (const std::string& host : {text, "[" + text + "]"}) {
    if (const auto parsed = HostPort::Parse(host + ":0"); parsed.ok() && !parsed->IsWildcard()) {
      // "node0:7070" would pass for an IPv6 address, which has at least two colons.
      if (std::ranges::count(text, ':') != 1) return parsed->host;
    }
  }
  return InvalidArgument(
      "%s is not a host; give an interface, a name or an address of this node, with no port",
      Quote(text));
}

absl::StatusOr<std::optional<std::vector<std::string>>> ParseGpus(const std::string& text) {
  if (text == "all") return std::nullopt;
  std::vector<std::string> names;
  if (text == "none") return names;
  for (absl::string_view word : absl::StrSplit(text, ',')) {
    word = absl::StripAsciiWhitespace(word);
    if (uint32_t index = 0; absl::SimpleAtoi(absl::StripPrefix(word, "cuda:"), &index)) {
      names.push_back(absl::StrCat("cuda:", index));
    } else if (absl::StartsWith(word, "GPU-")) {
      names.emplace_back(word);
    } else {
      return InvalidArgument("%s is not a GPU; write all, none, or numbers or UUIDs with commas",
                             Quote(word));
    }
  }
  return names;
}

absl::StatusOr<gid_t> ParseGroup(const std::string& text) {
  if (const group* const named = getgrnam(text.c_str())) return named->gr_gid;
  if (gid_t id = 0; absl::SimpleAtoi(text, &id)) return id;
  return InvalidArgument("%s is not a group; give a name from /etc/group, or a number",
                         Quote(text));
}

absl::StatusOr<Severity> ParseLogLevel(const std::string& text) {
  if (text == "debug") return Severity::kDebug;
  if (text == "info") return Severity::kInfo;
  if (text == "warning") return Severity::kWarning;
  if (text == "error") return Severity::kError;
  return InvalidArgument("%s is not a level; write debug, info, warning or error", Quote(text));
}

absl::StatusOr<TransportFlag> ParseTransport(const std::string& text) {
  if (text == "auto") return TransportFlag::kAuto;
  if (text == "gloo") return TransportFlag::kGloo;
  if (text == "ucx") return TransportFlag::kUcx;
  return InvalidArgument("%s is not a transport; write auto, gloo or ucx", Quote(text));
}

absl::StatusOr<LogFormat> ParseLogFormat(const std::string& text) {
  if (text == "text") return LogFormat::kText;
  if (text == "json") return LogFormat::kJson;
  return InvalidArgument("%s is not a format; write text or json", Quote(text));
}

// Collects flags as text, so that all are converted, and their errors worded, in one way.
class FlagSet {
 public:
  explicit FlagSet(CLI::App& app) : app_(app) {}

  template <typename Target, typename Parser>
  void Add(const std::string& name, const char* form, Target& target, Parser parse,
           const std::string& help) {
    const CLI::Option* option =
        app_.add_option("--" + name)->description(help)->type_name(form)->envname(Variable(name));
    conversions_.emplace_back([name, option, &target, parse]() -> absl::Status {
      if (option->count() == 0) return absl::OkStatus();
      auto value = parse(option->results().back());
      if (!value.ok()) return Annotate(value.status(), "--" + name);
      target = *std::move(value);
      return absl::OkStatus();
    });
  }

  void AddSwitch(const std::string& name, bool& target, const std::string& help) {
    app_.add_flag("--" + name, target, help)->envname(Variable(name));
  }

  absl::Status Convert() const {
    for (const auto& convert : conversions_) FERRY_RETURN_IF_ERROR(convert());
    return absl::OkStatus();
  }

 private:
  static std::string Variable(const std::string& name) {
    return "FERRY_" + absl::AsciiStrToUpper(name);
  }

  CLI::App& app_;
  std::vector<std::function<absl::Status()>> conversions_;
};

}  // namespace

absl::StatusOr<Flags> ParseFlags(int argc, const char* const* argv) {
  CLI::App app("The Tensorferry daemon. Run one on each node.", "ferryd");
  app.footer(kExamples);
  app.set_version_flag("--version", absl::StrCat("ferryd ", kVersion));

  Flags flags;
  ServerOptions& server = flags.server;
  FlagSet set(app);
  set.Add("socket", "PATH", server.socket, AsText,
          "Unix socket for this node's clients; default " + server.socket);
  set.Add("socket_group", "GROUP", server.socket_group, ParseGroup,
          "Its members may use the socket too; default only this user and root");
  set.Add("listen", "HOST:PORT", server.listen, HostPort::Parse,
          "Also serve remote clients and other daemons here; port 0 picks one");
  set.Add("advertise", "HOST", server.advertise, ParseHost,
          "The interface, address or name for gRPC, Gloo and NCCL; default the host of --listen");
  set.Add("join", "ADDRESS", server.join, ParseJoin,
          "The coordinator's HOST:PORT, or etcd://HOST:PORT[,...]/CLUSTER to elect one; default "
          "this daemon");
  set.Add("etcd_ca", "FILE", server.etcd.tls.ca, AsText,
          "Use TLS to etcd, whose certificate this authority has signed");
  set.Add("etcd_cert", "FILE", server.etcd.tls.cert, AsText, "This daemon's certificate for etcd");
  set.Add("etcd_key", "FILE", server.etcd.tls.key, AsText, "That certificate's private key");
  set.AddSwitch("etcd_plaintext", server.etcd.plaintext,
                "Allow an etcd on another host without TLS");
  set.Add("etcd_user", "NAME", server.etcd.user, AsText, "Log in to etcd as this user");
  set.Add("etcd_password_file", "FILE", server.etcd.password, ReadPasswordFile,
          "That user's password");
  set.Add("peer_timeout", "TIME", server.peer_timeout, ParseTime,
          "A daemon that is silent for this long is lost; default 10s");
  set.Add("token_file", "FILE", server.token, ReadTokenFile,
          "The token that TCP calls must carry; it also keys their encryption");
  set.AddSwitch("insecure", server.insecure, "Serve TCP with no token and no encryption");
  set.AddSwitch("trusted_network", server.trusted_network,
                "Send tensors to other hosts unencrypted, and allow RDMA; all daemons or none");
  set.Add(
      "transport", "NAME", server.transport, ParseTransport,
      "gloo, ucx or auto; default auto, which is UCX between RDMA devices of a trusted network");
  set.Add("ucx_library", "FILE", server.ucx_library, AsText, "Default " + server.ucx_library);
  set.Add("tls_cert", "FILE", server.tls.cert, AsText,
          "Use this certificate, and not one derived from the token");
  set.Add("tls_key", "FILE", server.tls.key, AsText, "The certificate's private key");
  set.Add("tls_ca", "FILE", server.tls.ca, AsText,
          "Daemons and clients must have certificates that this authority has signed");
  set.AddSwitch("tls_anonymous_clients", server.tls_anonymous_clients,
                "With --tls_ca, only daemons must");
  set.Add("state_dir", "DIR", server.state_dir, AsText,
          "Also keep published weights here, and serve them after a restart");
  set.Add("node_name", "NAME", server.node_name, AsText,
          "This node's name in errors and status; default the host's name");
  set.Add("memory_limit", "SIZE", server.memory_limit, ParseSize,
          "Host memory for tensors, like 512M or 2GiB; default half of the host's or the cgroup's");
  set.Add("parcel_size", "SIZE", server.parcel_size, ParseSize,
          "Of the messages in which this daemon fetches weights; default 1M");
  set.Add("gpus", "LIST", server.gpus, ParseGpus,
          "The GPUs to serve, like 0,1 or UUIDs, or none; default all");
  set.Add("gpu_memory_limit", "SIZE", server.gpu_memory_limit, ParseSize,
          "Each GPU's memory for tensors; default half of it");
  set.Add("nccl_library", "FILE", server.nccl_library, AsText, "Default " + server.nccl_library);
  set.Add("flagcx_library", "FILE", server.flagcx_library, AsText,
          "Default " + server.flagcx_library);
  set.Add("threads", "N", server.threads, ParseThreadCount,
          "Threads that run kernels; default one for each core");
  set.Add("log_level", "LEVEL", flags.log_level, ParseLogLevel,
          "debug, info, warning or error; default info");
  set.Add("log_format", "FORMAT", flags.log_format, ParseLogFormat, "text or json; default text");
  set.Add("metrics", "HOST:PORT", server.metrics, HostPort::Parse,
          "Serve Prometheus metrics at /metrics here, with no token");
  set.Add("grace_period", "TIME", flags.grace_period, ParseTime,
          "After SIGTERM, accepted work has this long to end; default 20s");
  set.AddSwitch("exit_with_stdin", flags.exit_with_stdin, "Shut down when standard input closes");

  set.Add("exit_when_idle", "TIME", flags.exit_when_idle, ParseTime,
          "Shut down after this long with no client and no published weights; default never");
  set.AddSwitch("detach", flags.detach,
                "Go on in the background once ready, and log to PATH.log beside the socket");

  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return Flags{.text_to_show = app.help()};
  } catch (const CLI::CallForVersion&) {
    return Flags{.text_to_show = app.version() + "\n"};
  } catch (const CLI::Error& error) {
    return InvalidArgument("%s; see ferryd --help", Printable(error.what(), 512));
  }
  FERRY_RETURN_IF_ERROR(set.Convert());
  return flags;
}

}  // namespace ferry::server
