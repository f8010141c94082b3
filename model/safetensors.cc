// The format: a little-endian 64-bit length, that many bytes of JSON, and then the data.
#include "model/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/limits.h"
#include "core/text.h"
#include "nlohmann/json.hpp"

namespace ferry {
namespace {

using nlohmann::json;

constexpr int64_t kLengthBytes = sizeof(uint64_t);

struct DTypeName {
  DType dtype;
  std::string_view name;
};

// In the order in which tensors are written: the widest first, so that each is aligned.
constexpr auto kDTypes = std::to_array<DTypeName>({{DType::kUInt64, "U64"},
                                                   {DType::kInt64, "I64"},
                                                   {DType::kFloat64, "F64"},
                                                   {DType::kComplex64, "C64"},
                                                   {DType::kFloat32, "F32"},
                                                   {DType::kUInt32, "U32"},
                                                   {DType::kInt32, "I32"},
                                                   {DType::kBFloat16, "BF16"},
                                                   {DType::kFloat16, "F16"},
                                                   {DType::kUInt16, "U16"},
                                                   {DType::kInt16, "I16"},
                                                   {DType::kFloat8E5M2FNUZ, "F8_E5M2FNUZ"},
                                                   {DType::kFloat8E4M3FNUZ, "F8_E4M3FNUZ"},
                                                   {DType::kFloat8E8M0FNU, "F8_E8M0"},
                                                   {DType::kFloat8E4M3FN, "F8_E4M3"},
                                                   {DType::kFloat8E5M2, "F8_E5M2"},
                                                   {DType::kInt8, "I8"},
                                                   {DType::kUInt8, "U8"},
                                                   {DType::kFloat4E2M1FNX2, "F4"},
                                                   {DType::kBool, "BOOL"}});

absl::StatusOr<DType> ParseDType(const json& name) {
  if (!name.is_string()) return InvalidArgument("it has no dtype");
  const auto* found = std::ranges::find(kDTypes, name.get<std::string>(), &DTypeName::name);
  if (found != kDTypes.end()) return found->dtype;
  std::vector<std::string> known;
  for (const DTypeName& entry : kDTypes) known.emplace_back(entry.name);
  return InvalidArgument("its dtype %s is not supported; store its bytes as U8, or use one of %s",
                         Quote(name.get<std::string>()), absl::StrJoin(known, ", "));
}

// A file's shape counts F4 values, while a TensorSpec's counts bytes of two values each.
absl::StatusOr<Shape> ShapeInMemory(DType dtype, Shape shape) {
  if (dtype != DType::kFloat4E2M1FNX2) return shape;
  if (shape.empty() || shape.back() % 2 != 0) {
    return InvalidArgument(
        "it is F4 with the shape %s, whose rows are not whole bytes; pad its last axis to an even "
        "size",
        FormatShape(shape));
  }
  shape.back() /= 2;
  return shape;
}

absl::StatusOr<Shape> ShapeInFile(const TensorSpec& tensor) {
  Shape shape = tensor.shape;
  if (tensor.dtype != DType::kFloat4E2M1FNX2) return shape;
  if (shape.empty()) {
    return InvalidArgument("safetensors cannot hold %s, which is %s with no axis; give it one",
                           Quote(tensor.name), NameOf(tensor.dtype));
  }
  shape.back() *= 2;
  return shape;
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

// `data` is the part of the file after the header.
absl::StatusOr<StoredTensor> ParseTensor(const std::string& name, json& entry, Interval data) {
  if (!entry.is_object()) return InvalidArgument("its entry is not an object");
  StoredTensor tensor = {{.name = name}};
  FERRY_ASSIGN_OR_RETURN(tensor.dtype, ParseDType(entry["dtype"]));
  FERRY_ASSIGN_OR_RETURN(const Shape in_file, ParseCounts(entry["shape"], "shape"));
  FERRY_ASSIGN_OR_RETURN(tensor.shape, ShapeInMemory(tensor.dtype, in_file));
  FERRY_RETURN_IF_ERROR(CheckShape(tensor.shape));
  FERRY_ASSIGN_OR_RETURN(const std::vector<int64_t> offsets,
                         ParseCounts(entry["data_offsets"], "data_offsets"));
  if (offsets.size() != 2 || offsets[1] - offsets[0] != tensor.bytes()) {
    return InvalidArgument("its data_offsets do not span the %d bytes of %s", tensor.bytes(),
                           FormatTensor(tensor.dtype, tensor.shape));
  }
  if (offsets[1] > data.end - data.start) {
    return InvalidArgument("it ends at byte %d of %d; the file is cut short, so fetch it again",
                           offsets[1], data.end - data.start);
  }
  tensor.offset = data.start + offsets[0];
  return tensor;
}

// Requires tensors in the order of their bytes.
absl::Status CheckTiling(const std::vector<StoredTensor>& tensors, Interval data) {
  const auto clash = std::ranges::adjacent_find(
      tensors, [](const auto& a, const auto& b) { return a.offset + a.bytes() > b.offset; });
  if (clash != tensors.end()) {
    return InvalidArgument("the tensors %s and %s overlap; save it again", Quote(clash[0].name),
                           Quote(clash[1].name));
  }
  int64_t spare = data.end - data.start;
  for (const StoredTensor& tensor : tensors) spare -= tensor.bytes();
  if (spare == 0) return absl::OkStatus();
  return InvalidArgument("%d of its bytes belong to no tensor; fetch or save it again", spare);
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

absl::StatusOr<std::string> ReadHeader(const File& file) {
  std::string text(std::min<int64_t>(file.size(), 64), '\0');
  FERRY_RETURN_IF_ERROR(file.Read(0, text.data(), std::ssize(text)));
  if (file.size() < kLengthBytes) return NotSafetensors(text);
  uint64_t length = 0;
  std::memcpy(&length, text.data(), kLengthBytes);
  if (length > std::min<uint64_t>(kMaxHeaderBytes, file.size() - kLengthBytes)) {
    return NotSafetensors(text);
  }
  text.resize(length);
  FERRY_RETURN_IF_ERROR(file.Read(kLengthBytes, text.data(), std::ssize(text)));
  return text;
}

absl::Status Parse(const File& file, SafetensorsFileInfo& info) {
  FERRY_ASSIGN_OR_RETURN(const std::string text, ReadHeader(file));
  json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) {
    return InvalidArgument("its header is not a JSON object; fetch it again");
  }
  for (const auto& [key, value] : header["__metadata__"].items()) {
    if (value.is_string()) info.metadata[key] = value.get<std::string>();
  }
  header.erase("__metadata__");

  const Interval data = {kLengthBytes + std::ssize(text), file.size()};
  for (auto entry = header.begin(); entry != header.end(); ++entry) {
    absl::StatusOr<StoredTensor> tensor = ParseTensor(entry.key(), *entry, data);
    FERRY_RETURN_IF_ERROR(Annotate(tensor.status(), "tensor " + Quote(entry.key())));
    info.tensors.push_back(*std::move(tensor));
  }
  std::ranges::stable_sort(info.tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.offset, tensor.bytes());
  });
  return CheckTiling(info.tensors, data);
}

}  // namespace

