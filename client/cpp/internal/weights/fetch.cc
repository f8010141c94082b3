#include <algorithm>
#include <array>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/internal/memory/handle.h"
#include "client/cpp/internal/weights/fetch_spec.h"
#include "client/cpp/internal/weights/into_writer.h"
#include "client/cpp/internal/weights/weight_sync.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::internal {
namespace {

constexpr absl::Duration kTransferTimeout = absl::Seconds(600);

// Between two agreements of a group that waits for a version, in which it would miss a lost rank.
constexpr absl::Duration kWaitingSpell = absl::Milliseconds(500);

// For a rank that comes late, beyond the fetch's timeout. Past that the group ends, and a short
// timeout is meant for the version.
constexpr absl::Duration kArrivalGrace = absl::Seconds(5);
constexpr absl::Duration kPatienceForReport = absl::Seconds(1);

// How a step has gone on one rank of a group.
struct Report {
  int64_t code = 0;
  uint64_t serial = 0;
  uint64_t id = 0;
  bool has_lost_bytes = false;
  std::array<char, 487> message = {};
};

// How it has gone on all. Only the text of `status` differs between the ranks.
struct Agreement {
  absl::Status status;
  bool is_unavailable = false;  // Wherever it failed.
  Report newest;                // With an id of 0 if some rank has no version yet.
};

Agreement Agree(const Group& group, const absl::StatusOr<v1::VersionInfo>& outcome,
                std::optional<absl::Duration> timeout) {
  Report own = {outcome.status().raw_code()};
  if (outcome.ok())
    own = {0, outcome->serial(), outcome->id(), !outcome->unavailable_reason().empty()};
  outcome.status().message().copy(own.message.data(), own.message.size() - 1);
  std::vector<Report> all(group.size());
  const auto as_array = [](Report* reports, int64_t count) {
    return Array{.data = reports, .shape = {count * int64_t{sizeof(Report)}}};
  };
  const absl::Status gathered =
      group.AllGather(as_array(all.data(), group.size()), as_array(&own, 1), {.timeout = timeout})
          .status();
  if (!gathered.ok()) return {gathered};
  const auto failed = std::ranges::find_if(all, &Report::code);
  if (failed == all.end()) {
    if (std::ranges::count(all, 0, &Report::id) > 0) return {};
    return {.newest = std::ranges::max(all, {}, &Report::serial)};
  }
  const bool is_unavailable = std::ranges::all_of(all, [](const Report& report) {
    return report.code == 0 || report.code == static_cast<int>(absl::StatusCode::kUnavailable);
  });
  if (!outcome.ok()) return {outcome.status(), is_unavailable};
  const auto rank = static_cast<int>(failed - all.begin());
  failed->message.back() = '\0';
  return {WithRanksAtFault({static_cast<absl::StatusCode>(failed->code),
                            absl::StrCat("rank ", rank, ": ",
                                         Printable(failed->message.data(), sizeof(Report)))},
                           {rank}),
          is_unavailable};
}

}  // namespace

// One call of Fetch(). All that can fail comes before Finish().
class WeightSync::Fetching {
 public:
  Fetching(WeightSync& sync, const std::string& model, const FetchOptions& options)
      : sync_(sync), connection_(*sync.stager_->connection()), model_(model), options_(options) {}

  absl::Status Prepare() {
    if (!options_.refusal.empty()) return absl::InvalidArgumentError(options_.refusal);
    FERRY_RETURN_IF_ERROR(CheckName("model name", model_));
    FERRY_ASSIGN_OR_RETURN(const int rank, CheckFetchOptions(options_));
    request_.set_model(model_);
    FERRY_RETURN_IF_ERROR(CheckName("tag", options_.tag));
    FERRY_RETURN_IF_ERROR(CheckName("reader's name", options_.reader));
    v1::VersionSelector& selector = *request_.mutable_selector();
    if (options_.version) selector.set_version(*options_.version);
    selector.set_tag(options_.tag);
    selector.set_id(options_.id);
    if (options_.newer_than) selector.set_newer_than(*options_.newer_than);
    *selector.mutable_wait() = ToProto(options_.timeout);
    const std::vector<int> ties = options_.into ? FindTies(*options_.into) : std::vector<int>();
    FERRY_ASSIGN_OR_RETURN(
        fetch_spec_, sync_.fetch_specs_.Get(model_, FetchSpec::KeyOf(options_, ties, rank),
                                            [&] { return FetchSpec::Of(options_, ties, rank); }));
    return absl::OkStatus();
  }

