// The Catalog's part in drops; see server/weights/common/drop_log.h.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "core/text.h"
#include "server/weights/catalog/catalog.h"

namespace ferry::server {
namespace {

absl::Status SilentNodeError(const ModelName& name, const std::string& node) {
  return absl::UnavailableError(absl::StrFormat(
      "the drop of %s has not reached node %s, which is silent and may still serve its own copy; "
      "all others have dropped it, so drop again once that daemon is back or has ended, or another "
      "has joined under its name",
      name.ToString(), Quote(node)));
}

}  // namespace

// Tells every daemon, since any may have a cached copy, and replies once each has answered or is
// lost. A lost holder learns of the drop at its next Hello, so the drop must be on our own disk. A
// user that is only cut off keeps serving its own node until then, so the drop returns an error.
void Catalog::Drop(const ModelName& name, const v1::DropVersionsRequest& request,
                   WeightsReply reply, Step step) {
  const auto label = request.has_version() ? std::optional(request.version()) : std::nullopt;
  const auto dropping = std::make_shared<Dropping>(name, v1::WeightsResponse(), std::move(reply));
  v1::Drop drop;
  name.WriteTo(drop).set_serial(++last_serial_);
  if (label) drop.set_version(*label);
  size_t bytes = 0;
  Model& model = ModelOf(name);
  dropping->is_of_whole_model = !label;
  uint64_t oldest_serial = UINT64_MAX;
  if (request.id() != 0) drop.set_only_serial(request.serial());
  for (const CommittedVersion& version :
       request.id() != 0 ? model.versions.Drop(VersionId{request.id()}, step.now)
                         : model.versions.Drop(label, step.now)) {
    if (request.id() != 0) drop.set_only_serial(version.info().serial());
    drop.add_version_ids(version.info().id());
    oldest_serial = std::min(oldest_serial, version.info().serial());
    v1::VersionInfo& info = *dropping->response->add_versions() = version.Describe();
    if ((bytes += info.ByteSizeLong()) > kPageBytes) info.clear_metadata();
    for (const auto& [member_id, holding] : version.holdings()) {
      dropping->holder_ids.insert(member_id);
    }
    for (std::string& node : version.AwaitedNodes()) dropping->missed_nodes.insert(std::move(node));
  }
  // A node that is down may have versions that this coordinator has never heard of.
  const std::optional<std::string> unheard = label ? std::nullopt : UnheardHolderOf(name);
  if (unheard && drop.version_ids().empty()) dropping->missed_nodes.insert(*unheard);
  const bool drops_any = unheard || !drop.version_ids().empty();
  if (drops_any && NewestOf(name) == nullptr) users_.ForgetFiles(name);
  bool has_absent_user = false;
  for (const v1::ModelUser& user : users_.Of(name)) {
    const auto session = sessions_.find(IdOf(user));
    has_absent_user |= session == sessions_.end() || !session->second.has_greeted;
    if (user.has_exited()) continue;
    // A silent user may have cached a version that the catalog no longer lists.
    const bool may_have_it = !label || user.silent_after() == 0 ||
                             user.silent_after() >= oldest_serial || user.highest_label() >= *label;
    if (!may_have_it) continue;
    dropping->user_ids.insert(IdOf(user));
    SessionOf(MemberOf(user), step);  // Also finds out whether a silent user has exited since.
  }
  drop.set_missed_a_holder(!dropping->missed_nodes.empty());

  v1::CatalogUpdate update;
  // Record even a drop that finds nothing, if an absent user could come back with the version.
  if (drops_any || has_absent_user) {
    drops_.Add(*update.add_drops() = drop);
  } else {
    *update.mutable_uncache() = drop;
  }
  if (!drops_any) {
    dropping->response = absl::NotFoundError((label ? name.ToString(*label) : name.ToString()) +
                                             " is not there; list the versions to see what is");
    if (missed_nodes_.contains(name)) dropping->response = MissedHoldersError(name);
  }
  const auto goes_too = [&](const v1::Mark& mark) { return !label || drops_.Lists(IdOf(mark)); };
  Spread(RemovalsOf(name, goes_too), nullptr, step);
  dropping->unanswered_count = static_cast<int>(sessions_.size());
  for (const auto& [member_id, session] : sessions_) Tell(member_id, {update, dropping});
}

void Catalog::Settle(Dropping& dropping, const Session& session, bool may_have_it, Step step) {
  if (may_have_it && dropping.holder_ids.contains(IdOf(session.member))) {
    dropping.missed_nodes.insert(session.member.name());
  }
  if (--dropping.unanswered_count > 0) return;
  if (!dropping.missed_nodes.empty() && !dropping.is_on_own_disk) {
    missed_nodes_[dropping.name].merge(dropping.missed_nodes);
    dropping.response = MissedHoldersError(dropping.name);
  } else if (!dropping.silent_nodes.empty()) {
    dropping.response = SilentNodeError(dropping.name, *dropping.silent_nodes.begin());
  }
  step.after.Reply(std::move(dropping.reply), std::move(dropping.response));
}

absl::Status Catalog::MissedHoldersError(const ModelName& name) const {
  return absl::UnavailableError(absl::StrFormat(
      "the drop of %s is not durable: it is no longer served, but node %s did not remove it, and "
      "the coordinator could not record that %s; bring that node back before the "
      "coordinator restarts, or %s",
      name.ToString(), Quote(*missed_nodes_.at(name).begin()), own_store(), store_remedy()));
}

}  // namespace ferry::server
