#include "server/rpc/daemon_keys.h"

#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <memory>

#include "core/status.h"
#include "core/text.h"

namespace ferry::server {
namespace {

using Certificate = std::shared_ptr<X509>;

std::shared_ptr<BIO> ReaderOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

// Returns the chain's first certificate.
absl::StatusOr<Certificate> ParseChain(const std::string& flag, const std::string& path,
                                       const std::string& text) {
  const auto reader = ReaderOf(text);
  const Certificate first(PEM_read_bio_X509(reader.get(), nullptr, nullptr, nullptr), X509_free);
  if (first != nullptr) return first;
  return InvalidArgument("%s: %s is damaged; check it with `openssl x509`", flag, Quote(path));
}

}  // namespace

absl::StatusOr<TlsKeys> LoadKeys(const TlsFiles& files, const std::string& prefix) {
  FERRY_ASSIGN_OR_RETURN(TlsKeys keys, TlsKeys::Read(files, prefix));
  const std::string flag = "--" + prefix;
  if (!keys.ca.empty()) FERRY_RETURN_IF_ERROR(ParseChain(flag + "ca", files.ca, keys.ca).status());
  if (keys.cert.empty()) return keys;
  FERRY_ASSIGN_OR_RETURN(const Certificate own, ParseChain(flag + "cert", files.cert, keys.cert));
  if (X509_cmp_current_time(X509_get0_notAfter(own.get())) < 0) {
    return InvalidArgument("%scert: %s has expired; renew it", flag, Quote(files.cert));
  }
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(ReaderOf(keys.key).get(), nullptr, nullptr, nullptr), EVP_PKEY_free);
  if (key == nullptr || X509_check_private_key(own.get(), key.get()) != 1) {
    return InvalidArgument("%skey: %s is not the key of %s; give the one that is", flag,
                           Quote(files.key), Quote(files.cert));
  }
  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  if (SSL_CTX_use_certificate(context.get(), own.get()) != 1) {
    return InvalidArgument("%scert: %s is too weak for OpenSSL; make one with a longer key", flag,
                           Quote(files.cert));
  }
  return keys;
}

}  // namespace ferry::server
