#include "server/weights/fetch/fetcher.h"

#include "kernels/checksum/checksum.h"
#include "server/weights/common/version_search.h"

namespace ferry::server {
namespace {

constexpr int kMostPlansAtOnce = 8;
constexpr int kMostFillsAtOnce = 8;
constexpr int kMostRelayFillsAtOnce = 16;

// Twice what a failover may add to the peer timeout.
constexpr Period kElectionTime = std::chrono::seconds(4);

// Versions that one fetch may lose midway, because their holders had no room to spill them.
constexpr int kMostLostVersions = 3;

}  // namespace

// Drives a VersionSearch. All its steps run on `lookups_`, and so do its replies.
class Fetcher::Lookup : public std::enable_shared_from_this<Lookup> {
 public:
  Lookup(Fetcher& fetcher, const ModelName& name, const v1::VersionSelector& selector,
         std::stop_token stop)
      : fetcher_(fetcher),
        peers_(fetcher.context_.services.peers),
        name_(name),
        stop_(std::move(stop)),
        search_(name, selector, absl::ToChronoNanoseconds(peers_.cluster().peer_timeout()),
                EventLoop::Clock::now(),
                peers_.cluster().etcd() != nullptr ? kElectionTime : Period()) {}

  // Finds the next version to try. `failure` is the error from `tried`, the previous result.
  void Next(Reply<v1::Found> reply, v1::Found tried = {}, absl::Status failure = {}) {
    fetcher_.lookups_.Run([this, self = shared_from_this(), reply = std::move(reply),
                           tried = std::move(tried), failure = std::move(failure)]() mutable {
      reply_ = std::move(reply);
      self_ = self;
      if (!failure.ok()) failure = search_.OnFailed(tried, failure, EventLoop::Clock::now());
      if (!failure.ok()) return Finish(failure);
      on_stop_.emplace(stop_, Later([this] { Finish(StoppedWaitingError()); }));
      Ask();
    });
  }

 private:
  // A callback for any thread, which runs `step` unless the wait has ended by then.
  std::function<void()> Later(std::function<void()> step) {
    return [&strand = fetcher_.lookups_, weak = weak_from_this(), step = std::move(step)] {
      strand.Run([weak, step] {
        if (const std::shared_ptr<Lookup> self = weak.lock(); self && self->reply_) step();
      });
    };
  }

  VersionSearch::Local Local() const {
    VersionSearch::Local local = {fetcher_.context_.copies.ManifestsOf(name_)};
    fetcher_.context_.services.store.AddTo(name_, local);
    return local;
  }

  void Ask() {
    // Or a frozen coordinator would add the peer timeout to every fetch of a cached version.
    if (const absl::Status heard = peers_.cluster().CheckCoordinatorNotSilent(); !heard.ok()) {
      return OnAnswer(heard);
    }
    const auto answer = std::make_shared<absl::StatusOr<v1::WeightsResponse>>();
    peers_.CallCoordinator(ForCatalog(search_.NextRequest(Local(), EventLoop::Clock::now())),
                           peers_.cluster().peer_timeout(),
                           [answer, go_on = Later([this, answer] {
                                      OnAnswer(std::move(*answer));
                                    })](absl::StatusOr<v1::WeightsResponse> given) {
                             *answer = std::move(given);
                             go_on();
                           });
  }

  void OnAnswer(absl::StatusOr<v1::WeightsResponse> answer) {
    const bool was_answered = answer.ok();
    absl::StatusOr<std::optional<v1::Found>> found =
        search_.OnAnswer(std::move(answer), Local(), EventLoop::Clock::now());
    if (!found.ok()) return Finish(found.status());
    if (found->has_value()) return Finish(**std::move(found));
    if (was_answered) return Ask();
    fetcher_.loop_.After(kRetryPause, Later([this] { Ask(); }));
  }

  void Finish(absl::StatusOr<v1::Found> found) {
    on_stop_.reset();
    const std::shared_ptr<Lookup> self = std::move(self_);
    std::exchange(reply_, nullptr)(std::move(found));
  }

  Fetcher& fetcher_;
  const Peers& peers_;
  const ModelName name_;
  const std::stop_token stop_;
  VersionSearch search_;
  // Set while a Next() is in progress.
  Reply<v1::Found> reply_;
  std::shared_ptr<Lookup> self_;
  std::optional<std::stop_callback<std::function<void()>>> on_stop_;
};

// One call of Fetch(). Each step schedules the next, so only one thread uses this at a time.
class Fetcher::Fetching : public std::enable_shared_from_this<Fetching> {
 public:
  Fetching(Fetcher& fetcher, const ModelName& name, v1::FetchRequest request,
           absl::Duration timeout, const std::stop_token& stop, FetchReply reply)
      : fetcher_(fetcher),
        name_(name),
        request_(std::move(request)),
        timeout_(timeout),
        stop_(stop),
        reply_(std::move(reply)),
        lookup_(std::make_shared<Lookup>(fetcher, name, request_.selector(), stop)) {}

