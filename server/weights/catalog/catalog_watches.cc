// The Catalog's part in waiting for a version to reach the disks, or the readers.
#include <algorithm>

#include "server/weights/catalog/catalog.h"

namespace ferry::server {

void Catalog::StartWatch(const v1::CatalogRequest& request, WeightsReply reply, Step step) {
  Model& model = ModelOf(ModelName::Of(request));
  const Period hold = PeriodOf(request.has_await_disk() ? request.await_disk().hold()
                                                        : request.await_readers().hold());
  if (request.has_await_disk()) {
    // The pin outlasts this request, until the asker's next.
    model.versions.AwaitDisk(VersionId{request.await_disk().version_id()}, step.now + 2 * hold,
                             step.now);
  }
  model.watches.push_back({request, std::move(reply), step.now + hold});
}

bool Catalog::Answer(const ModelName& name, Watch& watch, Model& model, Step step) {
  std::optional<v1::WeightsResponse> answer;
  if (watch.request.has_await_disk()) {
    const CommittedVersion* const version =
        model.versions.committed().Get(VersionId{watch.request.await_disk().version_id()});
    if (version == nullptr && step.now >= rebuilt_at_) {
      *answer.emplace().mutable_refusal() =
          ToProto(absl::UnavailableError("it was retired or dropped before it was saved"));
    } else if (const auto outcome = version ? version->OutcomeOfSaving() : std::nullopt) {
      answer.emplace();
      if (outcome->ok()) *answer->add_versions() = version->Describe();
      if (!outcome->ok()) *answer->mutable_refusal() = ToProto(*outcome);
    }
  } else if (const v1::CatalogRequest::AwaitReaders& wanted = watch.request.await_readers();
             readers_.HasEnough(name, wanted.serial(), wanted.count(), drops_) &&
             (wanted.count() > 0 || KnowsAllReaders(name, step.now))) {
    answer = ListReaders(name);
    answer->set_has_enough_readers(true);
  } else if (step.now >= watch.held_until) {
    answer = ListReaders(name);
  }
  if (!answer && step.now < watch.held_until) {
    model.alarm =
        std::min({model.alarm, watch.held_until, step.now < settled_at_ ? settled_at_ : kNever});
    return false;
  }
  step.after.Reply(std::move(watch.reply), std::move(answer).value_or(v1::WeightsResponse()));
  return true;
}

// After a restart, a daemon that has fetched the model may have yet to name its readers.
bool Catalog::KnowsAllReaders(const ModelName& name, Instant now) const {
  return now >= settled_at_ && std::ranges::all_of(users_.Of(name), [&](const v1::ModelUser& user) {
           const auto session = sessions_.find(IdOf(user));
           return session == sessions_.end() || session->second.has_greeted;
         });
}

v1::WeightsResponse Catalog::ListReaders(const ModelName& name) const {
  v1::WeightsResponse response;
  for (v1::Reader& reader : readers_.List(name)) {
    reader.set_is_dropped(drops_.Covers(ModelName::Of(reader), reader.version(), reader.serial()));
    if (reader.is_dropped()) reader.set_lag(1);
    if (const CommittedVersion* const newest = NewestOf(ModelName::Of(reader))) {
      reader.set_lag(LagOf(reader, newest->info().version(), newest->info().serial()));
    }
    *response.add_readers() = std::move(reader);
  }
  return response;
}

}  // namespace ferry::server
