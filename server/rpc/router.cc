#include "server/rpc/router.h"

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/secret.h"
#include "core/text.h"

namespace ferry::server {

grpc::Status ToGrpcStatus(const absl::Status& status, grpc::ServerContext& context) {
  // Both travel as metadata, of which clients accept 8 KiB, and percent-encoding triples the text.
  constexpr size_t kMaxMessageBytes = 1800;
  constexpr size_t kMaxRanksListed = 256;
  if (const std::vector<int> ranks = RanksAtFault(status); !ranks.empty()) {
    context.AddTrailingMetadata(
        "ferry-ranks", absl::StrJoin(absl::MakeSpan(ranks).subspan(0, kMaxRanksListed), ","));
  }
  return {static_cast<grpc::StatusCode>(status.code()),
          Printable(status.message(), kMaxMessageBytes)};
}

absl::string_view MetadataValue(const grpc::ServerContext& context, absl::string_view key) {
  const auto entry = context.client_metadata().find(grpc::string_ref(key.data(), key.size()));
  if (entry == context.client_metadata().end()) return {};
  return {entry->second.data(), entry->second.size()};
}

Router::Router(grpc::ServerBuilder& builder, std::optional<std::string> token)
    : builder_(&builder),
      token_(std::move(token)),
      queue_(builder.AddCompletionQueue()),
      hold_(queue_.get(), [](grpc::ServerCompletionQueue* queue) { queue->Shutdown(); }) {}

absl::Status Router::Admit(const grpc::ServerContext& context) const {
  absl::string_view offered = MetadataValue(context, kTokenKey);
  if (!token_ || (absl::ConsumePrefix(&offered, kTokenPrefix) && SecretsEqual(offered, *token_))) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      "the token is missing or wrong; send the one in the daemon's --token_file, as the metadata "
      "'authorization: Bearer TOKEN'");
}

void Router::StartAccepting() {
  builder_ = nullptr;
  for (const Method& method : methods_) AcceptNext(method);
}

void Router::AcceptNext(const Method& method) {
  Acceptance acceptance = method(queue_.get());
  const std::lock_guard lock(mutex_);
  if (hold_ == nullptr) return;
  acceptance.post(Tag([this, &method, hold = hold_, serve = std::move(acceptance.serve),
                       tag = std::move(acceptance.tag_if_served)](bool ok) mutable {
    if (!ok) return;  // The server is shutting down.
    std::ignore = tag.release();
    AcceptNext(method);
    serve(std::move(hold));
  }));
}

void Router::Run() {
  void* tag = nullptr;
  bool ok = false;
  while (queue_->Next(&tag, &ok)) {
    const std::unique_ptr<Completion> completion(static_cast<Completion*>(tag));
    (*completion)(ok);
  }
}

void Router::Stop() {
  const std::lock_guard lock(mutex_);
  hold_ = nullptr;
}

}  // namespace ferry::server