  v1::Call Call() const {
    v1::Call call;
    *call.mutable_fetch() = request_;
    *call.mutable_fetch()->mutable_want() = fetch_spec_->want;
    return call;
  }

  // All the group's ranks bring the same version, or all fail.
  absl::Status BringTogether(const Client& client, const absl::Status& prepared) {
    const Group& group = *options_.group;
    std::optional<absl::Duration> arrival;
    if (options_.timeout > absl::ZeroDuration()) arrival = options_.timeout + kArrivalGrace;
    FERRY_RETURN_IF_ERROR(
        Agree(group, prepared.ok() ? absl::StatusOr<v1::VersionInfo>(v1::VersionInfo()) : prepared,
              arrival)
            .status);
    for (bool whole = false;; whole = true) {
      Agreement chosen;
      while (chosen.status.ok() && chosen.newest.id == 0) chosen = AgreeOn(FindForASpell(whole));
      FERRY_RETURN_IF_ERROR(chosen.status);
      const Agreement brought = BringItOrAnother(client, chosen.newest);
      // A rollback may have changed the version's serial between two ranks' calls.
      if (brought.status.ok()) fetched_.info_.set_serial(brought.newest.serial);
      // A group that waits for a version goes on waiting if the one that is there has lost bytes.
      if (!brought.is_unavailable || !chosen.newest.has_lost_bytes || !options_.newer_than) {
        return brought.status;
      }
    }
  }

  // What a rank may take its bytes from.
  enum class From { kAny, kWhatIsHere, kCachedCopy };

  // The daemon's answer to a fetch, with the tensors that it leases.
  struct Delivery {
    static Delivery Of(const std::shared_ptr<Connection>& connection, v1::Result result) {
      Delivery delivery = {std::move(*result.mutable_fetch())};
      for (const v1::TensorInfo& shard : delivery.response.shards()) {
        delivery.shards.push_back(Tensor(connection, shard));
      }
      if (delivery.response.has_tensor()) {
        delivery.copy = Tensor(connection, delivery.response.tensor());
      }
      return delivery;
    }

    v1::FetchResponse response;
    std::vector<Tensor> shards;
    std::optional<Tensor> copy;
  };

  // With an id of 0, the daemon chooses.
  v1::Call CallToBring(const Client& client, uint64_t id, From from) const {
    v1::Call call = Call();
    v1::FetchRequest& request = *call.mutable_fetch();
    if (id != 0) {
      request.mutable_selector()->set_id(id);
      request.mutable_selector()->clear_tag();
      request.mutable_selector()->clear_wait();
    }
    *request.mutable_task()->mutable_timeout() = ToProto(Left() + kTransferTimeout);
    request.set_may_read_shards(options_.into != nullptr && client.is_local() &&
                                from != From::kCachedCopy);
    request.set_make_no_copy(from == From::kWhatIsHere);
    request.set_report_unavailable(true);
    return call;
  }

  v1::Call CallToFind(absl::Duration wait) const {
    v1::Call call;
    v1::FindVersionRequest& request = *call.mutable_find_version();
    request.set_model(model_);
    *request.mutable_selector() = request_.selector();
    *request.mutable_selector()->mutable_wait() = ToProto(wait);
    return call;
  }

  // The result is empty if what is here does not do.
  absl::StatusOr<v1::VersionInfo> Bring(const Client& client, uint64_t id, From from) {
    if (from == From::kWhatIsHere && !client.is_local()) return v1::VersionInfo();
    writer_.reset();
    shards_.clear();
    fetched_.bytes_.reset();
    FERRY_ASSIGN_OR_RETURN(v1::Result result, connection_.Call(CallToBring(client, id, from)));
    return Open(client, Delivery::Of(sync_.stager_->connection(), std::move(result)), id, from);
  }