  void Search(const absl::Status& failure = {}) {
    v1::Found tried = job_ ? job_->found() : v1::Found();
    const int64_t received = job_ ? job_->received_bytes() : 0;
    received_bytes_ += received;
    job_.reset();
    activity_ = nullptr;
    if (received > 0 && ReasonOf(failure) == Reason::kShardGone &&
        ++lost_count_ == kMostLostVersions) {
      return Finish(absl::ResourceExhaustedError(absl::StrFormat(
          "%d versions of %s gave way to newer ones while they were being fetched; raise the "
          "--memory_limit of the trainer's nodes, or give them a --state_dir or $TMPDIR with room",
          lost_count_, name_.ToString())));
    }
    lookup_->Next(
        [self = shared_from_this()](absl::StatusOr<v1::Found> found) {
          if (!found.ok()) return self->Finish(found.status());
          self->activity_ = self->fetcher_.activity_;
          self->job_.emplace(self->fetcher_.context_, self->name_, *std::move(found),
                             self->request_, self->timeout_, self->stop_);
          self->was_covered_ = self->IsCovered();
          self->Prepare();
        },
        std::move(tried), failure);
  }

 private:
  void Finish(absl::StatusOr<Fetched> fetched) { reply_(std::move(fetched), received_bytes_); }

  bool IsCovered() const {
    return fetcher_.context_.services.store.IsCovered(name_, job_->found().manifest().info());
  }

  void Prepare() {
    fetcher_.planning_.Run(0, stop_, [this, self = shared_from_this()] {
      absl::StatusOr<std::optional<CopyJob::Result>> result = job_->Prepare();
      if (!result.ok()) return Conclude(result.status());
      if (result->has_value()) return Conclude(**std::move(result));
      const std::optional<ShardId> copy_id = job_->relayed_id();
      copy_id ? TakeFromRelays(*copy_id) : Fill();
    });
  }

  // Outside the model's turn. If two nodes each held theirs while waiting for the other, for two
  // different specs, neither could go on.
  void TakeFromRelays(ShardId copy_id) {
    fetcher_.relaying_.Run(Raw(copy_id), job_->interruption(), [this, self = shared_from_this()] {
      absl::StatusOr<std::optional<CopyJob::Result>> result = job_->TakeFromRelays();
      if (!result.ok()) return Conclude(result.status());
      result->has_value() ? Conclude(**std::move(result)) : Fill();
    });
  }

  // Fills of one model take turns, so that each can use what those before it have received.
  void Fill() {
    const uint64_t model = ChecksumOfText(name_.model, ChecksumOfText(name_.name_space)) | 1;
    fetcher_.filling_.Run(model, job_->interruption(),
                          [this, self = shared_from_this()] { Conclude(job_->Fill()); });
  }

  void Conclude(absl::StatusOr<CopyJob::Result> result) {
    if (!result.ok()) {
      const absl::Status error = job_->Recover(result.status());
      return error.ok() ? Prepare() : Search(error);
    }
    Fetched fetched = {*std::move(result), job_->found().manifest().info()};
    // The copy is cached by now, so a later drop will find it; check for an earlier one.
    // IsCovered() is needed since a drop does not list a version that was retired mid-fetch.
    const bool has_bytes = fetched.copy != nullptr || !fetched.shards.empty();
    if (has_bytes && ((IsCovered() && !was_covered_) ||
                      !fetcher_.context_.services.store.NoteCached(name_, fetched.info))) {
      v1::Drop drop;
      drop.set_version(fetched.info.version());
      drop.add_version_ids(fetched.info.id());
      fetched = {};
      fetcher_.context_.copies.Drop(drop);
      return Search(absl::UnavailableError("the version has been dropped"));
    }
    received_bytes_ += job_->received_bytes();
    job_.reset();
    Finish(std::move(fetched));
  }

  Fetcher& fetcher_;
  const ModelName name_;
  const v1::FetchRequest request_;
  const absl::Duration timeout_;
  const std::stop_token stop_;
  FetchReply reply_;
  const std::shared_ptr<Lookup> lookup_;
  std::shared_ptr<void> activity_;
  std::optional<CopyJob> job_;
  bool was_covered_ = false;  // By a drop that came before the coordinator's answer.
  int lost_count_ = 0;
  int64_t received_bytes_ = 0;  // By the jobs that have ended.
};

Fetcher::Fetcher(SourceServices services, EventLoop& loop, LayoutStore& layouts, CopyCache& copies,
                 RelayedCopies& relayed_copies, int64_t parcel_bytes)
    : context_(std::move(services), layouts, copies, relayed_copies, parcel_bytes),
      loop_(loop),
      lookups_(context_.services.blocking),
      planning_(context_.services.blocking, kMostPlansAtOnce),
      relaying_(context_.services.blocking, kMostRelayFillsAtOnce),
      filling_(context_.services.blocking, kMostFillsAtOnce) {}

void Fetcher::Find(const ModelName& name, const v1::VersionSelector& selector,
                   const std::stop_token& stop, Reply<v1::Found> reply) {
  std::make_shared<Lookup>(*this, name, selector, stop)
      ->Next([this, stop, reply = std::move(reply)](absl::StatusOr<v1::Found> found) mutable {
        planning_.Run(0, stop, [reply = std::move(reply), found = std::move(found)]() mutable {
          reply(std::move(found));
        });
      });
}

void Fetcher::Fetch(const ModelName& name, v1::FetchRequest request, absl::Duration timeout,
                    const std::stop_token& stop, FetchReply reply) {
  std::make_shared<Fetching>(*this, name, std::move(request), timeout, stop, std::move(reply))
      ->Search();
}

}  // namespace ferry::server
