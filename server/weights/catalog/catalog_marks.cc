// The Catalog's part in tags and rollbacks; see server/weights/common/mark_log.h.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "core/limits.h"
#include "core/text.h"
#include "server/weights/catalog/catalog.h"

namespace ferry::server {

void Catalog::AddMark(const ModelName& name, const v1::CatalogRequest::AddMark& request,
                      WeightsReply reply, Step step) {
  const auto refuse = [&](const absl::Status& error) { step.after.Reply(std::move(reply), error); };
  const CommittedVersions& committed = ModelOf(name).versions.committed();
  const CommittedVersion* const version = committed.Get(VersionId{request.version_id()});
  if (version == nullptr) {
    return refuse(absl::NotFoundError(
        absl::StrFormat("that version of %s has been retired; tag a version while it is one of the "
                        "newest `keep`",
                        name.ToString())));
  }
  if (!version->IsWhole()) return refuse(LacksShardError(name, version->Describe()));
  if (!request.tag().empty() && marks_.tag_count() >= kMaxTags) {
    return refuse(absl::ResourceExhaustedError(
        absl::StrFormat("the cluster has %d tags, which is the limit; untag some", kMaxTags)));
  }
  v1::Mark mark;
  name.WriteTo(mark).set_serial(++last_serial_);
  mark.set_coordinator_id(Raw(options_.member_id));
  mark.set_version_id(request.version_id());
  mark.set_tag(request.tag());
  if (IsRollback(mark)) committed.DescribeRollback(mark);
  const std::shared_ptr<Marking> marking = NewMarking(name, mark, std::move(reply));
  Spread({mark}, marking, step);
  marking->response.set_mark_serial(mark.serial());
  // The version is still listed, since it is now pinned or the newest.
  *marking->response.add_versions() = committed.Get(IdOf(mark))->Describe();
}

void Catalog::Untag(const ModelName& name, const v1::CatalogRequest::Untag& request,
                    WeightsReply reply, Step step) {
  const uint64_t successor = request.replaced_by_serial();
  const std::vector<v1::Mark> removals = RemovalsOf(name, [&](const v1::Mark& mark) {
    return !IsRollback(mark) && mark.tag() == request.tag() &&
           (successor == 0 || mark.serial() < successor);
  });
  if (!removals.empty()) {
    return Spread(removals, NewMarking(name, removals.back(), std::move(reply)), step);
  }
  if (successor != 0) return step.after.Reply(std::move(reply), v1::WeightsResponse());
  step.after.Reply(std::move(reply), absl::NotFoundError(absl::StrFormat(
                                         "%s has no tag %s; list the versions to see theirs",
                                         name.ToString(), Quote(request.tag()))));
}

std::vector<v1::Mark> Catalog::RemovalsOf(const ModelName& name,
                                          absl::FunctionRef<bool(const v1::Mark&)> is_meant) {
  std::vector<v1::Mark> removals = marks_.Of(name);
  std::erase_if(removals, [&](const v1::Mark& mark) { return !is_meant(mark); });
  for (v1::Mark& removal : removals) removal.set_removed_serial(++last_serial_);
  return removals;
}

std::shared_ptr<Catalog::Marking> Catalog::NewMarking(const ModelName& name, const v1::Mark& mark,
                                                      WeightsReply reply) {
  const auto marking = std::make_shared<Marking>();
  marking->subject = absl::StrCat(
      mark.removed_serial() != 0 ? "the removal of " : "",
      IsRollback(mark) ? "the rollback" : "the tag " + Quote(mark.tag()), " of ", name.ToString());
  marking->reply = std::move(reply);
  if (const CommittedVersion* version = ModelOf(name).versions.committed().Get(IdOf(mark))) {
    for (const auto& [id, holding] : version->holdings()) marking->holder_ids.insert(id);
    for (std::string& node : version->AwaitedNodes()) marking->missed_nodes.insert(std::move(node));
  }
  marking->awaited_ids = marking->holder_ids;
  marking->awaited_ids.insert(options_.member_id);
  return marking;
}

// Tells every daemon, since any may serve its cached copies without a coordinator, in the order of
// their serials. Each hears of a mark before it hears of the evictions that follow from it.
void Catalog::Spread(const std::vector<v1::Mark>& marks, const std::shared_ptr<Marking>& marking,
                     Step step) {
  v1::CatalogUpdate update;
  std::set<ModelName> names;
  for (const v1::Mark& mark : marks) {
    NoteSerial(std::max(mark.serial(), mark.removed_serial()));
    if (!marks_.Add(mark) && marking == nullptr) continue;
    *update.add_marks() = mark;
    names.insert(ModelName::Of(mark));
  }
  if (names.empty()) return;
  for (const auto& [member_id, session] : sessions_) {
    Tell(member_id, {.update = update, .marking = marking});
  }
  for (const ModelName& name : names) ModelOf(name).versions.SetMarks(marks_.Of(name), step.now);
}

// The next coordinator learns of the change from our own disk, or from whichever holder reports the
// version. So one of the two must be certain.
void Catalog::Settle(Marking& marking, const Session& session, bool is_on_disk, bool may_lack_it,
                     Step step) {
  const MemberId member_id = IdOf(session.member);
  if (marking.awaited_ids.erase(member_id) == 0) return;
  if (member_id == options_.member_id) marking.is_on_own_disk = is_on_disk;
  if (may_lack_it && marking.holder_ids.contains(member_id)) {
    marking.missed_nodes.insert(session.member.name());
  }
  if (!marking.awaited_ids.empty()) return;
  absl::StatusOr<v1::WeightsResponse> response = std::move(marking.response);
  if (!marking.missed_nodes.empty() && !marking.is_on_own_disk) {
    response = absl::UnavailableError(absl::StrFormat(
        "%s holds now, but is not durable: node %s did not record it, and the coordinator could "
        "not %s; see that node's log and repeat it, or %s",
        marking.subject, Quote(*marking.missed_nodes.begin()), own_store(), store_remedy()));
  }
  step.after.Reply(std::exchange(marking.reply, nullptr), std::move(response));
}

}  // namespace ferry::server
