// What clients and peers can send to a daemon.
#include <sys/socket.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/os/unix_socket.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "server/in_process_cluster.h"
#include "server/ops/peers.h"
#include "server/rpc/descriptor_server.h"
#include "server/rpc/parsed_size.h"
#include "tests/fuzz/targets.h"
#include "tests/harness/program.h"

namespace ferry::fuzz {
namespace {

// NOLINTBEGIN(bugprone-suspicious-missing-comma): the seeds are longer than a line.

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using server::FromText;
using server::InProcessClient;
using server::InProcessCluster;

server::ServerOptions Options() {
  return {.memory_limit = 8 * kMiB,
          .threads = 1,
          .parcel_size = 256,
          .gpus = std::vector<std::string>()};
}

void ForEachId(Message& message, const std::function<uint64_t(uint64_t)>& replace) {
  const auto& fields = *message.GetReflection();
  std::vector<const FieldDescriptor*> present;
  fields.ListFields(message, &present);
  for (const FieldDescriptor* field : present) {
    if (field->message_type() != nullptr && !field->is_map()) {
      if (!field->is_repeated()) ForEachId(*fields.MutableMessage(&message, field), replace);
      for (int i = 0; field->is_repeated() && i < fields.FieldSize(message, field); ++i) {
        ForEachId(*fields.MutableRepeatedMessage(&message, field, i), replace);
      }
    } else if (field->type() == FieldDescriptor::TYPE_UINT64 && field->name().ends_with("id")) {
      fields.SetUInt64(&message, field, replace(fields.GetUInt64(message, field)));
    }
  }
}

// A SubmitRequest in which a small id N stands for the Nth that the daemon has given out.
bool Requests(const std::string& input) {
  google::protobuf::io::ArrayInputStream bytes(input.data(), static_cast<int>(input.size()));
  const int64_t estimate = server::ParsedSize(bytes, *v1::SubmitRequest::descriptor(), kGiB);
  v1::SubmitRequest request;
  if (!request.ParseFromString(input)) return false;
  Expect(request.SpaceUsedLong() <= 2 * (estimate + input.size()) + 4096, "the size was foreseen");

  InProcessCluster cluster(1, Options());
  InProcessClient client(cluster[0]);
  std::vector<uint64_t> ids = {0};
  std::vector<std::future<v1::Result>> waiting;
  bool accepted = true;
  for (v1::Call& call : *request.mutable_calls()) {
    // The seeds must pass on a busy machine, and a fuzzer must not dwell on a call that blocks.
    const std::chrono::milliseconds patience(call.id() == 0xC0FFEE1234 ? 10'000 : 20);
    call.clear_id();
    ForEachId(call, [&](uint64_t id) { return id < ids.size() ? ids[id] : id; });
    std::future<v1::Result> pending = client.Start(call);
    if (pending.wait_for(patience) != std::future_status::ready) {
      waiting.push_back(std::move(pending));
      accepted = false;
      continue;
    }
    v1::Result result = pending.get();
    accepted &= !result.has_error();
    Expect(result.error().code() != static_cast<int>(absl::StatusCode::kInternal),
           "it was checked");
    ForEachId(result, [&](uint64_t id) { return ids.emplace_back(id); });
  }
  client.Die();
  for (const std::future<v1::Result>& pending : waiting) {
    Expect(pending.wait_for(std::chrono::seconds(20)) == std::future_status::ready,
           "every call is answered once its client has ended");
  }
  return accepted;
}

std::string Layout(const std::string& text) {
  return absl::CEscape(FromText<v1::PackedLayout>(text).SerializeAsString());
}

std::vector<std::string> RequestSeeds() {
  const std::string tensors = R"(
      allocate {dtype: DTYPE_FLOAT32 shape: [4, 6] zeroed: true};
      allocate {dtype: DTYPE_FLOAT32 shape: 24};
      allocate {dtype: DTYPE_UINT8 shape: [4, 6]};
      join_group {name: 'g' size: 1};)";
  const std::string matrix =
      R"(layout {tensors {name: 'a.weight' dtype: DTYPE_FLOAT32 shape: [4, 6]}
      ranks {buffers {name: 'a.weight' dtype: DTYPE_FLOAT32 shape: [4, 6]}
             pieces {box {offset: [0, 0] shape: [4, 6]} position: [0, 0]}}} offsets_bytes: 0)";
  const std::string publish = "publish {model: 'm' rank_count: 1 tensor_id: 1 packed_layout: '" +
                              Layout(matrix) + "'}; wait_task {task_id: 5};";
  const std::string wanted =
      absl::CEscape(FromText<v1::PackedLayout>(matrix).layout().SerializeAsString());
  const std::vector<std::string> scripts = {
      "write {tensor {id: 1} offset_bytes: 1 data: 'abc'}; read {tensor {id: 1} size_bytes: 3}; "
      "free {tensor_id: 1}",
      "pin {tensor_id: 1}; unpin {pin_id: 5}; describe {tensor_id: 2}; synchronize {tensor {id: "
      "1}}",
      "move {task {sync_op: false} source {id: 1} destination {id: 3}}; wait_task {task_id: 5}",
      "move {source {id: 2 view {offset: 6 shape: [1, 6]}} destination {id: 1} keep_source: true}; "
      "move_to_device {tensor_id: 1 device: 'cpu'}",
      "slice_intervals {source {id: 1} intervals {bounds: [0, 3, 7, 9]}}; set_intervals {source "
      "{id: 5} destination {id: 2} intervals {bounds: [1, 6]}}",
      "convert_fp8 {source {id: 1} destination {id: 3} scale: 2}",
      "quantize_fp8 {source {id: 1} destination {id: 3} scales {id: 2 view {shape: [2, 2]}} "
      "scaling {block: [2, 3]}}; dequantize_fp8 {source {id: 3} destination {id: 1} scales {id: 2 "
      "view {shape: 6}} scaling {axis: 1}}",
      "all_gather {G input {id: 1} output {tensor {id: 2}}}; all_gather_shared {G input {id: 3}}; "
      "barrier {G}",
      "all_reduce {G tensor {id: 1} reduction: REDUCTION_AVG}; reduce {G tensor {id: 3}}; "
      "broadcast {G tensor {id: 2}}",
      "write {tensor {id: 3} data: 'aaaaaaaa'}; all_reduce {G tensor {id: 1} staged_bytes {id: 3 "
      "view {dtype: DTYPE_INT64 shape: 1}}}",
      "all_to_all {G input {tensor {id: 1} splits: 4} output {list {id: 2}}}; reduce_scatter {G "
      "input {tensor {id: 1}} output {id: 2}}",
      "gather {G input {id: 1}}; scatter {G input {tensor {id: 1}} output {id: 2}}",
      "send {task {sync_op: false} G tensor {id: 1} tag: 3}; recv {G tensor {id: 2 view {shape: "
      "[4, 6]}} tag: 3}",
      "recover_group {group_id: 4}; shrink_group {group_id: 4}; leave_group {group_id: 4}",
      publish +
          "fetch {model: 'm' want {quantization: QUANTIZATION_FP8_BLOCK}}; list_versions {}; "
          "drop_versions {model: 'm'}",
      publish +
          "tag_version {model: 'm' tag: 't'}; roll_back {model: 'm' selector {tag: 't'}}; "
          "untag_version {model: 'm' tag: 't'}",
      "report_applied {model: 'm' reader: 'r' serial: 2000000000000000}; list_readers {}; "
      "wait_for_readers {model: 'm' serial: 2000000000000000 count: 1}",
      publish + "fetch {model: 'm' want {dtype: DTYPE_BFLOAT16 layout: '" + wanted +
          "'}}; reserve_shard {model: 'm' size_bytes: 96}"};
  std::vector<std::string> seeds;
  for (const std::string& script : scripts) {
    v1::SubmitRequest request;
    const std::string text = absl::StrReplaceAll(
        tensors + script,
        {{"{G", "{collective {group_id: 4}"}, {" G ", " collective {group_id: 4} "}});
    for (const absl::string_view call : absl::StrSplit(text, "};")) {
      const bool is_last = call.end() == text.data() + text.size();
      *request.add_calls() =
          FromText<v1::Call>(absl::StrCat("id: 0xC0FFEE1234 ", call, is_last ? "" : "}"));
    }
    seeds.push_back(request.SerializeAsString());
  }
  return seeds;
}

