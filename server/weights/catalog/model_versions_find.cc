// ModelVersions' answers to readers.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/text.h"
#include "server/weights/catalog/model_versions.h"

namespace ferry::server {
namespace {

bool MaySelectPending(const v1::VersionSelector& selector, int64_t label) {
  return selector.id() == 0 && selector.older_than() == 0 &&
         (!selector.has_version() || selector.version() == label);
}

}  // namespace

ModelVersions::Finding ModelVersions::FindTagged(v1::CatalogRequest::Find request,
                                                 const DropLog& drops) const {
  v1::VersionSelector& selector = *request.mutable_selector();
  const std::string tag = std::exchange(*selector.mutable_tag(), {});
  // If a crash has cut a move short, the tag still means the version that it was to leave.
  const std::vector<const v1::Mark*> marks = committed_.MarksOfTag(tag);
  const auto whole = std::ranges::find_if(marks, [&](const v1::Mark* one) {
    return committed_.Has(IdOf(*one)) && committed_.Get(IdOf(*one))->IsWhole();
  });
  const v1::Mark* mark = marks.empty() ? nullptr : marks.front();
  if (whole != marks.end()) mark = *whole;
  Finding finding;
  if (mark != nullptr && (selector.id() == 0 || selector.id() == mark->version_id())) {
    selector.set_id(mark->version_id());
    finding = {committed_.Find({request, drops})};
    finding.newer_may_return |= mark != marks.front();
  }
  finding.is_worth_waiting = selector.has_newer_than();
  const std::string what = absl::StrFormat("the tag %s of %s", Quote(tag), name_.ToString());
  absl::Status otherwise;
  if (!finding.unavailable.ok()) {
    otherwise = finding.unavailable;
  } else if (mark != nullptr && !committed_.Has(IdOf(*mark))) {
    otherwise = absl::UnavailableError(
        what + " names a version that no daemon has; bring its nodes back, or untag it");
  } else if (finding.is_worth_waiting) {
    otherwise = TimeoutError(what + " has not come to a later version; wait again", {});
  } else if (mark != nullptr) {
    otherwise = absl::UnavailableError(what + " names a version that cannot be had now");
  } else {
    otherwise = absl::NotFoundError(what + " is not there; list the versions to see theirs");
  }
  finding.explain = [otherwise] { return otherwise; };
  return finding;
}

ModelVersions::Finding ModelVersions::Find(const v1::CatalogRequest::Find& request,
                                           const DropLog& drops) const {
  const v1::VersionSelector& selector = request.selector();
  if (!selector.tag().empty()) return FindTagged(request, drops);
  bool is_imminent = false;
  bool is_label_pending = false;
  absl::string_view current_run = fencing_.current();
  for (const Pending& pending : pending_) {
    if (!MaySelectPending(selector, pending.version)) continue;
    is_imminent |= pending.is_complete();
    is_label_pending |= selector.has_version();
    if (pending.must_agree) current_run = pending.run_key;
  }

  CommittedVersions::Query query = {request, drops};
  if (WaitsForLabel(selector) || is_label_pending) query.current_run = current_run;
  Finding finding = {committed_.Find(query), is_imminent,
                     selector.has_newer_than() || is_label_pending};
  finding.explain = [this, &selector, unavailable = finding.unavailable,
                     waits = finding.is_worth_waiting] {
    return unavailable.ok() ? ExplainNoMatch(selector, waits) : unavailable;
  };
  return finding;
}

absl::Status ModelVersions::ExplainNoMatch(const v1::VersionSelector& selector,
                                           bool is_worth_waiting) const {
  std::string message = name_.ToString() + " has no version";
  if (selector.has_version()) absl::StrAppend(&message, " ", selector.version());
  if (selector.newer_than() > 0) absl::StrAppend(&message, " after serial ", selector.newer_than());
  if (selector.id() != 0) absl::StrAppend(&message, " with that id any more");
  if (WaitsForLabel(selector)) absl::StrAppend(&message, " of its current run");
  if (const CommittedVersion* const newest = committed_.newest()) {
    absl::StrAppend(&message, "; its newest is ", newest->info().version(), ", with serial ",
                    newest->info().serial());
  }
  if (!last_failure_.empty()) absl::StrAppend(&message, "; ", last_failure_);
  std::vector<int> missing;
  for (const Pending& pending : pending_) {
    if (!MaySelectPending(selector, pending.version) || pending.is_complete()) continue;
    missing = pending.MissingRanks();
    absl::StrAppend(&message, "; version ", pending.version, " waits for ", FormatRanks(missing));
    break;
  }
  if (selector.id() != 0) return absl::UnavailableError(message);
  if (is_worth_waiting)
    return TimeoutError(message + "; wait again, or check the trainer", missing);
  return absl::NotFoundError(message +
                             "; list the versions, or for a fetch to wait, give newer_than");
}

}  // namespace ferry::server
