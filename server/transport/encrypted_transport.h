#pragma once

#include <memory>
#include <vector>

#include "server/transport/record_cipher.h"
#include "server/transport/transport.h"

namespace ferry::server {

// For one link. The sender makes each key, and passes it to the receiver over TLS.
struct LinkKeys {
  RecordCipher::Key to_send = {};
  RecordCipher::Key to_receive = {};
};

// Encrypts and authenticates all that crosses `links`. `keys` are by node. A message that was
// changed, replayed, reordered or cut short fails its Transfer() with DataLoss, and closes the
// links.
//
// A large Transfer() runs in *rounds*, each with about one record for each peer, so that the cipher
// works beside the network and in bounded memory. A round waits for all its peers. So a send must
// not be needed for a receive of the same call to end, as is the rule within a collective's step.
std::shared_ptr<Transport> Encrypted(std::shared_ptr<Transport> links,
                                     const std::vector<LinkKeys>& keys);

}  // namespace ferry::server
