#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"

namespace ferry::server {

// AES-128-GCM for the bytes of one link, in one direction. A *record* is a header with the nonce
// and the size, then the ciphertext, then GCM's authentication tag. Any thread may use it.
class RecordCipher {
 public:
  using Key = std::array<unsigned char, 16>;
  static constexpr int64_t kOverheadBytes = 32;

  // Where a record belongs. It is authenticated and not sent, so a record opens nowhere else.
  struct Place {
    uint64_t tag = 0;
    uint64_t position = 0;     // Among the link's records.
    int64_t message_size = 0;  // Of the message that the record is a part of, if both ends know it.
  };

  static Key NewKey();
  explicit RecordCipher(const Key& key) : key_(key) {}

  // Writes `bytes.size()` + kOverheadBytes to `record`. Never use a nonce twice with one key.
  void Seal(uint64_t nonce, const Place& place, absl::Span<const std::byte> bytes,
            std::byte* record) const;

  // Decrypts to the front of `room`. If the record is not authentic or does not fit, returns false
  // and leaves none of its bytes there.
  bool Open(const Place& place, const std::byte* record, absl::Span<std::byte> room) const;

 private:
  Key key_;
};

}  // namespace ferry::server