  // `id` and `from` are those of the call.
  absl::StatusOr<v1::VersionInfo> Open(const Client& client, Delivery delivery, uint64_t id,
                                       From from) {
    const v1::FetchResponse& response = delivery.response;
    fetched_.bytes_received_ += response.received_bytes();
    FERRY_RETURN_IF_ERROR(FromProto(response.unavailable()));
    shards_ = std::move(delivery.shards);
    fetched_.bytes_ = std::exchange(delivery.copy, std::nullopt);
    if (!fetched_.bytes_ && shards_.empty()) return v1::VersionInfo();
    if (fetched_.bytes_) fetched_.bytes_->handle_->ShareMappings();
    fetched_.info_ = response.version();
    FERRY_ASSIGN_OR_RETURN(
        fetched_.contents_, sync_.contents_.Get(model_, response.packed_layout(), [&] {
          return Contents::Parse(response.packed_layout(),
                                 shards_.empty() ? fetched_.bytes_->nbytes() : kMaxElements);
        }));
    if (options_.into == nullptr) {
      FERRY_RETURN_IF_ERROR(MoveToDevice(client));
      return fetched_.info_;
    }
    FERRY_ASSIGN_OR_RETURN(const bool is_open, OpenWriter(client, response.read_plan()));
    if (is_open) return fetched_.info_;
    if (from == From::kWhatIsHere) return v1::VersionInfo();
    return Bring(client, id, From::kCachedCopy);
  }

  absl::StatusOr<Fetched> Finish() && {
    if (writer_) {
      FERRY_RETURN_IF_ERROR(writer_->Write());
      fetched_.bytes_.reset();
    }
    if (options_.applied) {
      // `into` has been written, so the fetch has succeeded whatever has become of the daemon.
      const PendingResult report =
          connection_.Start(ReportAppliedCall(model_, fetched_.info_, options_.reader));
      connection_.AwaitFuture(report.result, kPatienceForReport).IgnoreError();
    }
    return std::move(fetched_);
  }

 private:
  absl::Duration Left() const { return std::max(deadline_ - absl::Now(), absl::ZeroDuration()); }

  // A rank waits for the others for as long as their own calls may take.
  Agreement AgreeOn(const absl::StatusOr<v1::VersionInfo>& outcome) const {
    return Agree(*options_.group, outcome, Left() + kTransferTimeout + kArrivalGrace);
  }

