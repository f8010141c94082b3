// What is parsed, from messages and from files. In some, the first byte says which kind follows.
#include <sys/mman.h>

#include <numeric>

#include "client/cpp/internal/weights/state_dict.h"
#include "kernels/delta/delta.h"
#include "model/safetensors.h"
#include "plan/transfer_wire.h"
#include "server/cluster/election.h"
#include "server/in_process_cluster.h"
#include "server/weights/catalog/committed_versions.h"
#include "server/weights/catalog/ledger.h"
#include "server/weights/catalog/ledger_store.h"
#include "server/weights/common/version_layout.h"
#include "server/weights/disk/stored_manifest.h"
#include "server/weights/transfer/parcel.h"
#include "tests/fuzz/targets.h"

namespace ferry::fuzz {
namespace {

using server::FromText;

void ExpectWithin(const Box& box, const BufferPlace& place, const Layout& layout) {
  const int64_t size = ElementCount(layout.ranks.at(place.rank).buffers.at(place.buffer).shape);
  int64_t last = place.offset;
  for (size_t axis = 0; axis < box.shape.size(); ++axis)
    last += (box.shape[axis] - 1) * place.strides[axis];
  Expect(place.offset >= 0 && last < size, "a transfer keeps within its buffers");
}

bool Plan(const std::string& input) {
  v1::PlanTransferRequest request;
  if (!request.ParseFromString(input)) return false;
  const absl::StatusOr<Layout> source = FromProto(request.source()),
                               target = FromProto(request.target());
  if (!source.ok() || !target.ok()) return false;
  const absl::StatusOr<TransferPlan> plan = PlanTransfer(*source, *target, {.max_copies = 4096});
  for (const NodePlan& node : plan.value_or(TransferPlan())) {
    for (const Transfer& transfer : node.transfers) {
      ExpectWithin(transfer.box, transfer.from, *source);
      for (const BufferPlace& place : transfer.to) ExpectWithin(transfer.box, place, *target);
    }
  }
  return plan.ok();
}

// A shard's layout, as a client and as a daemon read it.
bool Merge(const std::string& input) {
  internal::Contents::Parse(input, 4096).IgnoreError();
  absl::StatusOr<server::ShardLayout> parsed = server::ShardLayout::Parse(input);
  if (!parsed.ok()) return false;
  const auto shard = std::make_shared<const server::ShardLayout>(*std::move(parsed));
  return server::VersionLayout::Merge(1, {shard, shard}, {0, 1}).ok();
}

// What a reader may ask of a holder's shard.
bool Pack(const std::string& input) {
  const absl::StatusOr<ReadRequest> read_request = ReadRequest::Parse(input);
  const std::vector<std::byte> shard(4096), base(4096, std::byte{1});
  const server::Sources sources = {{0, {shard, {}, base.data()}}};
  if (!read_request.ok() || !CheckWithin(*read_request, sources).ok()) return false;
  std::vector<float> scales(read_request->scale_count, 1);
  server::Packer packer(*read_request, [&] { return server::Sources(sources); }, {scales, scales});
  for (const ReadRequest::Parcel& parcel : read_request->parcels) {
    packer.Measure(parcel, scales.data());
    Expect(packer.Encode(parcel, {.may_be_delta = true, .may_go_in_place = true}).ok(),
           "a checked read request can be packed");
  }
  return true;
}

// What a daemon tells a client to copy.
bool Steps(const std::string& input) {
  const absl::StatusOr<ReadPlan> plan = ReadPlan::Parse(input);
  if (plan.ok()) Expect(ReadPlan::Parse(plan->Serialize()).ok(), "a read plan reads back");
  return plan.ok();
}

bool Layouts(const std::string& input) {
  if (input.empty()) return false;
  if (input[0] == 'S') return Steps(input.substr(1));
  return (input[0] == 'P' ? Plan : input[0] == 'M' ? Merge : Pack)(input.substr(1));
}

std::vector<std::string> LayoutSeeds() {
  const std::string tensor = "tensors {name: 'w' dtype: DTYPE_FLOAT16 shape: [4, 6]}";
  const std::string flat = R"(ranks {buffers {name: 'f' dtype: DTYPE_FLOAT16 shape: 30}
      pieces {box {offset: [0, 0] shape: [4, 6]} flat {end: 7} position: 2}
      pieces {box {offset: [0, 0] shape: [4, 6]} flat {start: 7 end: 24} position: 10}})";
  const std::string transposed =
      R"(ranks {node: 1 buffers {name: 't' dtype: DTYPE_FLOAT16 shape: [5, 4]}
      pieces {box {offset: [1, 2] shape: [3, 4]} transposed: true position: [1, 0]}})";
  return {"P" + FromText<v1::PlanTransferRequest>("source {" + tensor + flat + transposed +
                                                  "} target {" + tensor + transposed + flat + "}")
                    .SerializeAsString(),
          "M" + FromText<v1::PackedLayout>("layout {" + tensor + flat + "} offsets_bytes: 64")
                    .SerializeAsString(),
          "S" + FromText<v1::TileList>(R"(tiles {row_stride: 8 column_stride: 2 rows: 3 columns: 4
              to_row_stride: 16 to_column_stride: 4 stored: DTYPE_FLOAT16 sent: DTYPE_FLOAT32})")
                    .SerializeAsString(),
          "O" + FromText<v1::TileList>(R"(parcel_bytes: 512
              tiles {offset: 8 row_stride: 64 column_stride: 4 rows: 5 columns: 7 stored: DTYPE_FLOAT32 sent: DTYPE_BFLOAT16}
              tiles {row_stride: 2 column_stride: 40 rows: 9 columns: 6 stored: DTYPE_FLOAT16 sent: DTYPE_FLOAT8_E4M3FN block: 4})")
                    .SerializeAsString()};
}

