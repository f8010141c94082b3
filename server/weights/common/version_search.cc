#include "server/weights/common/version_search.h"

#include <algorithm>

namespace ferry::server {
namespace {

bool IsAbandoned(const v1::Manifest& manifest, const VersionSearch::Local& local) {
  const auto abandons_it = [&](const ManifestPointer& other) {
    return other->info().serial() > manifest.info().serial() &&
           Abandons(RunKeyOf(*other), other->info().version(), manifest);
  };
  return std::ranges::any_of(local.cached, abandons_it) ||
         std::ranges::any_of(local.held, abandons_it);
}

}  // namespace

absl::Status VersionSearch::Check(const v1::VersionSelector& selector) {
  FERRY_RETURN_IF_ERROR(CheckName("tag", selector.tag()));
  if (selector.has_version() && !selector.tag().empty()) {
    return InvalidArgument("both the version %d and the tag %s are given; give one",
                           selector.version(), Quote(selector.tag()));
  }
  const uint64_t serial = selector.newer_than();
  if (serial == 0 || IsSerial(serial)) return absl::OkStatus();
  return InvalidArgument(
      "newer_than is %d, which is no serial; give the `serial` of the last fetch and not its step, "
      "or 0 at first. To wait for a step, give it as `version`, with newer_than=0",
      serial);
}

VersionSearch::VersionSearch(ModelName name, v1::VersionSelector selector, Period peer_timeout,
                             Instant now, Period election)
    : name_(std::move(name)),
      selector_(std::move(selector)),
      peer_timeout_(peer_timeout),
      gives_up_at_(now + peer_timeout + election),
      deadline_(now + PeriodOf(selector_.wait())) {}

v1::CatalogRequest VersionSearch::NextRequest(const Local& local, Instant now) const {
  v1::CatalogRequest request;
  request.set_last_serial(local.last_serial);
  v1::CatalogRequest::Find& find = *name_.WriteTo(request).mutable_find();
  *find.mutable_asker() = local.self;
  *find.mutable_selector() = selector_;
  *find.mutable_selector()->mutable_wait() = ToDurationProto(deadline_ - now);
  *find.mutable_hold() = ToDurationProto(peer_timeout_ / 4);
  find.mutable_failed_attempt_ids()->Add(failed_attempt_ids_.begin(), failed_attempt_ids_.end());
  for (const ManifestPointer& manifest : local.cached) {
    if (WaitsForLabel(selector_) && IsAbandoned(*manifest, local)) continue;
    v1::CatalogRequest::Find::CachedVersion& cached = *find.add_cached();
    cached.set_id(manifest->info().id());
    cached.set_version(manifest->info().version());
    cached.set_serial(manifest->info().serial());
    cached.set_coordinator_id(manifest->coordinator_id());
    cached.set_run_key(std::string(RunKeyOf(*manifest)));
  }
  return request;
}

absl::StatusOr<std::optional<v1::Found>> VersionSearch::OnAnswer(
    absl::StatusOr<v1::WeightsResponse> answer, const Local& local, Instant now) {
  if (answer.ok() && answer->has_refusal()) {
    return first_failure_.ok() ? FromProto(answer->refusal()) : first_failure_;
  }
  if (answer.ok() && !answer->has_found()) return std::nullopt;
  if (answer.ok()) {
    v1::Found& found = *answer->mutable_found();
    if (!found.mutable_manifest()->MergeFromString(
            std::exchange(*found.mutable_packed_placement(), {}))) {
      return absl::DataLossError("the coordinator sent a malformed manifest");
    }
    if (!found.is_only_cached()) return std::move(found);
    for (const ManifestPointer& manifest : local.cached) {
      if (manifest->info().id() != found.manifest().info().id()) continue;
      *found.mutable_manifest() = *manifest;
      found.mutable_manifest()->mutable_info()->clear_tags();
      for (int i = 0; i < manifest->holders_size(); ++i) found.add_absent_holders(i);
      return std::move(found);
    }
    return std::nullopt;  // The copy has been evicted meanwhile.
  }

  if (!absl::IsUnavailable(answer.status())) return answer.status();
  if (std::optional<v1::Found> found = FindHere(local)) return found;
  const Instant limit = selector_.has_newer_than() ? deadline_ : std::min(deadline_, gives_up_at_);
  if (now < limit) return std::nullopt;
  FERRY_RETURN_IF_ERROR(first_failure_);
  if (!selector_.tag().empty()) {
    return Annotate(answer.status(),
                    "only the coordinator knows which version has the tag; give the version");
  }
  if (WaitsForLabel(selector_)) {
    return Annotate(answer.status(),
                    "only the coordinator knows which run is current; to take any run's version "
                    "with this label, give no newer_than");
  }
  if (std::ranges::any_of(local.cached, &v1::Manifest::needs_coordinator)) {
    return Annotate(answer.status(),
                    "this node's copy was made while no holder could note that, so only the "
                    "coordinator can say that it was not dropped; give that a --state_dir");
  }
  if (!local.has_unconfirmed) return answer.status();
  return Annotate(answer.status(),
                  "the versions in --state_dir are served once the coordinator has "
                  "said that they were not dropped");
}

std::optional<v1::Found> VersionSearch::FindHere(const Local& local) const {
  if (WaitsForLabel(selector_) || !selector_.tag().empty()) return std::nullopt;
  std::vector<ManifestPointer> known = local.held;
  known.insert(known.end(), local.cached.begin(), local.cached.end());
  std::ranges::stable_sort(known, std::greater<>(),
                           [](const ManifestPointer& one) { return one->info().serial(); });
  for (const ManifestPointer& manifest : known) {
    if (!Selects(selector_, manifest->info()) || manifest->needs_coordinator() ||
        std::ranges::count(failed_attempt_ids_, manifest->info().id()) > 0) {
      continue;
    }
    v1::Found found;
    *found.mutable_manifest() = *manifest;
    found.mutable_manifest()->mutable_info()->clear_unavailable_reason();
    found.mutable_manifest()->mutable_info()->clear_tags();
    found.set_attempt_id(manifest->info().id());
    return found;
  }
  return std::nullopt;
}

absl::Status VersionSearch::OnFailed(const v1::Found& found, const absl::Status& error,
                                     Instant now) {
  const v1::VersionInfo& info = found.manifest().info();
  const absl::Status named = Annotate(error, "cannot fetch " + name_.ToString(info.version()));
  // Prefer the newer version's error: that an older one lacks a tensor, say, would mislead.
  if (!absl::IsUnavailable(error)) {
    return first_failure_.ok() || absl::IsCancelled(error) || info.serial() > failed_serial_
               ? named
               : first_failure_;
  }
  failed_attempt_ids_.push_back(found.attempt_id());
  if (found.is_only_cached() || !info.unavailable_reason().empty()) return absl::OkStatus();
  // The version was listed as whole, so the fault may be this node's. Waiting would only hide it.
  deadline_ = std::min(deadline_, now);
  if (first_failure_.ok()) failed_serial_ = info.serial();
  first_failure_.Update(named);
  return absl::OkStatus();
}

}  // namespace ferry::server