  absl::StatusOr<v1::VersionInfo> Find(absl::Duration wait, bool whole = false,
                                       uint64_t older_than = 0) const {
    v1::Call call = CallToFind(wait);
    call.mutable_find_version()->mutable_selector()->set_whole(whole);
    call.mutable_find_version()->mutable_selector()->set_older_than(older_than);
    FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_.Call(std::move(call)));
    return result.find_version().version();
  }

  // The version is empty if there is none yet, and still time.
  absl::StatusOr<v1::VersionInfo> FindForASpell(bool whole) const {
    const absl::Duration left = Left();
    if (!options_.newer_than || left <= kWaitingSpell) return Find(left, whole);
    absl::StatusOr<v1::VersionInfo> found = Find(kWaitingSpell, whole);
    const bool may_come =
        absl::IsDeadlineExceeded(found.status()) || absl::IsUnavailable(found.status());
    return may_come ? v1::VersionInfo() : found;
  }

  // A rank that held shards while it waited for another's transfer would keep their room from the
  // trainer. So ranks read shards only if none of them has to wait for a copy.
  Agreement BringToAll(const Client& client, uint64_t id) {
    Agreement at_once = AgreeOn(Bring(client, id, From::kWhatIsHere));
    if (!at_once.status.ok() || at_once.newest.id != 0) return at_once;
    return AgreeOn(Bring(client, id, From::kCachedCopy));
  }

  // If some rank cannot have a version, all go on to the one that has replaced it, or else to the
  // one before it.
  Agreement BringItOrAnother(const Client& client, Report version) {
    const Agreement first = BringToAll(client, version.id);
    Agreement brought = first;
    std::set<uint64_t> tried;
    uint64_t oldest = version.serial;
    for (; !brought.status.ok(); brought = BringToAll(client, version.id)) {
      if (!brought.is_unavailable) return version.serial > oldest ? brought : first;
      tried.insert(version.id);
      oldest = std::min(oldest, version.serial);
      Agreement next = AgreeOn(Find(absl::ZeroDuration()));
      if (!next.status.ok() || tried.contains(next.newest.id)) {
        next = AgreeOn(Find(absl::ZeroDuration(), /*whole=*/false, oldest));
      }
      if (!next.status.ok()) return first;
      version = next.newest;
    }
    return brought;
  }

  absl::Status MoveToDevice(const Client& client) {
    if (options_.device == "cpu") return absl::OkStatus();
    FERRY_ASSIGN_OR_RETURN(const Tensor moved, client.Empty(fetched_.bytes_->shape(), DType::kUInt8,
                                                            {options_.device}));
    FERRY_RETURN_IF_ERROR(client.Copy(*fetched_.bytes_, moved));
    fetched_.bytes_ = moved;
    return absl::OkStatus();
  }

  // False if the daemon has given shards, and `into` can only be filled from a cached copy.
  absl::StatusOr<bool> OpenWriter(const Client& client, const std::string& read_plan) {
    PackedState state(client, *sync_.stager_, PackedState::Use::kFetch, fetch_spec_->writes.size());
    const Contents& contents = *fetched_.contents_;
    for (const auto& [entry, name, first_tied, is_optional] : fetch_spec_->writes) {
      const auto found = contents.index_of_name.find(name);
      if (found == contents.index_of_name.end()) {
        if (is_optional) continue;
        return UnexpectedContentsError();
      }
      const Weight& weight = (*options_.into)[entry];
      const TensorSpec& buffer = contents.buffers[found->second];
      const int64_t offset = contents.offsets[found->second];
      if (buffer.dtype != DTypeOf(weight.tensor) ||
          ElementCount(buffer.shape) != CountOf(weight.tensor)) {
        return UnexpectedContentsError();
      }
      if (first_tied) {
        const int first = contents.index_of_name.at(fetch_spec_->writes[*first_tied].buffer);
        if (!shards_.empty() && contents.offsets[first] != offset) return false;
        FERRY_RETURN_IF_ERROR(CheckEqual(first, found->second));
      } else if (absl::Status added = state.Add(weight.tensor, offset, buffer.dtype); !added.ok()) {
        return Annotate(added, Quote(weight.name));
      }
    }
    writer_.emplace(std::move(state));
    if (!shards_.empty()) {
      FERRY_ASSIGN_OR_RETURN(const auto plan, sync_.read_plans_.Get(model_, read_plan, [&] {
        return ReadPlan::Parse(read_plan);
      }));
      return writer_->OpenShards(shards_, *plan);
    }
    FERRY_RETURN_IF_ERROR(writer_->OpenCopy(*fetched_.bytes_));
    fetched_.bytes_received_ += writer_->received_bytes();
    return true;
  }

  // Of two buffers that `into` ties, and that the version may not.
  absl::Status CheckEqual(int first, int second) const {
    const Contents& contents = *fetched_.contents_;
    const int64_t size = contents.buffers[first].bytes();
    const std::array offsets = {contents.offsets[first], contents.offsets[second]};
    std::array<std::string, 2> parts;
    for (int64_t done = 0; offsets[0] != offsets[1] && done < size; done += std::ssize(parts[0])) {
      for (size_t i = 0; i < parts.size(); ++i) {
        parts[i].resize(std::min(size - done, 16 * kMiB));
        FERRY_ASSIGN_OR_RETURN(const Tensor part,
                               fetched_.bytes_->View(offsets[i] + done, {std::ssize(parts[i])}));
        FERRY_RETURN_IF_ERROR(part.Read(parts[i].data(), std::ssize(parts[i])));
      }
      if (parts[0] == parts[1]) continue;
      return InvalidArgument(
          "%s and %s share their memory here, and differ in version %d; untie them",
          Quote(contents.buffers[first].name), Quote(contents.buffers[second].name),
          fetched_.info_.version());
    }
    return absl::OkStatus();
  }

  static absl::Status UnexpectedContentsError() {
    return absl::DataLossError("the daemon's copy does not have the tensors that were asked for");
  }

  WeightSync& sync_;
  Connection& connection_;
  const std::string& model_;
  const FetchOptions& options_;
  const absl::Time deadline_ = absl::Now() + options_.timeout;
  v1::FetchRequest request_;
  std::shared_ptr<const FetchSpec> fetch_spec_;
  Fetched fetched_;
  std::vector<Tensor> shards_;
  std::optional<IntoWriter> writer_;
};

