#include "server/comm/agreement.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>

#include <sys/mman.h>
#include "absl/strings/str_cat.h"
#include "core/limits.h"
#include "core/text.h"
#include "server/comm/node_exchange.h"

namespace ferry::server {
namespace {

// What a set of ranks called. Its size is fixed, so it can be received before anything is agreed.
struct Summary {
  static constexpr int kFieldCount = 7;
  using Call = std::array<int64_t, kFieldCount + kMaxDimensions>;

  static Call Encode(const Collective& collective) {
    Call call = {static_cast<int64_t>(collective.kind),
                 static_cast<int64_t>(collective.dtype),
                 collective.root,
                 static_cast<int64_t>(collective.reduction),
                 static_cast<int64_t>(collective.backend),
                 collective.is_uneven(),
                 std::ssize(collective.shape)};
    std::ranges::copy(collective.shape, call.begin() + kFieldCount);
    return call;
  }

  // Merging the same summary twice does no harm.
  void Merge(const Summary& other) {
    closing |= other.closing;
    lacks_payload |= other.lacks_payload;
    disputed |= other.disputed | static_cast<int32_t>(call != other.call);
  }

  int32_t closing = 0;
  int32_t disputed = 0;
  int64_t lacks_payload = 0;
  Call call = {};
};

Summary LocalSummary(absl::Span<const CallSignature> signatures) {
  if (signatures.empty()) return {.closing = 1};
  const auto differs = [&](const CallSignature& signature) {
    return !signature.ok() || Summary::Encode(*signature) != Summary::Encode(*signatures[0]);
  };
  if (std::ranges::any_of(signatures, differs)) return {.disputed = 1};
  return {.call = Summary::Encode(*signatures[0])};
}

template <typename T>
void Append(const T& value, std::string& message) {
  message.append(reinterpret_cast<const char*>(&value), sizeof(value));
}

template <typename T>
T TakeFront(absl::string_view& message) {
  T value;
  std::memcpy(&value, message.data(), sizeof(value));
  message.remove_prefix(sizeof(value));
  return value;
}

// Only the pages that a message reaches take memory, and none outlasts the group.
absl::StatusOr<std::shared_ptr<char>> MapZeros(size_t size) {
  void* const data =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return ErrnoError("cannot allocate a group's buffer");
  return std::shared_ptr<char>(static_cast<char*>(data), [size](char* own) { munmap(own, size); });
}

// Like Disseminate(), but each message also carries the inline payloads received so far. `payloads`
// starts with this node's, and gains those of the preceding nodes in the ring.
absl::Status MergeSummaries(const Placement& placement, Transport* transport, uint64_t tag,
                            AgreementBuffers& buffers, Summary& summary,
                            std::vector<InlinePayload>& payloads) {
  const size_t largest = LargestInlinePayload(placement);
  for (size_t step = 0; 1 << step < placement.node_count(); ++step) {
    const int distance = 1 << step;
    const int count = std::min(distance, placement.node_count() - distance);
    std::string& sent = buffers.sent;
    sent.clear();
    Append(summary, sent);
    for (int i = 0; i < count && summary.lacks_payload == 0; ++i) {
      size_t size = 0;
      for (const absl::string_view piece : payloads[i]) size += piece.size();
      Append(size, sent);
      for (const absl::string_view piece : payloads[i]) absl::StrAppend(&sent, piece);
    }
    // Sized for the largest payloads, since the sender's sizes are not known yet.
    const size_t room = sizeof(Summary) + count * (sizeof(size_t) + largest);
    if (step == buffers.received.size()) {
      FERRY_ASSIGN_OR_RETURN(std::shared_ptr<char> pages, MapZeros(room));
      buffers.received.push_back(std::move(pages));
    }
    char* const received = buffers.received[step].get();
    FERRY_RETURN_IF_ERROR(transport->Transfer(
        tag,
        {{placement.Neighbour(distance), BytesOf(sent.data()), std::ssize(sent),
          /*may_be_shorter=*/true}},
        {{placement.Neighbour(-distance), BytesOf(received), static_cast<int64_t>(room),
          /*may_be_shorter=*/true}},
        kNoTimeout));
    absl::string_view rest(received, room);
    summary.Merge(TakeFront<Summary>(rest));
    for (int i = 0; i < count && summary.lacks_payload == 0; ++i) {
      const auto size = TakeFront<size_t>(rest);
      if (size > largest) return absl::DataLossError("a peer sent an oversized inline payload");
      payloads.push_back({rest.substr(0, size)});
      rest.remove_prefix(size);
    }
  }
  return absl::OkStatus();
}

v1::Dispute LocalDispute(const Placement& placement, absl::Span<const CallSignature> signatures) {
  v1::Dispute dispute;
  for (size_t i = 0; i < signatures.size(); ++i) {
    v1::Dispute::Call& call = *dispute.add_calls();
    call.set_description(signatures[i].ok() ? signatures[i]->ToString()
                                            : Printable(signatures[i].status().message(), 400));
    call.set_refused(!signatures[i].ok());
    call.add_ranks(placement.local_ranks()[i]);
  }
  return dispute;
}

// For an uneven collective: exchanges the send counts, and returns the first that differs from what
// a local rank expects to receive, if any.
absl::StatusOr<v1::Dispute> FindMiscount(const Placement& placement, Transport* transport,
                                         uint64_t tag, absl::Span<const CallSignature> signatures) {
  // By node, then by source rank, then by destination rank.
  std::vector<std::vector<int64_t>> outgoing(placement.node_count());
  for (int node = 0; node < placement.node_count(); ++node) {
    for (const CallSignature& signature : signatures) {
      for (const int rank : placement.ranks[node]) {
        outgoing[node].push_back(signature->send_counts[rank]);
      }
    }
  }
  std::vector<std::vector<int64_t>> incoming = outgoing;
  std::vector<Transport::Send> sends;
  std::vector<Transport::Receive> receives;
  for (int distance = 1; distance < placement.node_count(); ++distance) {
    const int node = placement.Neighbour(distance);
    const int64_t size = std::ssize(outgoing[node]) * int64_t{sizeof(int64_t)};
    sends.push_back({node, BytesOf(outgoing[node].data()), size});
    receives.push_back({node, BytesOf(incoming[node].data()), size});
  }
  if (!sends.empty()) FERRY_RETURN_IF_ERROR(transport->Transfer(tag, sends, receives, kNoTimeout));

  v1::Dispute dispute;
  for (int node = 0; node < placement.node_count(); ++node) {
    for (size_t i = 0; i < incoming[node].size(); ++i) {
      const int source = placement.ranks[node][i / signatures.size()];
      const int64_t expected = signatures[i % signatures.size()]->receive_counts[source];
      if (incoming[node][i] == expected) continue;
      v1::Dispute::Miscount& miscount = *dispute.add_miscounts();
      miscount.set_source_rank(source);
      miscount.set_destination_rank(placement.local_ranks()[i % signatures.size()]);
      miscount.set_sent_count(incoming[node][i]);
      miscount.set_expected_count(expected);
      return dispute;
    }
  }
  return dispute;
}

absl::Status WordMiscount(const Collective& collective, const v1::Dispute::Miscount& miscount) {
  const std::set<int> blamed = {miscount.source_rank(), miscount.destination_rank()};
  return MismatchError(
      absl::StrFormat("in %s, rank %d has %s for rank %d, which expects %s; make the lengths agree",
                      NameOf(collective.kind), miscount.source_rank(),
                      FormatTensor(collective.dtype, {miscount.sent_count()}),
                      miscount.destination_rank(),
                      FormatTensor(collective.dtype, {miscount.expected_count()})),
      std::vector(blamed.begin(), blamed.end()));
}

// Blames the ranks that were refused; or else those outside a clear majority; or else all.
absl::Status WordMismatch(const v1::Dispute& dispute) {
  struct Camp {
    std::string deed;
    bool refused = false;
    std::vector<int> ranks;
  };
  std::map<std::string, Camp> by_deed;
  for (const v1::Dispute::Call& call : dispute.calls()) {
    const std::string deed = call.refused()
                                 ? absl::StrCat("had a call refused (", call.description(), ")")
                                 : absl::StrCat("called ", call.description());
    Camp& camp = by_deed.try_emplace(deed, Camp{deed, call.refused()}).first->second;
    camp.ranks.insert(camp.ranks.end(), call.ranks().begin(), call.ranks().end());
  }
  std::vector<Camp> camps;
  size_t rank_count = 0;
  for (auto& [deed, camp] : by_deed) {
    std::ranges::sort(camp.ranks);
    rank_count += camp.ranks.size();
    camps.push_back(std::move(camp));
  }
  std::ranges::sort(camps, {}, &Camp::ranks);

  const bool any_refused = std::ranges::any_of(camps, &Camp::refused);
  std::string message;
  std::vector<int> blamed;
  for (const Camp& camp : camps) {
    absl::StrAppend(&message, FormatRanks(camp.ranks), " ", camp.deed, "; ");
    if (any_refused ? camp.refused : 2 * camp.ranks.size() <= rank_count) {
      blamed.insert(blamed.end(), camp.ranks.begin(), camp.ranks.end());
    }
  }
  std::ranges::sort(blamed);
  return MismatchError(message + "all ranks must make the same valid call", blamed);
}

}  // namespace

size_t LargestInlinePayload(const Placement& placement) { return kMiB / placement.node_count(); }

absl::StatusOr<AgreementResult> Agree(const Placement& placement, Transport* transport,
                                      uint64_t sequence, absl::Span<const CallSignature> signatures,
                                      AgreementBuffers& buffers,
                                      const std::optional<InlinePayload>& payload) {
  Summary summary = LocalSummary(signatures);
  summary.lacks_payload = payload ? 0 : 1;
  std::vector<InlinePayload> heard;
  if (payload) heard.push_back(*payload);
  FERRY_RETURN_IF_ERROR(MergeSummaries(placement, transport, sequence, buffers, summary, heard));
  if (summary.closing != 0) return AgreementResult{.closing = true};
  v1::Dispute own;
  if (summary.disputed != 0) {
    own = LocalDispute(placement, signatures);
  } else if (signatures[0]->is_uneven()) {
    FERRY_ASSIGN_OR_RETURN(own, FindMiscount(placement, transport, sequence, signatures));
    summary.disputed = own.miscounts_size();
    FERRY_RETURN_IF_ERROR(Disseminate(placement, transport, sequence, summary));
  }
  if (summary.disputed == 0) {
    AgreementResult agreed = {.payloads = std::vector<absl::string_view>(
                                  summary.lacks_payload == 0 ? placement.node_count() : 0)};
    for (int distance = 1; distance < std::ssize(agreed.payloads); ++distance) {
      agreed.payloads[placement.Neighbour(-distance)] = heard[distance][0];
    }
    return agreed;
  }

  FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> disputes,
                         GatherStrings(placement, transport, sequence, own.SerializeAsString()));
  v1::Dispute all;
  for (const std::string& dispute : disputes) {
    if (!all.MergeFromString(dispute)) {
      return absl::DataLossError("a peer sent a malformed dispute");
    }
  }
  const bool miscounted = !all.miscounts().empty() && signatures[0].ok();
  return AgreementResult{.mismatch = miscounted ? WordMiscount(*signatures[0], all.miscounts(0))
                                                : WordMismatch(all)};
}

}  // namespace ferry::server
