#include "server/weights/disk/shard_file.h"

#include <set>

#include "core/text.h"
#include "kernels/checksum/checksum.h"
#include "model/safetensors.h"

namespace ferry::server {
namespace {

constexpr int64_t kPieceBytes = kMiB;  // Part of the file format: the checksum depends on it.

// The tensors of a file, in the layout's order.
struct Contents {
  std::vector<TensorSpec> tensors;
  std::vector<int64_t> in_shard;
  std::vector<int64_t> in_file;
};

Contents ContentsOf(const ShardLayout& layout, bool raw) {
  if (raw) return {{{"bytes", DType::kUInt8, {layout.size_bytes}}}, {0}};
  Contents contents;
  std::set<std::pair<int64_t, int64_t>> seen;
  for (size_t i = 0; const TensorSpec& buffer : layout.rank().buffers) {
    const int64_t offset = layout.offsets[i++];
    if (buffer.bytes() > 0 && !seen.emplace(offset, buffer.bytes()).second) continue;
    contents.tensors.push_back(buffer);
    contents.in_shard.push_back(offset);
  }
  return contents;
}

// Names must be unique, and overlapping buffers, each written in full, could fill the disk.
bool SuitsSafetensors(const Contents& contents, int64_t shard_bytes) {
  std::set<absl::string_view> names = {"__metadata__"};
  for (const TensorSpec& tensor : contents.tensors) {
    shard_bytes -= tensor.bytes();
    if (shard_bytes < 0 || !names.insert(tensor.name).second) return false;
  }
  return true;
}

// Calls `move(offset in the shard, offset in the file, size)` for each piece; `move` returns the
// piece's address in memory. Returns the checksum of all pieces.
absl::StatusOr<uint64_t> ForEachPiece(
    const Contents& contents, const std::stop_token& stop,
    absl::FunctionRef<absl::StatusOr<const std::byte*>(int64_t, int64_t, int64_t)> move) {
  uint64_t checksum = 0;
  for (size_t i = 0; i < contents.tensors.size(); ++i) {
    const int64_t total = contents.tensors[i].bytes();
    for (int64_t done = 0; done < total; done += kPieceBytes) {
      if (stop.stop_requested()) return StoppedWaitingError();
      const int64_t size = std::min(kPieceBytes, total - done);
      FERRY_ASSIGN_OR_RETURN(const std::byte* const bytes,
                             move(contents.in_shard[i] + done, contents.in_file[i] + done, size));
      checksum = Checksum(bytes, size, checksum);
    }
  }
  return checksum;
}

absl::StatusOr<Contents> Locate(const std::string& path, const ShardLayout& layout, bool raw) {
  FERRY_ASSIGN_OR_RETURN(const SafetensorsFileInfo info, InspectSafetensors(path));
  absl::flat_hash_map<absl::string_view, const StoredTensor*> stored;
  for (const StoredTensor& tensor : info.tensors) stored[tensor.name] = &tensor;
  Contents contents = ContentsOf(layout, raw);
  for (const TensorSpec& tensor : contents.tensors) {
    const StoredTensor* const found = stored[tensor.name];
    if (found == nullptr || static_cast<const TensorSpec&>(*found) != tensor) {
      return absl::DataLossError(absl::StrFormat(
          "%s lacks the tensor %s, or has another in its place", Quote(path), Quote(tensor.name)));
    }
    contents.in_file.push_back(found->offset);
  }
  return contents;
}

}  // namespace

absl::StatusOr<v1::StoredVersion::Files> WriteShardFile(const std::string& path,
                                                        const HeldShard& shard,
                                                        const std::stop_token& stop) {
  const Metadata metadata = {{"format", "pt"}};
  v1::StoredVersion::Files entry;
  Contents contents = ContentsOf(*shard.layout, /*raw=*/false);
  absl::StatusOr<SafetensorsHeader> header = absl::InvalidArgumentError("");
  if (SuitsSafetensors(contents, shard.layout->size_bytes)) {
    header = MakeSafetensorsHeader(contents.tensors, metadata);
  }
  if (!header.ok()) {
    entry.set_raw(true);
    contents = ContentsOf(*shard.layout, /*raw=*/true);
    FERRY_ASSIGN_OR_RETURN(header, MakeSafetensorsHeader(contents.tensors, metadata));
  }
  contents.in_file = header->offsets;

  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(path, File::Mode::kCreate));
  FERRY_RETURN_IF_ERROR(file.Write(0, header->bytes.data(), std::ssize(header->bytes)));
  const auto write = [&](int64_t from, int64_t to,
                         int64_t size) -> absl::StatusOr<const std::byte*> {
    FERRY_RETURN_IF_ERROR(file.Write(to, &shard.bytes()[from], size));
    return &shard.bytes()[from];
  };
  FERRY_ASSIGN_OR_RETURN(const uint64_t checksum, ForEachPiece(contents, stop, write));
  entry.set_checksum(checksum);

  std::vector<uint64_t> now(shard.checksums.size());
  ChecksumStretches(shard.bytes(), now.data());
  if (now == shard.checksums) return entry;
  return absl::DataLossError(
      "a shard has changed since it was published; check this node's memory");
}

absl::Status InspectShardFile(const std::string& path, const ShardLayout& layout,
                              const v1::StoredVersion::Files& entry) {
  return Locate(path, layout, entry.raw()).status();
}

absl::Status ReadShardFile(const std::string& path, const ShardLayout& layout,
                           const v1::StoredVersion::Files& entry, std::byte* shard,
                           const std::stop_token& stop) {
  FERRY_ASSIGN_OR_RETURN(const Contents contents, Locate(path, layout, entry.raw()));
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(path));
  std::vector<std::byte> scratch(shard == nullptr ? kPieceBytes : 0);
  const auto read = [&](int64_t to, int64_t from,
                        int64_t size) -> absl::StatusOr<const std::byte*> {
    std::byte* const bytes = shard == nullptr ? scratch.data() : shard + to;
    FERRY_RETURN_IF_ERROR(file.Read(from, bytes, size));
    return bytes;
  };
  FERRY_ASSIGN_OR_RETURN(const uint64_t checksum, ForEachPiece(contents, stop, read));
  if (checksum == entry.checksum()) return absl::OkStatus();
  return absl::DataLossError(Quote(path) + " does not have the bytes that were written");
}

}  // namespace ferry::server
