#include "server/transport/record_cipher.h"

#include <openssl/evp.h>
#include <openssl/rand.h>

#include <cstring>
#include <memory>
#include <stdexcept>

namespace ferry::server {
namespace {

// Its first 12 bytes are GCM's nonce, so a changed size fails as a changed nonce does.
struct Header {
  uint64_t nonce;
  uint64_t size;
};
constexpr int kTagBytes = 16;
static_assert(sizeof(Header) + kTagBytes == RecordCipher::kOverheadBytes);

const unsigned char* In(const void* data) { return static_cast<const unsigned char*>(data); }
unsigned char* Out(void* data) { return static_cast<unsigned char*>(data); }

// OpenSSL fails here only without memory or without AES, and going on would send plain text.
void Require(int result) {
  if (result != 1) throw std::runtime_error("OpenSSL cannot run AES-GCM");
}

// Transforms `header.size` bytes. The result is valid until this thread's next call.
EVP_CIPHER_CTX* Run(bool encrypts, const RecordCipher::Key& key, const Header& header,
                    const RecordCipher::Place& place, const std::byte* in, std::byte* out) {
  static const EVP_CIPHER* const cipher = EVP_CIPHER_fetch(nullptr, "AES-128-GCM", nullptr);
  thread_local const std::shared_ptr<EVP_CIPHER_CTX> owner(EVP_CIPHER_CTX_new(),
                                                           EVP_CIPHER_CTX_free);
  EVP_CIPHER_CTX* const context = owner.get();
  int size = 0;
  Require(EVP_CipherInit_ex2(context, cipher, key.data(), In(&header), encrypts, nullptr));
  Require(EVP_CipherUpdate(context, nullptr, &size, In(&place), sizeof(place)));
  if (header.size > 0) {
    Require(EVP_CipherUpdate(context, Out(out), &size, In(in), static_cast<int>(header.size)));
  }
  return context;
}

}  // namespace

RecordCipher::Key RecordCipher::NewKey() {
  Key key;
  Require(RAND_priv_bytes(key.data(), key.size()));
  return key;
}

void RecordCipher::Seal(uint64_t nonce, const Place& place, absl::Span<const std::byte> bytes,
                        std::byte* record) const {
  const Header header = {nonce, bytes.size()};
  std::memcpy(record, &header, sizeof(header));
  std::byte* const body = record + sizeof(header);
  EVP_CIPHER_CTX* const context = Run(/*encrypts=*/true, key_, header, place, bytes.data(), body);
  int size = 0;
  Require(EVP_CipherFinal_ex(context, nullptr, &size));
  Require(EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, kTagBytes, body + bytes.size()));
}

bool RecordCipher::Open(const Place& place, const std::byte* record,
                        absl::Span<std::byte> room) const {
  Header header;
  std::memcpy(&header, record, sizeof(header));
  if (header.size > room.size()) return false;
  const std::byte* const body = record + sizeof(header);
  EVP_CIPHER_CTX* const context = Run(/*encrypts=*/false, key_, header, place, body, room.data());
  Require(EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, kTagBytes,
                              const_cast<std::byte*>(body + header.size)));
  if (int size = 0; EVP_CipherFinal_ex(context, nullptr, &size) == 1) return true;
  std::fill_n(room.data(), header.size, std::byte{0});
  return false;
}

}  // namespace ferry::server
