#include <algorithm>
#include <array>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/conveyor.h"
#include "client/cpp/handle.h"
#include "client/cpp/weight_sync.h"
#include "client/cpp/wish.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::internal {
namespace {

constexpr absl::Duration kTransferTimeout = absl::Seconds(600);

// Between two agreements of a group that waits for a version, in which it would miss a lost rank.
constexpr absl::Duration kWaitingSpell = absl::Milliseconds(500);

// How a step has gone on one rank of a group.
struct Report {
  int64_t code = 0;
  uint64_t serial = 0;
  uint64_t id = 0;
  std::array<char, 488> message = {};
};

// Returns the id of the newest of the ranks' versions, or 0 if one has none yet. If one has an
// error, all get that.
absl::StatusOr<uint64_t> Agree(const Group& group, const absl::StatusOr<v1::VersionInfo>& outcome,
                               std::optional<absl::Duration> timeout = std::nullopt) {
  Report own = {outcome.status().raw_code()};
  if (outcome.ok()) own = {0, outcome->serial(), outcome->id()};
  outcome.status().message().copy(own.message.data(), own.message.size() - 1);
  std::vector<Report> all(group.size());
  const auto as_array = [](Report* reports, int64_t count) {
    return Array{.data = reports, .shape = {count * int64_t{sizeof(Report)}}};
  };
  FERRY_RETURN_IF_ERROR(
      group.AllGather(as_array(all.data(), group.size()), as_array(&own, 1), {.timeout = timeout})
          .status());
  FERRY_RETURN_IF_ERROR(outcome.status());
  const auto failed = std::ranges::find_if(all, &Report::code);
  if (failed == all.end()) {
    return std::ranges::count(all, 0, &Report::id) > 0
               ? 0
               : std::ranges::max(all, {}, &Report::serial).id;
  }
  const auto rank = static_cast<int>(failed - all.begin());
  failed->message.back() = '\0';
  return WithRanksAtFault(
      {static_cast<absl::StatusCode>(failed->code),
       absl::StrCat("rank ", rank, ": ", Printable(failed->message.data(), sizeof(Report)))},
      {rank});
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
    v1::VersionSelector& selector = *request_.mutable_selector();
    if (options_.version) selector.set_version(*options_.version);
    if (options_.newer_than) selector.set_newer_than(*options_.newer_than);
    *selector.mutable_wait() = ToProto(options_.timeout);
    const std::vector<int> ties = options_.into ? FindTies(*options_.into) : std::vector<int>();
    FERRY_ASSIGN_OR_RETURN(wish_, sync_.wishes_.Get(model_, Wish::KeyOf(options_, ties, rank), [&] {
      return Wish::Of(options_, ties, rank);
    }));
    return absl::OkStatus();
  }

  v1::Call Call() const {
    v1::Call call;
    *call.mutable_fetch() = request_;
    *call.mutable_fetch()->mutable_want() = wish_->want;
    return call;
  }