absl::StatusOr<File> SafetensorsFileInfo::Reopen() const {
  FERRY_ASSIGN_OR_RETURN(File file, File::Open(path));
  if (file.size() == size && file.modified_ns() == modified_ns) return file;
  return absl::DataLossError(Quote(path) + " has changed while it was being read; try again");
}

absl::StatusOr<SafetensorsFileInfo> InspectSafetensors(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(path));
  SafetensorsFileInfo info = {.path = path, .size = file.size(), .modified_ns = file.modified_ns()};
  FERRY_RETURN_IF_ERROR(Annotate(Parse(file, info), Quote(path)));
  return info;
}

absl::StatusOr<SafetensorsHeader> MakeSafetensorsHeader(const std::vector<TensorSpec>& tensors,
                                                        const Metadata& metadata) {
  const auto entry_of = [&](size_t i) {
    return std::ranges::find(kDTypes, tensors[i].dtype, &DTypeName::dtype);
  };
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) {
    return std::pair(entry_of(i), std::string_view(tensors[i].name));
  });

  std::string text = R"({"__metadata__":)" + json(metadata).dump();
  SafetensorsHeader header = {.offsets = std::vector<int64_t>(tensors.size())};
  for (int64_t offset = 0; const size_t i : order) {
    const TensorSpec& tensor = tensors[i];
    FERRY_RETURN_IF_ERROR(CheckName("tensor's name", tensor.name));
    if (entry_of(i) == kDTypes.end()) {
      return InvalidArgument("safetensors cannot hold %s, which is %s; cast it", Quote(tensor.name),
                             NameOf(tensor.dtype));
    }
    FERRY_ASSIGN_OR_RETURN(const Shape shape, ShapeInFile(tensor));
    header.offsets[i] = offset;
    offset += tensor.bytes();
    absl::StrAppendFormat(&text, R"(,%s:{"dtype":"%s","shape":%s,"data_offsets":[%d,%d]})",
                          json(tensor.name).dump(), std::string(entry_of(i)->name),
                          FormatShape(shape), header.offsets[i], offset);
  }
  text += '}';
  text.append(-text.size() % kLengthBytes, ' ');
  const uint64_t length = text.size();
  if (length > kMaxHeaderBytes) {
    return InvalidArgument("the header of %d tensors is past the limit of %d bytes; use more files",
                           tensors.size(), kMaxHeaderBytes);
  }
  header.bytes = std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
  for (int64_t& offset : header.offsets) offset += std::ssize(header.bytes);
  return header;
}

absl::StatusOr<Checkpoint> ReadSafetensors(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const SafetensorsFileInfo info, InspectSafetensors(path));
  FERRY_ASSIGN_OR_RETURN(const File file, info.Reopen());
  FERRY_ASSIGN_OR_RETURN(const auto bytes, file.Map(0, file.size(), /*populate=*/false));
  Checkpoint checkpoint = {.memory = bytes};
  for (const StoredTensor& tensor : info.tensors) {
    checkpoint.tensors.push_back({tensor.name, tensor.dtype, tensor.shape,
                                  absl::MakeSpan(bytes.get() + tensor.offset, tensor.bytes())});
  }
  return checkpoint;
}

}  // namespace ferry