// PeerRequests, in which member 1 stands for the daemon itself, which it has no need to call back,
// and session 0xEE for its own with its catalog.
bool Peers(const std::string& input) {
  std::atomic<int> open = 0, refused = 0;
  {
    InProcessCluster cluster(1, Options());
    server::Node& node = cluster[0].node();
    const uint64_t self = node.cluster.self().id();
    const auto fixed64 = [](uint64_t value) {
      return std::string(reinterpret_cast<const char*>(&value), sizeof(value));
    };
    const std::string messages = absl::StrReplaceAll(
        input, {{fixed64(1), fixed64(self)}, {fixed64(0xEE), fixed64(self / 2 + 1)}});
    for (const absl::string_view bytes : absl::StrSplit(messages, kSeparator)) {
      v1::PeerRequest request;
      if (!request.ParseFromString(std::string(bytes))) return false;
      request.set_protocol_version(server::kPeerProtocolVersion);
      ++open;
      ServePeer(node, request, [&](const absl::StatusOr<v1::PeerResponse>& response) {
        refused += absl::IsInvalidArgument(response.status()) ? 1 : 0;
        --open;
      });
    }
  }
  Expect(open == 0, "every call is answered once the daemon has stopped");
  return refused == 0;
}

std::vector<std::string> PeerSeeds() {
  const std::string manifest =
      R"(manifest {info {model: 'm' serial: 5 id: 9} keep: 1 wants_saving: true
      holders {id: 1} holders {id: 2} shards {id: 3} shards {id: 4 holder: 1}})";
  const std::string news = "weights {catalog {model: 'm' session_id: 0xEE ";
  const std::vector<std::vector<std::string>> scripts = {
      {"claim_seat {claim_id: 5 seat_id: 6 member {id: 1} group: 'g' size: 2 timeout {seconds: 9}}",
       "claim_seat {claim_id: 7 seat_id: 8 member {id: 1} group: 'g' rank: 1 size: 2}",
       "claim_seat {claim_id: 9 seat_id: 8 member {id: 1} group: 'g' size: 2 kind: KIND_SHRINK "
       "timeout {seconds: 9}}",
       "withdraw {group: 'g' claim_id: 5 seat_id: 6}", "list_members {}"},
      {"restore_epoch {member_id: 1 held_seat_ids: 6 epoch {id: 3 group: 'g' serial: 4 nodes "
       "{member {id: 1} ranks: 0 seat_ids: 6} nodes {member {id: 2} ranks: 1 seat_ids: 8}}}",
       "meet {epoch_id: 3 complaint: 'a'}",
       "retire_epoch {epoch_id: 3 member_id: 1 silent_ranks: 1}",
       "claim_seat {claim_id: 9 seat_id: 6 member {id: 1} group: 'g' size: 2 kind: KIND_SHRINK}",
       "end_epoch {epoch_id: 3}", "offer {epoch_id: 3}", "watch {member_id: 1 hold {seconds: 5}}"},
      {"start_epoch {id: 3 group: 'g' nodes {member {id: 1} ranks: 0 seat_ids: 6 claim_ids: 5}}",
       "pass_addresses {epoch_id: 3 addresses: 'a'}", "invite {number: 2 leader_address: 'a:1'}",
       "pass_leaves {epoch_id: 3 from_node: 1 leaves {from_sequence: 0}}",
       "weights {" + manifest + "}", "join {member {id: 1} admission_id: 4}"},
      {"weights {catalog {hello {member {id: 1} marks {model: 'm' serial: 3 version_id: 8} readers "
       "{client_id: 2 reader {model: 'm' serial: 3}}}}}",
       "weights {catalog {model: 'm' add_mark {version_id: 8 tag: 't'}}}",
       "weights {catalog {model: 'm' await_disk {version_id: 8}}}",
       "weights {catalog {model: 'm' untag {tag: 't'}}}"},
      {"weights {catalog {hello {member {id: 1} drops {model: 'm' serial: 2 version_ids: 8}}}}",
       news + "sequence: 10 report {version_id: 9 " + manifest + "}}}",
       news + "sequence: 11 report {version_id: 9 holder: 1 disk: DISK_STATE_VERIFIED " + manifest +
           "}}}",
       news + "sequence: 12 offer {shard_id: 3 rank_count: 2 launch: 'a' process_id: 4}}}",
       news + "sequence: 13 report {version_id: 9 error {code: 8} is_gone: true}}}",
       news + "sequence: 14 cached {version_id: 9}}}", "weights {catalog {model: 'm' list {}}}",
       "weights {catalog {model: 'm' find {hold {seconds: 2} selector {newer_than: 6 wait "
       "{seconds: 3}}}}}",
       "weights {catalog {model: 'm' drop {}}}"},
      {news + "sequence: 10 offer {shard_id: 7 rank_count: 1 publisher_id: 5}}}",
       news + "sequence: 11 publisher_ended {publisher_id: 5 cause_of_death: 'x'}}}",
       "weights {update {model: 'm' session_id: 0xEE sequence: 10 save_version_id: 9 "
       "shelved_version_ids: 9 committed {holders {id: 1} shards {id: 7}} drops {serial: 3}}}",
       "weights {digest {shard_id: 7 regions {strides: 1 shape: 2} whole: true}}",
       "weights {list_copies: 9}",
       "weights {session {session_id: 4 pin {reader {id: 1} timeout {seconds: 5}}}}",
       "weights {session {session_id: 4 link {address: '1'}}}", "weights {layout_id: 3}"}};
  std::vector<std::string> seeds;
  for (const std::vector<std::string>& script : scripts) {
    std::string& seed = seeds.emplace_back();
    for (const std::string& text : script) {
      absl::StrAppend(&seed, seed.empty() ? "" : kSeparator,
                      FromText<v1::PeerRequest>(text).SerializeAsString());
    }
  }
  return seeds;
}