  absl::StatusOr<v1::VersionInfo> Find(absl::Duration wait, bool whole = false) const {
    v1::Call call;
    v1::FindVersionRequest& request = *call.mutable_find_version();
    request.set_model(model_);
    *request.mutable_selector() = request_.selector();
    *request.mutable_selector()->mutable_wait() = ToProto(wait);
    request.mutable_selector()->set_whole(whole);
    FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_.Call(std::move(call)));
    return result.find_version().version();
  }

  // The version is empty if there is none yet, and still time.
  absl::StatusOr<v1::VersionInfo> FindForASpell(absl::Time deadline) const {
    const absl::Duration left = std::max(deadline - absl::Now(), absl::ZeroDuration());
    if (!options_.newer_than || left <= kWaitingSpell) return Find(left);
    absl::StatusOr<v1::VersionInfo> found = Find(kWaitingSpell);
    const bool may_come =
        absl::IsDeadlineExceeded(found.status()) || absl::IsUnavailable(found.status());
    return may_come ? v1::VersionInfo() : found;
  }

  // With an id of 0, the daemon chooses.
  absl::StatusOr<v1::VersionInfo> Bring(const Client& client, uint64_t id) {
    v1::Call call = Call();
    call.mutable_fetch()->mutable_selector()->set_id(id);
    if (id != 0) call.mutable_fetch()->mutable_selector()->clear_wait();
    conveyor_.reset();
    fetched_.bytes_.reset();
    FERRY_ASSIGN_OR_RETURN(const v1::Result result, connection_.Call(std::move(call)));
    const v1::FetchResponse& response = result.fetch();
    const Tensor bytes(sync_.stager_->connection(), response.tensor());
    bytes.handle_->ShareMappings();
    fetched_.info_ = response.version();
    fetched_.bytes_received_ += response.received_bytes();
    fetched_.bytes_ = bytes;
    FERRY_ASSIGN_OR_RETURN(fetched_.contents_,
                           sync_.contents_.Get(model_, response.packed_layout(), [&] {
                             return Contents::Parse(response.packed_layout(), bytes.nbytes());
                           }));
    FERRY_RETURN_IF_ERROR(options_.into ? Aim(client) : MoveToDevice(client));
    return fetched_.info_;
  }

  absl::StatusOr<Fetched> Finish() && {
    if (conveyor_) {
      FERRY_RETURN_IF_ERROR(conveyor_->Run());
      fetched_.bytes_.reset();
    }
    return std::move(fetched_);
  }

 private:
  absl::Status MoveToDevice(const Client& client) {
    if (options_.device == "cpu") return absl::OkStatus();
    FERRY_ASSIGN_OR_RETURN(const Tensor moved, client.Empty(fetched_.bytes_->shape(), DType::kUInt8,
                                                            {options_.device}));
    FERRY_RETURN_IF_ERROR(client.Copy(*fetched_.bytes_, moved));
    fetched_.bytes_ = moved;
    return absl::OkStatus();
  }

  absl::Status Aim(const Client& client) {
    conveyor_.emplace(client, *sync_.stager_, Conveyor::Direction::kOut);
    const Contents& contents = *fetched_.contents_;
    for (const auto& [entry, name, first_tied, is_optional] : wish_->writes) {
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
        const int first = contents.index_of_name.at(wish_->writes[*first_tied].buffer);
        FERRY_RETURN_IF_ERROR(CheckEqual(first, found->second));
      } else if (absl::Status added = conveyor_->Add(weight.tensor, offset, buffer.dtype);
                 !added.ok()) {
        return Annotate(added, Quote(weight.name));
      }
    }
    return conveyor_->Open(*fetched_.bytes_);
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
  v1::FetchRequest request_;
  std::shared_ptr<const Wish> wish_;
  Fetched fetched_;
  std::optional<Conveyor> conveyor_;
};

absl::StatusOr<Fetched> WeightSync::Fetch(const Client& client, const std::string& model,
                                          const FetchOptions& options) {
  Fetching fetching(*this, model, options);
  const absl::Status prepared = fetching.Prepare();
  if (!options.group) {
    FERRY_RETURN_IF_ERROR(prepared);
    FERRY_RETURN_IF_ERROR(fetching.Bring(client, 0).status());
    return std::move(fetching).Finish();
  }

  const Group& group = *options.group;
  uint64_t id = 0;
  for (const absl::Time deadline = absl::Now() + options.timeout; id == 0;) {
    FERRY_ASSIGN_OR_RETURN(
        id, Agree(group, prepared.ok() ? fetching.FindForASpell(deadline) : prepared));
  }
  while (true) {
    const absl::Status brought =
        Agree(group, fetching.Bring(client, id), kTransferTimeout).status();
    if (brought.ok()) return std::move(fetching).Finish();
    // The version may have been retired, or lost, since it was chosen. Every rank comes this way,
    // since one cannot tell whether another's error is of that kind.
    const auto other = Agree(group, fetching.Find(absl::ZeroDuration(), /*whole=*/true));
    if (!other.ok() || std::exchange(id, *other) == *other) return brought;
  }
}

absl::StatusOr<Task> WeightSync::Prefetch(const std::string& model, const FetchOptions& options) {
  Fetching fetching(*this, model, options);
  FERRY_RETURN_IF_ERROR(fetching.Prepare());
  v1::Call call = fetching.Call();
  call.mutable_fetch()->set_prefetch(true);
  return StartTask(std::move(call));
}

}  // namespace ferry::internal
