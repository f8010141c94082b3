#include "core/os/token_keys.h"

#include <openssl/core_names.h>
#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/param_build.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <array>
#include <map>
#include <memory>

#include "absl/strings/str_cat.h"
#include "core/mutex.h"
#include "core/os/secret.h"
#include "core/status.h"

namespace ferry {
namespace {

using Key = std::shared_ptr<EVP_PKEY>;
using Certificate = std::shared_ptr<X509>;

// Clients and daemons of different releases must agree on all of these. The cost is one of OWASP's
// settings for scrypt: 32 MiB, three times over.
constexpr absl::string_view kSalt = "tensorferry token authority 1";
constexpr uint64_t kCost = 1 << 15, kBlockSize = 8, kParallelism = 3, kMostMemory = 64 << 20;
constexpr char kAuthorityName[] = "Tensorferry token authority";

template <typename T>
std::shared_ptr<T> Own(T* object, void (*free)(T*)) {
  return {object, free};
}

const unsigned char* BytesOf(const char* text) {
  return reinterpret_cast<const unsigned char*>(text);
}

absl::Status OpenSslError() {
  return absl::UnavailableError(absl::StrCat("OpenSSL cannot derive keys from the token (",
                                             ERR_error_string(ERR_get_error(), nullptr),
                                             "); give the --tls_ flags"));
}

// A P-256 key, from 64 bits more than the group's order has, as in FIPS 186-5, A.2.1. Not Ed25519,
// which gRPC's own builds for Python do not accept.
absl::StatusOr<Key> DeriveKey(const std::string& token) {
  std::array<unsigned char, 40> seed;
  std::array<unsigned char, 65> public_key;
  const auto group = Own(EC_GROUP_new_by_curve_name(NID_X9_62_prime256v1), EC_GROUP_free);
  if (group == nullptr) return OpenSslError();
  const auto scratch = Own(BN_CTX_new(), BN_CTX_free);
  const auto secret = Own(BN_secure_new(), BN_clear_free);
  const auto bound = Own(BN_dup(EC_GROUP_get0_order(group.get())), BN_free);
  const auto point = Own(EC_POINT_new(group.get()), EC_POINT_free);
  const auto builder = Own(OSSL_PARAM_BLD_new(), OSSL_PARAM_BLD_free);
  const bool is_derived =
      EVP_PBE_scrypt(token.data(), token.size(), BytesOf(kSalt.data()), kSalt.size(), kCost,
                     kBlockSize, kParallelism, kMostMemory, seed.data(), seed.size()) &&
      BN_bin2bn(seed.data(), seed.size(), secret.get()) && BN_sub_word(bound.get(), 1) &&
      BN_nnmod(secret.get(), secret.get(), bound.get(), scratch.get()) &&
      BN_add_word(secret.get(), 1) &&
      EC_POINT_mul(group.get(), point.get(), secret.get(), nullptr, nullptr, scratch.get()) &&
      EC_POINT_point2oct(group.get(), point.get(), POINT_CONVERSION_UNCOMPRESSED, public_key.data(),
                         public_key.size(), scratch.get()) &&
      OSSL_PARAM_BLD_push_utf8_string(builder.get(), OSSL_PKEY_PARAM_GROUP_NAME, "P-256", 0) &&
      OSSL_PARAM_BLD_push_BN(builder.get(), OSSL_PKEY_PARAM_PRIV_KEY, secret.get()) &&
      OSSL_PARAM_BLD_push_octet_string(builder.get(), OSSL_PKEY_PARAM_PUB_KEY, public_key.data(),
                                       public_key.size());
  const auto params = Own(OSSL_PARAM_BLD_to_param(builder.get()), OSSL_PARAM_free);
  const auto context = Own(EVP_PKEY_CTX_new_from_name(nullptr, "EC", nullptr), EVP_PKEY_CTX_free);
  EVP_PKEY* key = nullptr;
  if (!is_derived || EVP_PKEY_fromdata_init(context.get()) != 1 ||
      EVP_PKEY_fromdata(context.get(), &key, EVP_PKEY_KEYPAIR, params.get()) != 1) {
    return OpenSslError();
  }
  return Own(key, EVP_PKEY_free);
}

struct Party {
  Key key;
  Certificate certificate;
};

// With no `issuer`, it signs itself. It never expires, so that a wrong clock cannot split a
// cluster.
absl::StatusOr<Party> Certify(Key key, const char* name, const Party* issuer,
                              const std::map<int, std::string>& extensions) {
  const Party party = {std::move(key), Own(X509_new(), X509_free)};
  X509* const certificate = party.certificate.get();
  if (issuer == nullptr) issuer = &party;
  bool is_made =
      party.key != nullptr && X509_set_version(certificate, X509_VERSION_3) &&
      ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate),
                              issuer == &party ? 1 : RandomId()) &&
      ASN1_TIME_set_string_X509(X509_getm_notBefore(certificate), "19700101000000Z") &&
      ASN1_TIME_set_string_X509(X509_getm_notAfter(certificate), "99991231235959Z") &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                 BytesOf(name), -1, -1, 0) &&
      X509_set_issuer_name(certificate, X509_get_subject_name(issuer->certificate.get())) &&
      X509_set_pubkey(certificate, party.key.get());
  X509V3_CTX context = {};
  X509V3_set_ctx(&context, issuer->certificate.get(), certificate, nullptr, nullptr, 0);
  for (const auto& [id, value] : extensions) {
    const auto extension =
        Own(X509V3_EXT_conf_nid(nullptr, &context, id, value.c_str()), X509_EXTENSION_free);
    is_made = is_made && extension != nullptr && X509_add_ext(certificate, extension.get(), -1);
  }
  if (is_made && X509_sign(certificate, issuer->key.get(), EVP_sha256()) > 0) return party;
  return OpenSslError();
}

