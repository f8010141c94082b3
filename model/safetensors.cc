// The format: a little-endian 64-bit length, that many bytes of JSON, and then the data.
#include "model/safetensors.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "absl/strings/match.h"
#include "core/limits.h"
#include "core/text.h"
#include "core/unique_fd.h"
#include "nlohmann/json.hpp"

namespace ferry {
namespace {

using nlohmann::json;
using Bytes = absl::Span<const std::byte>;

absl::StatusOr<DType> ParseDType(const json& name) {
  static const auto* const kDTypes =
      new std::map<std::string, DType>{{"BOOL", DType::kBool},
                                       {"U8", DType::kUInt8},
                                       {"I8", DType::kInt8},
                                       {"U16", DType::kUInt16},
                                       {"I16", DType::kInt16},
                                       {"U32", DType::kUInt32},
                                       {"I32", DType::kInt32},
                                       {"U64", DType::kUInt64},
                                       {"I64", DType::kInt64},
                                       {"F16", DType::kFloat16},
                                       {"BF16", DType::kBFloat16},
                                       {"F32", DType::kFloat32},
                                       {"F64", DType::kFloat64},
                                       {"C64", DType::kComplex64},
                                       {"F8_E4M3", DType::kFloat8E4M3FN},
                                       {"F8_E5M2", DType::kFloat8E5M2},
                                       {"F8_E4M3FNUZ", DType::kFloat8E4M3FNUZ},
                                       {"F8_E5M2FNUZ", DType::kFloat8E5M2FNUZ}};
  if (!name.is_string()) return InvalidArgument("it has no dtype");
  const auto found = kDTypes->find(name.get<std::string>());
  if (found != kDTypes->end()) return found->second;
  return InvalidArgument("its dtype %s is not supported; convert it to one such as BF16",
                         Quote(name.get<std::string>()));
}

absl::StatusOr<std::vector<int64_t>> ParseCounts(const json& list, absl::string_view field) {
  const auto is_count = [](const json& value) {
    return value.is_number_unsigned() && value.get<uint64_t>() <= INT64_MAX;
  };
  if (list.is_array() && std::all_of(list.begin(), list.end(), is_count)) {
    return list.get<std::vector<int64_t>>();
  }
  return InvalidArgument("its %s is not a list of counts", field);
}

absl::StatusOr<NamedTensor> ParseTensor(const std::string& name, json& entry, Bytes data) {
  if (!entry.is_object()) return InvalidArgument("its entry is not an object");
  NamedTensor tensor = {.name = name};
  FERRY_ASSIGN_OR_RETURN(tensor.dtype, ParseDType(entry["dtype"]));
  FERRY_ASSIGN_OR_RETURN(tensor.shape, ParseCounts(entry["shape"], "shape"));
  FERRY_RETURN_IF_ERROR(CheckShape(tensor.shape));
  FERRY_ASSIGN_OR_RETURN(const std::vector<int64_t> offsets,
                         ParseCounts(entry["data_offsets"], "data_offsets"));
  const int64_t size = ElementCount(tensor.shape) * SizeOf(tensor.dtype);
  if (offsets.size() != 2 || offsets[1] - offsets[0] != size) {
    return InvalidArgument("its data_offsets do not span the %d bytes of %s", size,
                           FormatTensor(tensor.dtype, tensor.shape));
  }
  if (offsets[1] > std::ssize(data)) {
    return InvalidArgument("it ends at byte %d of %d; the file is cut short, so fetch it again",
                           offsets[1], data.size());
  }
  tensor.bytes = data.subspan(offsets[0], size);
  return tensor;
}

// What people mistake for a safetensors file.
absl::Status NotSafetensors(absl::string_view start) {
  if (absl::StartsWith(start, "version https://git-lfs")) {
    return InvalidArgument("it is only a Git LFS pointer; run `git lfs pull` to get the weights");
  }
  if (absl::StartsWith(start, "PK\3\4")) {
    return InvalidArgument("it is a zip archive, as torch.save writes; convert it to safetensors");
  }
  return InvalidArgument(
      "it has no whole safetensors header of at most %d bytes; give a complete .safetensors file",
      kMaxHeaderBytes);
}

absl::StatusOr<std::vector<NamedTensor>> Parse(Bytes file) {
  const absl::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  uint64_t header_size = 0;
  if (file.size() < sizeof(header_size)) return NotSafetensors(text);
  std::memcpy(&header_size, file.data(), sizeof(header_size));
  if (header_size > std::min<uint64_t>(kMaxHeaderBytes, file.size() - sizeof(header_size))) {
    return NotSafetensors(text);
  }

  const absl::string_view header_text = text.substr(sizeof(header_size), header_size);
  json header =
      json::parse(header_text.begin(), header_text.end(), nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) {
    return InvalidArgument("its header is not a JSON object; fetch it again");
  }
  header.erase("__metadata__");

  std::vector<NamedTensor> tensors;
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    absl::StatusOr<NamedTensor> tensor =
        ParseTensor(entry.key(), *entry, file.subspan(sizeof(header_size) + header_size));
    FERRY_RETURN_IF_ERROR(Annotate(tensor.status(), "tensor " + Quote(entry.key())));
    tensors.push_back(*std::move(tensor));
  }
  std::ranges::stable_sort(tensors, {}, [](const NamedTensor& tensor) {
    return std::pair(tensor.bytes.begin(), tensor.bytes.end());
  });
  const auto clash = std::ranges::adjacent_find(
      tensors,
      [](const NamedTensor& a, const NamedTensor& b) { return a.bytes.end() > b.bytes.begin(); });
  if (clash != tensors.end()) {
    return InvalidArgument("the tensors %s and %s overlap; save it again", Quote(clash[0].name),
                           Quote(clash[1].name));
  }
  return tensors;
}

absl::StatusOr<Checkpoint> MapAndParse(const std::string& path) {
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info = {};
  if (!fd.valid() || fstat(fd.get(), &info) != 0) return ErrnoError("cannot open it");
  if (!S_ISREG(info.st_mode)) {
    return InvalidArgument("it is not a file; give one .safetensors file");
  }
  const auto size = static_cast<size_t>(info.st_size);
  if (size == 0) return NotSafetensors("");
  void* base = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fd.get(), 0);
  if (base == MAP_FAILED) return ErrnoError("cannot map it");

  Checkpoint checkpoint = {
      .memory = std::shared_ptr<void>(base, [size](void* mapped) { munmap(mapped, size); })};
  FERRY_ASSIGN_OR_RETURN(checkpoint.tensors, Parse({static_cast<const std::byte*>(base), size}));
  return checkpoint;
}

}  // namespace

absl::StatusOr<Checkpoint> ReadSafetensors(const std::string& path) {
  absl::StatusOr<Checkpoint> checkpoint = MapAndParse(path);
  FERRY_RETURN_IF_ERROR(Annotate(checkpoint.status(), Quote(path)));
  return checkpoint;
}

}  // namespace ferry
