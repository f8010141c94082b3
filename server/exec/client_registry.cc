#include "server/exec/client_registry.h"

#include "absl/strings/str_cat.h"
#include "core/limits.h"
#include "core/text.h"

namespace ferry::server {

absl::StatusOr<std::shared_ptr<Client>> ClientRegistry::Connect(ClientOptions options) {
  FERRY_RETURN_IF_ERROR(CheckName("namespace", options.name_space));
  if (constexpr absl::Duration kShortest = absl::Milliseconds(100);
      options.idle_limit < kShortest) {
    return InvalidArgument("the idle limit is %s; make it at least %s",
                           absl::FormatDuration(options.idle_limit),
                           absl::FormatDuration(kShortest));
  }
  auto client = std::make_shared<Client>(std::move(options), memory_, loop_);
  const MutexLock lock(mutex_);
  if (closed_) return absl::UnavailableError("the daemon is shutting down");
  if (clients_.size() >= kMaxClients) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the daemon has reached the limit of %d clients; close some", kMaxClients));
  }
  clients_[client->secret()] = {client,
                                ScheduleIdleCheck(client->secret(), client->options().idle_limit)};
  return client;
}

absl::StatusOr<std::shared_ptr<Client>> ClientRegistry::Find(absl::string_view secret) {
  const MutexLock lock(mutex_);
  const auto found = clients_.find(std::string(secret));
  if (found != clients_.end()) return found->second.client;
  return absl::UnavailableError(
      "no such client: it has ended, or the call lacks the metadata 'ferry-client: SECRET'; call "
      "Clients.Connect for a secret");
}

std::vector<std::shared_ptr<Client>> ClientRegistry::All() {
  std::vector<std::shared_ptr<Client>> all;
  const MutexLock lock(mutex_);
  for (const auto& [secret, entry] : clients_) all.push_back(entry.client);
  return all;
}

void ClientRegistry::End(const Client& client, const std::string& cause) {
  MutexLock lock(mutex_);
  const auto removed = clients_.extract(client.secret());
  last_end_ = EventLoop::Clock::now();
  lock.unlock();
  if (!removed) return;
  const Entry& entry = removed.mapped();
  loop_.Cancel(entry.idle_check);
  entry.client->End(cause);
  threads_.Run([ended = entry.client] { ended->tensors().Close(); });
}

absl::Duration ClientRegistry::CloseIfUnusedFor(absl::Duration limit) {
  const MutexLock lock(mutex_);
  if (!clients_.empty()) return limit;
  const absl::Duration left = limit - absl::FromChrono(EventLoop::Clock::now() - last_end_);
  if (left > absl::ZeroDuration()) return left;
  closed_ = true;
  return absl::ZeroDuration();
}

void ClientRegistry::Close() {
  {
    const MutexLock lock(mutex_);
    closed_ = true;
  }
  for (const auto& client : All()) End(*client, "its daemon shut down");
}

EventLoop::Timer ClientRegistry::ScheduleIdleCheck(const std::string& secret,
                                                   absl::Duration delay) {
  return loop_.After(delay, [this, secret] { CheckIdle(secret); });
}

void ClientRegistry::CheckIdle(const std::string& secret) {
  MutexLock lock(mutex_);
  const auto found = clients_.find(secret);
  if (found == clients_.end()) return;
  const std::shared_ptr<Client> client = found->second.client;
  const absl::Duration limit = client->options().idle_limit;
  if (const absl::Duration left = limit - client->IdleTime(); left > absl::ZeroDuration()) {
    found->second.idle_check = ScheduleIdleCheck(secret, left);
    return;
  }
  lock.unlock();
  End(*client, absl::StrCat("it was silent for ", absl::FormatDuration(limit)));
}

}  // namespace ferry::server
