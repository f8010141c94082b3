#include "server/rpc/grpc_etcd.h"

#include <algorithm>
#include <atomic>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "core/channel_arguments.h"
#include "core/mutex.h"
#include "core/text.h"
#include "grpcpp/create_channel.h"
#include "proto/etcd.grpc.pb.h"

namespace ferry::server {
namespace {

namespace api = etcdserverpb;

using Channel = std::shared_ptr<grpc::Channel>;
using Rpc = absl::FunctionRef<grpc::Status(const Channel&, grpc::ClientContext&)>;

constexpr absl::Duration kReadTimeout = absl::Seconds(1);
// A write waits for etcd's disks, and a login for bcrypt too.
constexpr absl::Duration kWriteTimeout = absl::Seconds(2);
constexpr absl::Duration kLoginTimeout = absl::Seconds(5);
constexpr int kLeaseSeconds = 2;
constexpr int kPageEntries = 1000;

// etcd tells these faults apart only in its text, and gRPC likewise those of TLS.
bool Says(const grpc::Status& status, absl::string_view text) {
  return absl::StrContains(status.error_message(), text);
}

bool NeedsLogin(const grpc::Status& status) {
  return status.error_code() == grpc::StatusCode::UNAUTHENTICATED ||
         Says(status, "user name is empty") || Says(status, "revision of auth store is old") ||
         Says(status, "revision in header is old");
}

class GrpcEtcd : public Etcd {
 public:
  GrpcEtcd(EtcdAddress address, EtcdCredentials credentials)
      : address_(std::move(address)),
        prefix_(address_.KeyPrefix()),
        credentials_(std::move(credentials)),
        channels_(address_.endpoints.size()) {}

  const EtcdAddress& address() const override { return address_; }

  absl::StatusOr<Entry> Get(const std::string& key) override {
    api::RangeRequest request;
    request.set_key(prefix_ + key);
    FERRY_ASSIGN_OR_RETURN(const api::RangeResponse response, Range(request));
    return response.kvs().empty() ? Entry{key} : EntryOf(response.kvs(0));
  }

  absl::StatusOr<std::vector<Entry>> List(const std::string& folder) override {
    api::RangeRequest request = RangeOf(folder);
    request.set_limit(kPageEntries);
    std::vector<Entry> entries;
    while (true) {
      FERRY_ASSIGN_OR_RETURN(const api::RangeResponse page, Range(request));
      for (const api::KeyValue& pair : page.kvs()) entries.push_back(EntryOf(pair));
      if (!page.more() || page.kvs().empty()) return entries;
      request.set_key(page.kvs().rbegin()->key() + '\0');
    }
  }

  absl::StatusOr<int64_t> Count(const std::string& folder) override {
    api::RangeRequest request = RangeOf(folder);
    request.set_count_only(true);
    FERRY_ASSIGN_OR_RETURN(const api::RangeResponse response, Range(request));
    return response.count();
  }

  absl::StatusOr<bool> Write(const Condition& condition,
                             absl::Span<const Change> changes) override {
    api::TxnRequest request;
    api::TxnRequest::Compare& compare = *request.add_compare();
    compare.set_key(prefix_ + condition.key);
    if (const int64_t* const revision = std::get_if<int64_t>(&condition.expected)) {
      compare.set_target(api::TxnRequest::Compare::TARGET_MOD_REVISION);
      compare.set_mod_revision(*revision);
    } else {
      compare.set_target(api::TxnRequest::Compare::TARGET_VALUE);
      compare.set_value(std::get<std::string>(condition.expected));
    }
    for (const Change& change : changes) {
      api::TxnRequest::Operation& operation = *request.add_success();
      if (!change.value) {
        operation.mutable_remove()->set_key(prefix_ + change.key);
        continue;
      }
      operation.mutable_put()->set_key(prefix_ + change.key);
      operation.mutable_put()->set_value(*change.value);
      operation.mutable_put()->set_lease(change.lease_id);
    }
    api::TxnResponse response;
    FERRY_RETURN_IF_ERROR(
        Call(kWriteTimeout, [&](const Channel& channel, grpc::ClientContext& context) {
          return api::KV::Stub(channel).Txn(&context, request, &response);
        }));
    return response.succeeded();
  }

