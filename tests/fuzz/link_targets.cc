// What comes over a link between daemons. The first byte says which kind of message follows.
#include <algorithm>
#include <cstring>

#include "core/limits.h"
#include "server/in_process_cluster.h"
#include "server/transport/memory_transport.h"
#include "server/transport/negotiated_transport.h"
#include "server/transport/record_cipher.h"
#include "server/weights/relay/block_message.h"
#include "server/weights/transfer/parcel.h"
#include "tests/fuzz/targets.h"

namespace ferry::fuzz {
namespace {

using Bytes = std::vector<std::byte>;

std::string TextOf(absl::Span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

void Receive(const std::string& message, absl::Span<std::byte> inbox) {
  std::ranges::fill(inbox, std::byte{0});
  std::memcpy(inbox.data(), message.data(), std::min(message.size(), inbox.size()));
}

// One version's bytes. Any two versions differ in one byte of each 100, so a delta pays.
Bytes VersionOf(int version, int64_t size) {
  Bytes bytes(size, std::byte{7});
  for (int64_t at = 0; at < size; at += 100) bytes[at] = static_cast<std::byte>(version);
  return bytes;
}

// A cached copy of one large block and one small one.
struct Copy {
  static constexpr int64_t kSize = 64 * kKiB + 512;

  Copy(int version, bool is_whole)
      : bytes(VersionOf(version, kSize)), relayed({.size = kSize}, filled_bytes) {
    storage->data = bytes.data();
    relayed.Attach(storage);
    for (int block = 0; is_whole && block < relayed.block_count(); ++block) relayed.Add(block);
  }

  Bytes bytes;
  const std::shared_ptr<server::Storage> storage = std::make_shared<server::Storage>();
  std::atomic<int64_t> filled_bytes = 0;
  server::RelayedCopy relayed;
};

bool Blocks(const std::string& input) {
  static const Bytes base = VersionOf(1, Copy::kSize);
  Copy child(0, /*is_whole=*/false);
  server::BlockMessage message(child.relayed);
  Receive(input, message.inbox());
  std::string wanted = "\1\1";
  return message.Decode(wanted, base.data()).ok();
}

std::string BlockSeed(const std::vector<int>& blocks, bool as_delta) {
  Copy base(1, /*is_whole=*/true), parent(2, /*is_whole=*/true);
  server::BlockMessage message(parent.relayed);
  for (const int block : blocks) {
    Expect(message.Append(block, as_delta ? &base.relayed : nullptr).ok(), "a block can be sent");
  }
  return TextOf(message.Finish(1));
}

constexpr int64_t kShardBytes = 400;

// The whole shard, in one parcel.
server::SourcePlan ParcelPlan() {
  const auto tiles = server::FromText<v1::TileList>(R"(parcel_bytes: 512
      tiles {row_stride: 40 column_stride: 2 rows: 10 columns: 20 stored: DTYPE_FLOAT16 sent: DTYPE_FLOAT16})");
  return {.read_request = *ReadRequest::Parse(tiles.SerializeAsString()),
          .destinations = {{.to = {0, 40, 2}, .dtype = DType::kFloat16}}};
}

bool Parcels(const std::string& input) {
  static const server::SourcePlan plan = ParcelPlan();
  const Bytes base = VersionOf(1, kShardBytes);
  Bytes copy(kShardBytes);
  server::Unpacker unpacker(plan, copy.data(), base.data(), StoreHint::kCached);
  Receive(input, unpacker.inbox());
  const auto decoded = unpacker.Decode(plan.read_request.parcels[0], {.may_be_delta = true});
  const bool is_accepted = decoded.ok() && !decoded->must_resend;
  Expect(copy == (is_accepted ? VersionOf(2, kShardBytes) : Bytes(kShardBytes)),
         "a parcel gives the version's bytes, or none");
  return is_accepted;
}

std::string ParcelSeed(bool as_delta) {
  const server::SourcePlan plan = ParcelPlan();
  const Bytes base = VersionOf(1, kShardBytes), shard = VersionOf(2, kShardBytes);
  const auto sources = [&] { return server::Sources{{0, {shard, {}, base.data()}}}; };
  server::Packer packer(plan.read_request, sources, {});
  return TextOf(packer.Encode(plan.read_request.parcels[0], {.may_be_delta = as_delta})->message);
}

constexpr int64_t kRecordBytes = 50;

bool Records(const std::string& input) {
  Bytes record(kRecordBytes + server::RecordCipher::kOverheadBytes), room(kRecordBytes);
  Receive(input, absl::MakeSpan(record));
  const bool is_open = server::RecordCipher({}).Open({}, record.data(), absl::MakeSpan(room));
  Expect(room == (is_open ? VersionOf(2, kRecordBytes) : Bytes(kRecordBytes)),
         "a record gives the sender's bytes, or none");
  return is_open;
}

std::string RecordSeed() {
  Bytes record(kRecordBytes + server::RecordCipher::kOverheadBytes);
  server::RecordCipher({}).Seal(0, {}, VersionOf(2, kRecordBytes), record.data());
  return TextOf(record);
}

// In memory, so that no input makes the fuzzer dial an address.
std::shared_ptr<server::Transport> NewLink(int node) {
  return *server::NegotiatedTransportFactory({.gloo = server::MemoryTransportFactory()})(node, 2);
}

bool Links(const std::string& input) {
  if (input.empty()) return false;
  const std::string message = input.substr(1);
  if (input[0] == 'O') return NewLink(0)->Connect({"", message}).ok();
  return (input[0] == 'B' ? Blocks : input[0] == 'P' ? Parcels : Records)(message);
}

}  // namespace

std::vector<Target> LinkTargets() {
  return {{"links",
           Links,
           {"B" + BlockSeed({1}, /*as_delta=*/false), "B" + BlockSeed({0, 1}, /*as_delta=*/true),
            "P" + ParcelSeed(/*as_delta=*/false), "P" + ParcelSeed(/*as_delta=*/true),
            "R" + RecordSeed(), "O" + NewLink(1)->Addresses()[0]}}};
}

}  // namespace ferry::fuzz