absl::StatusOr<Fetched> WeightSync::Fetch(const Client& client, const std::string& model,
                                          const FetchOptions& options) {
  Fetching fetching(*this, model, options);
  const absl::Status prepared = fetching.Prepare();
  if (options.group) {
    FERRY_RETURN_IF_ERROR(fetching.BringTogether(client, prepared));
  } else {
    FERRY_RETURN_IF_ERROR(prepared);
    FERRY_RETURN_IF_ERROR(fetching.Bring(client, 0, Fetching::From::kAny).status());
  }
  return std::move(fetching).Finish();
}

// One call of StartFetch().
class WeightSync::BackgroundFetch : public PendingFetch::Steps {
 public:
  BackgroundFetch(WeightSync& sync, Client client, std::string model, FetchOptions options)
      : client_(std::move(client)),
        model_(std::move(model)),
        options_(std::move(options)),
        fetching_(sync, model_, options_),
        prepared_(fetching_.Prepare()) {
    if (!prepared_.ok()) return;
    if (options_.group) {
      task_ = sync.StartTask(fetching_.CallToFind(options_.timeout));
      return;
    }
    // If this object has gone by the time of the answer, the leases end with the last `delivery`.
    task_ =
        sync.StartTask(fetching_.CallToBring(client_, 0, Fetching::From::kAny), /*publish_id=*/0,
                       [delivery = delivery_,
                        weak = std::weak_ptr(sync.stager_->connection())](v1::Result result) {
                         if (const auto open = weak.lock())
                           *delivery = Fetching::Delivery::Of(open, std::move(result));
                       });
  }
  ~BackgroundFetch() override { task_.Cancel(); }

  const Task& task() const override { return task_; }

  absl::Status Open() override {
    if (!opened_) opened_ = options_.group ? OpenTogether() : OpenAlone();
    return *opened_;
  }

  absl::StatusOr<Fetched> Finish() override {
    FERRY_RETURN_IF_ERROR(Open());
    opened_ = InvalidArgument("this fetch has finished; start another");
    return std::move(fetching_).Finish();
  }

 private:
  absl::Status OpenAlone() {
    FERRY_RETURN_IF_ERROR(prepared_);
    FERRY_RETURN_IF_ERROR(task_.Wait());
    return fetching_.Open(client_, std::move(*delivery_), 0, Fetching::From::kAny).status();
  }

  // The group's own search meets any error of the task again, and tells all ranks.
  absl::Status OpenTogether() { return fetching_.BringTogether(client_, prepared_); }

  const Client client_;
  const std::string model_;
  const FetchOptions options_;
  Fetching fetching_;
  const absl::Status prepared_;
  const std::shared_ptr<Fetching::Delivery> delivery_ = std::make_shared<Fetching::Delivery>();
  Task task_;
  std::optional<absl::Status> opened_;
};

PendingFetch WeightSync::StartFetch(const Client& client, const std::string& model,
                                    const FetchOptions& options) {
  return PendingFetch(std::make_shared<BackgroundFetch>(*this, client, model, options));
}

absl::StatusOr<Task> WeightSync::Prefetch(const std::string& model, const FetchOptions& options) {
  Fetching fetching(*this, model, options);
  FERRY_RETURN_IF_ERROR(fetching.Prepare());
  v1::Call call = fetching.Call();
  call.mutable_fetch()->set_prefetch(true);
  return StartTask(std::move(call));
}

}  // namespace ferry::internal