  absl::Status Grant(int64_t lease_id) override {
    api::LeaseGrantRequest request;
    request.set_id(lease_id);
    request.set_ttl_seconds(kLeaseSeconds);
    return Call(kWriteTimeout, [&](const Channel& channel, grpc::ClientContext& context) {
      api::Unread response;
      const grpc::Status status =
          api::Lease::Stub(channel).LeaseGrant(&context, request, &response);
      return Says(status, "lease already exists") ? grpc::Status::OK : status;
    });
  }

  absl::StatusOr<bool> Renew(int64_t lease_id) override {
    api::LeaseResponse response;
    FERRY_RETURN_IF_ERROR(
        Call(kReadTimeout, [&](const Channel& channel, grpc::ClientContext& context) {
          api::Lease::Stub stub(channel);
          const auto stream = stub.LeaseKeepAlive(&context);
          if (stream->Write(RequestFor(lease_id)) && stream->Read(&response)) stream->WritesDone();
          return stream->Finish();
        }));
    return response.ttl_seconds() > 0;
  }

  absl::StatusOr<bool> HasLapsed(int64_t lease_id) override {
    api::LeaseResponse response;
    FERRY_RETURN_IF_ERROR(Call(kReadTimeout, [&](const Channel& channel,
                                                 grpc::ClientContext& context) {
      return api::Lease::Stub(channel).LeaseTimeToLive(&context, RequestFor(lease_id), &response);
    }));
    // Rounded down, a lease that has just been renewed already shows a second less.
    return response.ttl_seconds() < 0 ||
           response.ttl_seconds() <
               std::max<int64_t>(response.granted_ttl_seconds(), 0) - kRenewalPeriod.count();
  }

  absl::Status Revoke(int64_t lease_id) override {
    return Call(kReadTimeout, [&](const Channel& channel, grpc::ClientContext& context) {
      api::Unread response;
      return api::Lease::Stub(channel).LeaseRevoke(&context, RequestFor(lease_id), &response);
    });
  }

  std::vector<absl::Status> ProbeEndpoints() override {
    api::RangeRequest request;
    request.set_key(prefix_);
    std::vector<absl::Status> outcomes;
    for (size_t endpoint = 0; endpoint < address_.endpoints.size(); ++endpoint) {
      outcomes.push_back(
          CallAt(endpoint, kReadTimeout, [&](const Channel& channel, grpc::ClientContext& context) {
            api::RangeResponse response;
            return api::KV::Stub(channel).Range(&context, request, &response);
          }));
    }
    return outcomes;
  }

 private:
  static api::LeaseRequest RequestFor(int64_t lease_id) {
    api::LeaseRequest request;
    request.set_id(lease_id);
    return request;
  }

  api::RangeRequest RangeOf(const std::string& folder) const {
    api::RangeRequest request;
    request.set_key(prefix_ + folder);
    request.set_range_end(request.key());
    ++request.mutable_range_end()->back();
    return request;
  }

  Entry EntryOf(const api::KeyValue& pair) const {
    return {std::string(absl::StripPrefix(pair.key(), prefix_)), pair.value(), pair.mod_revision()};
  }

  absl::StatusOr<api::RangeResponse> Range(const api::RangeRequest& request) {
    api::RangeResponse response;
    FERRY_RETURN_IF_ERROR(
        Call(kReadTimeout, [&](const Channel& channel, grpc::ClientContext& context) {
          return api::KV::Stub(channel).Range(&context, request, &response);
        }));
    return response;
  }

  absl::Status Call(absl::Duration timeout, Rpc rpc) {
    const absl::Time deadline = absl::Now() + timeout;
    const size_t count = address_.endpoints.size();
    const size_t first = preferred_;
    absl::Status outcome;
    for (size_t i = 0; i < count && (i == 0 || absl::Now() < deadline); ++i) {
      const size_t endpoint = (first + i) % count;
      outcome = CallAt(endpoint, timeout, rpc);
      if (!absl::IsUnavailable(outcome)) break;
      preferred_ = (endpoint + 1) % count;
    }
    return outcome;
  }

