#include "server/rpc/parsed_size.h"

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "core/mutex.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/wire_format_lite.h"
#include "proto/peer_weights.pb.h"
#include "proto/tensors.pb.h"

namespace ferry::server {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using Wire = google::protobuf::internal::WireFormatLite;

// A string or an unknown field, with its pointer and the allocator's share.
constexpr int64_t kObjectBytes = 64;

constexpr int kLargeLayoutBytes = 16 << 10;

template <typename Message>
const FieldDescriptor* FieldOf(int number) {
  return Message::descriptor()->FindFieldByNumber(number);
}

// Null if the field holds no message.
const Descriptor* MessageIn(const FieldDescriptor* field) {
  static const auto* const kSerialized =
      new absl::flat_hash_map<const FieldDescriptor*, const Descriptor*>{
          {FieldOf<v1::PublishRequest>(v1::PublishRequest::kPackedLayoutFieldNumber),
           v1::PackedLayout::descriptor()},
          {FieldOf<v1::Want>(v1::Want::kLayoutFieldNumber), v1::Layout::descriptor()},
          {FieldOf<v1::SessionRequest::Measure>(
               v1::SessionRequest::Measure::kReadRequestFieldNumber),
           v1::TileList::descriptor()},
          {FieldOf<v1::SessionRequest::Pull>(v1::SessionRequest::Pull::kReadRequestFieldNumber),
           v1::TileList::descriptor()}};
  const auto serialized = kSerialized->find(field);
  return serialized == kSerialized->end() ? field->message_type() : serialized->second;
}

// A trainer sends the same layout at every step, and counting 20,000 tensors takes 20 ms.
int64_t SizeOfLayout(const std::string& bytes, const Descriptor& type, int64_t limit) {
  constexpr size_t kMostKnown = 256;
  static Mutex mutex;
  static auto* const kKnown ABSL_PT_GUARDED_BY(mutex) = new absl::flat_hash_map<size_t, int64_t>();
  const size_t key = absl::HashOf(bytes, &type, limit);  // Seeded anew in each process.
  if (const MutexLock lock(mutex); kKnown->contains(key)) return kKnown->at(key);
  google::protobuf::io::ArrayInputStream stream(bytes.data(), static_cast<int>(bytes.size()));
  const int64_t size = ParsedSize(stream, type, limit);
  const MutexLock lock(mutex);
  if (kKnown->size() == kMostKnown) kKnown->clear();
  return (*kKnown)[key] = size;
}

class Counter {
 public:
  Counter(google::protobuf::io::ZeroCopyInputStream& bytes, int64_t limit)
      : input_(&bytes), limit_(limit) {}

  // Counts up to the end of a message or a group. A group has no type, and nests without bound.
  void CountMessage(const Descriptor* type, int depth) {
    total_ += type == nullptr ? kObjectBytes : SizeOf(*type);
    while (total_ <= limit_ && depth < 100) {
      const uint32_t tag = input_.ReadTag();
      const Wire::WireType form = Wire::GetTagWireType(tag);
      if (tag == 0 || form == Wire::WIRETYPE_END_GROUP) return;
      const FieldDescriptor* const field =
          type == nullptr ? nullptr : type->FindFieldByNumber(Wire::GetTagFieldNumber(tag));
      if (form == Wire::WIRETYPE_START_GROUP) {
        CountMessage(nullptr, depth + 1);
      } else if (form == Wire::WIRETYPE_LENGTH_DELIMITED) {
        CountDelimited(field, depth);
      } else if (Wire::SkipField(&input_, tag)) {
        total_ += 16;  // As an unknown field, or in an array that has doubled.
      } else {
        return;
      }
    }
  }

  int64_t total() const { return total_; }

 private:
  void CountDelimited(const FieldDescriptor* field, int depth) {
    static const FieldDescriptor* const kWritten =
        FieldOf<v1::WriteRequest>(v1::WriteRequest::kDataFieldNumber);
    int size = 0;
    if (!input_.ReadVarintSizeAsInt(&size)) return;
    const int end = input_.CurrentPosition() + std::min(size, INT32_MAX / 2);
    const Descriptor* const type = field == nullptr ? nullptr : MessageIn(field);
    if (type != nullptr && field->message_type() == nullptr && size >= kLargeLayoutBytes) {
      std::string bytes;
      if (input_.ReadString(&bytes, size)) total_ += SizeOfLayout(bytes, *type, limit_);
    } else if (type != nullptr) {
      const auto outer = input_.PushLimit(size);
      CountMessage(type, depth + 1);
      input_.PopLimit(outer);
    }
    input_.Skip(std::max(0, end - input_.CurrentPosition()));
    const int64_t present = std::min(size, size - (end - input_.CurrentPosition()));
    if (field != nullptr && field->is_packable()) {
      total_ += 16 + present * (field->type() == FieldDescriptor::TYPE_FLOAT ? 1 : 8);
    } else if (field == nullptr || field->message_type() == nullptr) {
      total_ += kObjectBytes + (field == kWritten ? 0 : present);
    }
  }

  int64_t SizeOf(const Descriptor& type) {
    int64_t& size = sizes_[&type];
    if (size > 0) return size;
    size = 48 + 8 * type.oneof_decl_count();
    for (int i = 0; i < type.field_count(); ++i) {
      if (type.field(i)->real_containing_oneof() == nullptr)
        size += type.field(i)->is_repeated() ? 24 : 8;
    }
    return size;
  }

  google::protobuf::io::CodedInputStream input_;
  const int64_t limit_;
  int64_t total_ = 0;
  absl::flat_hash_map<const Descriptor*, int64_t> sizes_;
};

}  // namespace

int64_t ParsedSize(google::protobuf::io::ZeroCopyInputStream& bytes, const Descriptor& type,
                   int64_t limit) {
  Counter counter(bytes, limit);
  counter.CountMessage(&type, 0);
  return counter.total();
}

}  // namespace ferry::server
