#include "server/transport/encrypted_transport.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <map>

#include "core/limits.h"

namespace ferry::server {
namespace {

constexpr int64_t kOverheadBytes = RecordCipher::kOverheadBytes;

// The part of a message that one record carries.
template <typename Byte>
struct Part {
  int node;
  absl::Span<Byte> bytes;
  RecordCipher::Place place;
};

struct Round {
  std::vector<Part<const std::byte>> sends;
  std::vector<Part<std::byte>> receives;
};

// Room for one round's records in one direction.
class Staging {
 public:
  // One record for each part, back to back.
  template <typename Message, typename Byte>
  std::vector<Message> Lay(const std::vector<Part<Byte>>& parts) {
    int64_t size = 0;
    for (const Part<Byte>& part : parts) size += std::ssize(part.bytes) + kOverheadBytes;
    if (size > capacity_) bytes_ = std::make_unique_for_overwrite<std::byte[]>(capacity_ = size);
    std::vector<Message> records;
    for (std::byte* next = bytes_.get(); const Part<Byte>& part : parts) {
      records.push_back({part.node, next, std::ssize(part.bytes) + kOverheadBytes,
                         /*may_be_shorter=*/true});
      next += records.back().size;
    }
    return records;
  }

 private:
  std::unique_ptr<std::byte[]> bytes_;
  int64_t capacity_ = 0;
};

class EncryptedTransport : public Transport {
 public:
  EncryptedTransport(std::shared_ptr<Transport> links, const std::vector<LinkKeys>& keys)
      : links_(std::move(links)),
        record_bytes_(std::clamp(16 * kMiB / std::ssize(keys), 64 * kKiB, kMiB)) {
    for (const LinkKeys& link : keys) {
      outgoing_.emplace_back(link.to_send);
      incoming_.emplace_back(link.to_receive);
    }
  }

  std::vector<std::string> Addresses() override { return links_->Addresses(); }
  absl::Status Connect(const std::vector<std::string>& addresses) override {
    return links_->Connect(addresses);
  }
  void Abort() override { links_->Abort(); }

  // While round i is on the wire, round i + 1 is sealed and round i - 1 is opened.
  absl::Status TransferWhile(uint64_t tag, absl::Span<const Send> sends,
                             absl::Span<const Receive> receives, absl::Duration timeout,
                             absl::FunctionRef<void()> meanwhile) override {
    std::vector<Round> rounds(1);
    Cut(tag, sends, outgoing_, &Round::sends, rounds);
    Cut(tag, receives, incoming_, &Round::receives, rounds);
    // Of the thread, so that an idle link holds no memory.
    thread_local std::array<Staging, 2> outboxes, inboxes;
    std::vector<Send> sealed = Seal(rounds[0], outboxes[0]);
    std::vector<Receive> arrived;
    absl::Status opened;
    for (size_t i = 0; i < rounds.size() && opened.ok(); ++i) {
      const std::vector<Send> leaving = std::exchange(sealed, {});
      std::vector<Receive> arriving = inboxes[i % 2].Lay<Receive>(rounds[i].receives);
      FERRY_RETURN_IF_ERROR(links_->TransferWhile(tag, leaving, arriving, timeout, [&] {
        i == 0 ? meanwhile() : opened.Update(Open(rounds[i - 1], arrived));
        if (i + 1 < rounds.size()) sealed = Seal(rounds[i + 1], outboxes[(i + 1) % 2]);
      }));
      arrived = std::move(arriving);
    }
    if (opened.ok()) opened = Open(rounds.back(), arrived);
    if (!opened.ok()) Abort();
    return opened;
  }

 private:
  // One direction of one link.
  struct Stream {
    explicit Stream(const RecordCipher::Key& key) : cipher(key) {}

    const RecordCipher cipher;
    std::atomic<uint64_t> next_nonce = 0;
    uint64_t next_position = 0;  // For all tags but the point-to-point ones, which have no order.
  };

  // Both ends of a link cut alike. A message whose size only the sender knows is one record.
  template <typename Message, typename Parts>
  void Cut(uint64_t tag, absl::Span<const Message> messages, std::deque<Stream>& streams,
           Parts Round::* parts, std::vector<Round>& rounds) const {
    struct Progress {
      int64_t bytes = 0;
      uint64_t record_count = 0;
    };
    std::map<int, Progress> by_node;
    for (const auto& [node, data, size, may_be_shorter] : messages) {
      Progress& progress = by_node[node];
      uint64_t& position =
          IsPointToPoint(tag) ? progress.record_count : streams[node].next_position;
      int64_t done = 0;
      do {
        const int64_t length = may_be_shorter ? size : std::min(size - done, record_bytes_);
        const size_t round = progress.bytes / record_bytes_;
        if (round == rounds.size()) rounds.emplace_back();
        (rounds[round].*parts)
            .push_back({node,
                        {data + done, static_cast<size_t>(length)},
                        {tag, position++, may_be_shorter ? -1 : size}});
        done += length;
        if (!may_be_shorter) progress.bytes += length;
      } while (done < size);
    }
  }

  std::vector<Send> Seal(const Round& round, Staging& outbox) {
    std::vector<Send> records = outbox.Lay<Send>(round.sends);
    for (size_t i = 0; const auto& [node, bytes, place] : round.sends) {
      Stream& stream = outgoing_[node];
      stream.cipher.Seal(stream.next_nonce++, place, bytes,
                         const_cast<std::byte*>(records[i++].data));
    }
    return records;
  }

  absl::Status Open(const Round& round, const std::vector<Receive>& records) const {
    for (size_t i = 0; const auto& [node, bytes, place] : round.receives) {
      if (incoming_[node].cipher.Open(place, records[i++].data, bytes)) continue;
      return WithRanksAtFault(
          absl::DataLossError("a message on its link failed authentication: it was changed on the "
                              "way, or sent by a stranger; check the network"),
          {node});
    }
    return absl::OkStatus();
  }

  const std::shared_ptr<Transport> links_;
  const int64_t record_bytes_;
  std::deque<Stream> outgoing_, incoming_;  // By node.
};

}  // namespace

std::shared_ptr<Transport> Encrypted(std::shared_ptr<Transport> links,
                                     const std::vector<LinkKeys>& keys) {
  return std::make_shared<EncryptedTransport>(std::move(links), keys);
}

}  // namespace ferry::server