  absl::Status CallAt(size_t endpoint, absl::Duration timeout, Rpc rpc) {
    const Channel channel = ChannelTo(endpoint);
    grpc::Status status = Try(channel, timeout, token(), rpc);
    // Also after a refusal: without a token, etcd goes by the name in our certificate.
    const bool is_refused = status.error_code() == grpc::StatusCode::PERMISSION_DENIED;
    if (!credentials_.user.empty() && (NeedsLogin(status) || (is_refused && token().empty()))) {
      status = LogIn(channel);
      if (status.ok()) status = Try(channel, timeout, token(), rpc);
    }
    const absl::Status outcome = ToStatus(status);
    // A failed channel backs off, and would fail calls to an endpoint that has since come back.
    if (const MutexLock lock(mutex_); absl::IsUnavailable(outcome)) channels_[endpoint] = nullptr;
    return Annotate(outcome, address_.endpoints[endpoint].ToString());
  }

  static grpc::Status Try(const Channel& channel, absl::Duration timeout, const std::string& token,
                          Rpc rpc) {
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    context.AddMetadata("hasleader",
                        "true");  // An etcd member without a quorum then fails at once.
    if (!token.empty()) context.AddMetadata("token", token);
    return rpc(channel, context);
  }

  grpc::Status LogIn(const Channel& channel) {
    api::AuthenticateRequest request;
    request.set_name(credentials_.user);
    request.set_password(credentials_.password);
    api::AuthenticateResponse response;
    const grpc::Status status =
        Try(channel, kLoginTimeout, "", [&](const Channel&, grpc::ClientContext& context) {
          return api::Auth::Stub(channel).Authenticate(&context, request, &response);
        });
    // gRPC ends the process if metadata has any other character.
    const bool is_printable = std::ranges::all_of(response.token(), absl::ascii_isprint);
    const MutexLock lock(mutex_);
    token_ = is_printable ? response.token() : "";
    return Says(status, "authentication is not enabled") ? grpc::Status::OK : status;
  }

  absl::Status ToStatus(const grpc::Status& status) const {
    if (status.ok()) return absl::OkStatus();
    const std::string text = Printable(status.error_message(), 300);
    if (Says(status, "certificate verify failed") || Says(status, "is not in peer certificate")) {
      return absl::PermissionDeniedError(
          "its certificate is not trusted (" + text +
          "); check --etcd_ca, and that the certificate names this host");
    }
    if (NeedsLogin(status) || Says(status, "authentication failed")) {
      return absl::PermissionDeniedError("it refuses the login (" + text +
                                         "); check --etcd_user and --etcd_password_file");
    }
    if (status.error_code() == grpc::StatusCode::PERMISSION_DENIED) {
      return absl::PermissionDeniedError(
          absl::StrCat("it denies permission; grant the user readwrite on the prefix ", prefix_));
    }
    if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED) {
      return absl::UnavailableError("it did not answer in time");
    }
    const bool may_be_tls =
        Says(status, "handshake") || Says(status, "Socket closed") || Says(status, "reset by peer");
    return absl::UnavailableError(absl::StrCat(
        "the call failed (", text, ")",
        may_be_tls ? "; if this lasts, check that --etcd_ca and --etcd_cert match its TLS" : ""));
  }

  std::string token() {
    const MutexLock lock(mutex_);
    return token_;
  }

  Channel ChannelTo(size_t endpoint) {
    const MutexLock lock(mutex_);
    Channel& channel = channels_[endpoint];
    if (channel != nullptr) return channel;
    const grpc::ChannelArguments arguments = CommonChannelArguments();
    const std::optional<TlsKeys>& tls = credentials_.tls;
    return channel =
               grpc::CreateCustomChannel("dns:///" + address_.endpoints[endpoint].ToString(),
                                         tls ? grpc::SslCredentials({tls->ca, tls->key, tls->cert})
                                             : grpc::InsecureChannelCredentials(),
                                         arguments);
  }

  const EtcdAddress address_;
  const std::string prefix_;
  const EtcdCredentials credentials_;
  std::atomic<size_t> preferred_ = 0;

  Mutex mutex_;
  std::vector<Channel> channels_ ABSL_GUARDED_BY(mutex_);  // By endpoint.
  std::string token_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<Etcd> NewGrpcEtcd(EtcdAddress address, EtcdCredentials credentials) {
  return std::make_unique<GrpcEtcd>(std::move(address), std::move(credentials));
}

}  // namespace ferry::server
