#include "server/weights/relay/block_message.h"

#include <algorithm>
#include <cstring>

#include "core/limits.h"
#include "kernels/delta/delta.h"

namespace ferry::server {
namespace {

// A message is this, and then each block's header and bytes.
struct MessageHeader {
  uint32_t block_count;
  uint32_t hops;
};
struct BlockHeader {
  uint64_t checksum;  // Of the block, even if a delta follows.
  uint32_t block;
  uint32_t size : 31;  // Of the bytes that follow.
  uint32_t is_delta : 1;
};

// A message costs the network about 600 bytes besides its own. A longer one delays the next hop.
constexpr int64_t kFullBytes = 6 * kKiB;

size_t CapacityFor(const RelayedCopy& copy) {
  return kFullBytes + sizeof(BlockHeader) + copy.block_bytes();
}

template <typename Header>
bool TakeFront(absl::Span<const std::byte>& rest, Header& header) {
  if (rest.size() < sizeof(header)) return false;
  std::memcpy(&header, rest.data(), sizeof(header));
  rest.remove_prefix(sizeof(header));
  return true;
}

bool AddBlock(const BlockHeader& header, absl::Span<const std::byte> body, const std::byte* base,
              RelayedCopy& copy) {
  const int block = static_cast<int>(header.block);
  const auto [start, end] = copy.BytesOf(block);
  const absl::Span<std::byte> place = absl::MakeSpan(copy.storage()->data + start, end - start);
  if (header.is_delta ? base == nullptr : body.size() != place.size()) return false;
  std::memcpy(place.data(), header.is_delta ? base + start : body.data(), place.size());
  return (!header.is_delta || ApplyDelta(body, place)) && copy.Add(block, header.checksum);
}

}  // namespace

BlockMessage::BlockMessage(RelayedCopy& copy)
    : copy_(copy),
      bytes_(std::make_unique_for_overwrite<std::byte[]>(CapacityFor(copy))),
      size_(sizeof(MessageHeader)) {}

absl::Status BlockMessage::Append(int block, const RelayedCopy* base) {
  const std::shared_ptr<Storage> own = copy_.storage();
  if (own == nullptr) return CopyGoneError();
  const auto [start, end] = copy_.BytesOf(block);
  const int64_t size = end - start;
  std::byte* const body = &bytes_[size_] + sizeof(BlockHeader);
  std::optional<int64_t> delta_size;
  // A delta takes 3 bytes for each word that differs, so it pays while about half are the same.
  if (const std::shared_ptr<Storage> old = base == nullptr ? nullptr : base->storage();
      old != nullptr && SampleSameness(old->data + start, own->data + start, size) > 0.4) {
    delta_size =
        EncodeDelta(old->data + start, own->data + start, size, absl::MakeSpan(body, size * 3 / 4));
  }
  if (!delta_size) std::memcpy(body, own->data + start, size);
  const BlockHeader header = {copy_.ChecksumOf(block), static_cast<uint32_t>(block),
                              static_cast<uint32_t>(delta_size.value_or(size)),
                              delta_size.has_value()};
  std::memcpy(&bytes_[size_], &header, sizeof(header));
  size_ += int64_t{sizeof(header)} + header.size;
  ++block_count_;
  return absl::OkStatus();
}

bool BlockMessage::is_full() const { return size_ >= kFullBytes; }

absl::Span<const std::byte> BlockMessage::Finish(int hops) {
  const MessageHeader header = {static_cast<uint32_t>(std::exchange(block_count_, 0)),
                                static_cast<uint32_t>(hops)};
  std::memcpy(bytes_.get(), &header, sizeof(header));
  return inbox().first(std::exchange(size_, sizeof(header)));
}

absl::Span<std::byte> BlockMessage::inbox() const { return {bytes_.get(), CapacityFor(copy_)}; }

absl::StatusOr<BlockMessage::Decoded> BlockMessage::Decode(std::string& wanted,
                                                           const std::byte* base) {
  absl::Span<const std::byte> rest = inbox();
  MessageHeader message = {};
  TakeFront(rest, message);
  for (uint32_t i = 0; i < message.block_count; ++i) {
    BlockHeader header = {};
    if (!TakeFront(rest, header) || header.size > rest.size() || header.block >= wanted.size() ||
        wanted[header.block] == 0 || !AddBlock(header, rest.first(header.size), base, copy_)) {
      return absl::DataLossError("a block did not arrive as it was published");
    }
    wanted[header.block] = 0;
    rest.remove_prefix(header.size);
  }
  return Decoded{static_cast<int>(message.block_count), rest.data() - bytes_.get(),
                 static_cast<int>(std::min<uint32_t>(message.hops, kMaxRanks))};
}

}  // namespace ferry::server