absl::StatusOr<Party> AuthorityOf(const std::string& token) {
  struct Cache {
    Mutex mutex;
    std::map<std::string, Party> by_token ABSL_GUARDED_BY(mutex);
  };
  static Cache& cache = *new Cache();
  const MutexLock lock(cache.mutex);
  if (cache.by_token.contains(token)) return cache.by_token.at(token);
  FERRY_ASSIGN_OR_RETURN(const Key key, DeriveKey(token));
  FERRY_ASSIGN_OR_RETURN(const Party authority,
                         Certify(key, kAuthorityName, nullptr,
                                 {{NID_basic_constraints, "critical,CA:TRUE"},
                                  {NID_key_usage, "critical,keyCertSign"},
                                  {NID_subject_key_identifier, "hash"}}));
  return cache.by_token[token] = authority;
}

template <typename Write>
absl::StatusOr<std::string> Pem(Write write) {
  const auto text = Own(BIO_new(BIO_s_mem()), BIO_free_all);
  if (write(text.get()) != 1) return OpenSslError();
  char* data = nullptr;
  const size_t size = BIO_get_mem_data(text.get(), &data);
  return std::string(data, size);
}

absl::StatusOr<std::string> PemOf(const Certificate& certificate) {
  return Pem([&](BIO* out) { return PEM_write_bio_X509(out, certificate.get()); });
}

}  // namespace

absl::StatusOr<std::string> AuthorityOfToken(const std::string& token) {
  FERRY_ASSIGN_OR_RETURN(const Party authority, AuthorityOf(token));
  return PemOf(authority.certificate);
}

absl::StatusOr<TlsKeys> DaemonKeysOfToken(const std::string& token,
                                          const std::vector<std::string>& hosts) {
  FERRY_ASSIGN_OR_RETURN(const Party authority, AuthorityOf(token));
  std::string names = absl::StrCat("DNS:", kDaemonTlsName);
  for (const std::string& host : hosts) {
    const bool is_ip = Own(a2i_IPADDRESS(host.c_str()), ASN1_OCTET_STRING_free) != nullptr;
    absl::StrAppend(&names, is_ip ? ",IP:" : ",DNS:", host);
  }
  FERRY_ASSIGN_OR_RETURN(
      const Party daemon,
      Certify(Own(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"), EVP_PKEY_free),
              kDaemonTlsName, &authority,
              {{NID_subject_alt_name, names},
               {NID_ext_key_usage, "serverAuth"},
               {NID_authority_key_identifier, "keyid"}}));
  TlsKeys keys;
  FERRY_ASSIGN_OR_RETURN(keys.cert, PemOf(daemon.certificate));
  FERRY_ASSIGN_OR_RETURN(keys.key, Pem([&](BIO* out) {
                           return PEM_write_bio_PrivateKey(out, daemon.key.get(), nullptr, nullptr,
                                                           0, nullptr, nullptr);
                         }));
  return keys;
}

}  // namespace ferry