// Packets. One that starts with "F" goes with a descriptor. "S" and "A" stand for valid requests:
// with the client's secret, and for its arena.
bool Descriptors(const std::string& input) {
  static const ScratchFolder kFolder;
  const std::string path = kFolder.Path("socket");
  unlink(path.c_str());
  std::optional<server::DescriptorServer> descriptors;
  bool accepted = true;
  {
    InProcessCluster cluster(1, Options());
    const auto rings = *server::RingServer::Start(cluster[0].node());
    descriptors.emplace(*server::Listener::OnUnix(path, SOCK_SEQPACKET, std::nullopt),
                        cluster[0].loop(), cluster[0].node().clients, *rings);
    InProcessClient client(cluster[0]), other(cluster[0]);
    const auto arena_of = [](InProcessClient& owner) {
      const uint64_t id = owner.Call("allocate {dtype: DTYPE_UINT8}")->allocate().tensor().id();
      return owner.Call(absl::StrCat("pin {tensor_id: ", id, "}"))->pin().arena_id();
    };
    arena_of(other);
    v1::DescriptorRequest attach, map;
    attach.set_client_secret(client.secret());
    map.set_arena_id(arena_of(client));
    const UniqueFd socket = *ConnectUnix(path, SOCK_SEQPACKET, absl::Seconds(20));
    const UniqueFd silent(::socket(AF_UNIX, SOCK_DGRAM, 0));
    for (absl::string_view bytes : absl::StrSplit(input, kSeparator, absl::SkipEmpty())) {
      const int fd = bytes.size() > 1 && absl::ConsumePrefix(&bytes, "F") ? silent.get() : -1;
      const std::string packet = bytes == "S"   ? attach.SerializeAsString()
                                 : bytes == "A" ? map.SerializeAsString()
                                                : std::string(bytes);
      Expect(SendPacket(socket.get(), packet, fd).ok(), "the socket stays open");
      const absl::StatusOr<Packet> answer = ReceivePacket(socket.get());
      v1::DescriptorResponse response;
      Expect(answer.ok() && response.ParseFromString(answer->bytes), "each packet is answered");
      v1::DescriptorRequest sent;
      Expect(!answer->fd.valid() || (sent.ParseFromString(packet.substr(0, 4096)) &&
                                     sent.arena_id() == map.arena_id()),
             "it hands out only the client's own memory");
      accepted &= response.error().code() == 0;
    }
    cluster[0].loop().Stop();
    descriptors.reset();
  }
  return accepted;
}

// NOLINTEND(bugprone-suspicious-missing-comma)

}  // namespace

std::vector<Target> DaemonTargets() {
  return {
      {"requests", Requests, RequestSeeds()},
      {"peers", Peers, PeerSeeds()},
      {"descriptors", Descriptors, {absl::StrCat("FS", kSeparator, "A", kSeparator, "FA"), "S"}}};
}

}  // namespace ferry::fuzz