// As a delta to apply, and as two halves to find the delta between.
bool Deltas(const std::string& input) {
  const auto* const bytes = reinterpret_cast<const std::byte*>(input.data());
  const size_t size = input.size() / 4 * 2;
  std::vector<std::byte> before(bytes, bytes + size), delta(size);
  const std::vector<std::byte> after(bytes + size, bytes + 2 * size);
  if (const auto length =
          EncodeDelta(before.data(), after.data(), std::ssize(before), absl::MakeSpan(delta))) {
    delta.resize(*length);
    Expect(ApplyDelta(delta, absl::MakeSpan(before)) && before == after, "a delta is exact");
  }
  std::vector<std::byte> target(1000);
  return ApplyDelta(std::vector(bytes, bytes + input.size()), absl::MakeSpan(target));
}

// As text, or as a message that is given the right checksum, which no fuzzer would find.
bool Manifests(const std::string& input) {
  std::string text = input;
  if (v1::StoredVersion given; input.starts_with('B') && given.ParseFromString(input.substr(1))) {
    text = server::PrintManifest(given).value_or("");
  }
  server::ParseDrops(text).IgnoreError();
  server::ParseMarks(text).IgnoreError();
  const absl::StatusOr<v1::StoredVersion> stored = server::ParseManifest(text);
  if (!stored.ok()) return false;
  server::CommittedVersions committed(server::ModelName::Of(*stored),
                                      server::MemberId{~stored->coordinator_id()},
                                      [](const auto&, const auto&) {});
  v1::CatalogRequest::Report report;
  *report.mutable_manifest() = server::FromStored(*stored);
  report.set_version_id(stored->id());
  report.set_holder(stored->holder());
  report.set_disk(v1::DISK_STATE_VERIFIED);
  Expect(committed.OnReport(report, {}, {}).ok(), "it can be restored");
  Expect(committed.newest()->info().serial() == stored->serial(), "it is listed");
  return true;
}

std::vector<std::string> ManifestSeeds() {
  const auto stored =
      FromText<v1::StoredVersion>(R"(format: 1 model: 'm' serial: 5 id: 7 keep: 2 metadata: '{}'
      holders {id: 1 name: 'a'} holders {id: 2} shards {id: 3} shards {id: 4 holder: 1} holder: 1 files {rank: 1 checksum: 8})");
  return {"B" + stored.SerializeAsString(), *server::PrintManifest(stored)};
}

// What --join gives, and what etcd holds.
bool EtcdValues(const std::string& input) {
  const absl::StatusOr<server::EtcdAddress> address = server::EtcdAddress::Parse(input);
  if (address.ok()) {
    const auto again = server::EtcdAddress::Parse(address->ToString());
    Expect(again.ok() && again->ToString() == address->ToString(), "an address reads back");
  }
  const absl::StatusOr<v1::Term> term = server::ParseTerm(input);
  if (term.ok()) Expect(server::ParseTerm(server::PrintTerm(*term)).ok(), "a term reads back");
  const absl::StatusOr<v1::LedgerEntry> entry = server::ParseLedgerEntry(input);
  if (entry.ok()) {
    const server::Ledger ledger({*entry}, 0);
    Expect(server::Ledger(ledger.Entries(), 0).Hello({}).last_serial() >=
                   ledger.Hello({}).last_serial() ||
               !server::IsSerial(ledger.Entries()[0].reserved_serial()),
           "serials rise");
  }
  return address.ok() || term.ok() || entry.ok();
}

// The header's length is put right unless the input starts with "R", for raw.
bool Safetensors(const std::string& input) {
  const uint64_t length = input.rfind('}') + 1;
  const std::string bytes =
      input.starts_with('R')
          ? input.substr(1)
          : std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + input;
  const UniqueFd file(memfd_create("input", MFD_CLOEXEC));
  Expect(write(file.get(), bytes.data(), bytes.size()) == std::ssize(bytes), "it can be written");
  const absl::StatusOr<Checkpoint> read =
      ReadSafetensors("/proc/self/fd/" + std::to_string(file.get()));
  if (!read.ok()) return false;
  const auto* const start = static_cast<const std::byte*>(read->memory.get());
  for (const NamedTensor& tensor : read->tensors) {
    Expect(tensor.bytes.begin() >= start && tensor.bytes.end() <= start + bytes.size() &&
               std::ssize(tensor.bytes) == ElementCount(tensor.shape) * SizeOf(tensor.dtype),
           "each tensor lies within the file");
  }
  return true;
}

}  // namespace

std::vector<Target> FormatTargets() {
  return {
      {"layouts", Layouts, LayoutSeeds()},
      {"deltas", Deltas, {"\1ab\x81\1cd", std::string(399, '\1')}},
      {"manifests", Manifests, ManifestSeeds()},
      {"etcd",
       EtcdValues,
       {"etcd://a:1,[::1]:2/c", R"({"number":"2","leader_address":"a:1","lease_id":"3"})",
        R"({"reserved_serial":"2000000000000000"})",
        R"({"drop":{"model":"m","version_ids":["4"]}})", R"({"mark":{"tag":"t","serial":"3"}})",
        R"({"user":{"id":"1","is_gone":true}})"}},
      {"safetensors",
       Safetensors,
       {R"({"__metadata__":{"format":"pt"},"a":{"dtype":"F16","shape":[2,1],"data_offsets":[0,4]},)"
        R"("b":{"dtype":"U8","shape":[],"data_offsets":[4,5]}}12345)",
        std::string("R\2\0\0\0\0\0\0\0{}", 11)}}};
}

}  // namespace ferry::fuzz
