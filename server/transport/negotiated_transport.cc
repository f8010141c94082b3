#include "server/transport/negotiated_transport.h"

#include <algorithm>

#include "core/mutex.h"
#include "proto/peer.pb.h"
#include "server/transport/encrypted_transport.h"

namespace ferry::server {
namespace {

class NegotiatedTransport : public Transport {
 public:
  NegotiatedTransport(const LinkAbilities& abilities, std::shared_ptr<Transport> gloo,
                      std::shared_ptr<Transport> ucx, int node, int node_count)
      : on_fallback_(abilities.on_fallback),
        node_(node),
        node_count_(node_count),
        wants_encryption_(abilities.encrypts),
        keys_(node_count),
        gloo_(std::move(gloo)),
        ucx_(std::move(ucx)) {
    for (LinkKeys& keys : keys_) keys.to_send = RecordCipher::NewKey();
  }

  std::vector<std::string> Addresses() override {
    const MutexLock lock(mutex_);
    const std::vector<std::string> none(node_count_);
    const auto gloo = gloo_ ? gloo_->Addresses() : none, ucx = ucx_ ? ucx_->Addresses() : none;
    std::vector<std::string> offers;
    for (int node = 0; node < node_count_; ++node) {
      v1::LinkOffer offer;
      offer.set_gloo_address(gloo[node]);
      offer.set_ucx_address(ucx[node]);
      offer.set_wants_encryption(wants_encryption_);
      offer.set_key(keys_[node].to_send.data(), sizeof(RecordCipher::Key));
      offers.push_back(offer.SerializeAsString());
    }
    return offers;
  }

  absl::Status Connect(const std::vector<std::string>& offers) override {
    std::vector<std::string> gloo(node_count_), ucx(node_count_);
    bool all_have_gloo = true, all_have_ucx = true, encrypts = wants_encryption_;
    for (int node = 0; node < node_count_; ++node) {
      if (node == node_) continue;
      v1::LinkOffer offer;
      if (!offer.ParseFromString(offers[node]) || offer.key().size() != sizeof(RecordCipher::Key)) {
        return absl::UnavailableError("a node's address is malformed");
      }
      all_have_gloo &= !(gloo[node] = offer.gloo_address()).empty();
      all_have_ucx &= !(ucx[node] = offer.ucx_address()).empty();
      encrypts |= offer.wants_encryption();
      std::ranges::copy(offer.key(), keys_[node].to_receive.begin());
    }
    MutexLock lock(mutex_);
    const bool takes_ucx = all_have_ucx && ucx_ != nullptr;
    if (!takes_ucx && (!all_have_gloo || gloo_ == nullptr)) {
      return absl::UnavailableError(
          "one daemon has --transport ucx, and another does not use UCX; give all the same");
    }
    const std::shared_ptr<Transport> unused = std::move(takes_ucx ? gloo_ : ucx_);
    chosen_ = takes_ucx ? ucx_ : gloo_;
    lock.unlock();
    if (!takes_ucx && unused != nullptr) on_fallback_();
    if (encrypts) chosen_ = Encrypted(chosen_, keys_);
    return chosen_->Connect(takes_ucx ? ucx : gloo);
  }

  absl::Status TransferWhile(uint64_t tag, absl::Span<const Send> sends,
                             absl::Span<const Receive> receives, absl::Duration timeout,
                             absl::FunctionRef<void()> meanwhile) override {
    if (chosen_ == nullptr) return LinksAbortedError();
    return chosen_->TransferWhile(tag, sends, receives, timeout, meanwhile);
  }

  void Abort() override {
    MutexLock lock(mutex_);
    const std::vector both = {gloo_, ucx_};
    lock.unlock();
    for (const std::shared_ptr<Transport>& links : both) {
      if (links != nullptr) links->Abort();
    }
  }

 private:
  const std::function<void()> on_fallback_;
  const int node_;
  const int node_count_;
  const bool wants_encryption_;
  std::vector<LinkKeys> keys_;  // By node.
  std::shared_ptr<Transport> chosen_;

  Mutex mutex_;
  std::shared_ptr<Transport> gloo_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Transport> ucx_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

TransportFactory NegotiatedTransportFactory(LinkAbilities abilities) {
  return [abilities = std::move(abilities)](
             int node, int node_count) -> absl::StatusOr<std::shared_ptr<Transport>> {
    std::shared_ptr<Transport> gloo, ucx;
    if (abilities.gloo) {
      FERRY_ASSIGN_OR_RETURN(gloo, abilities.gloo(node, node_count));
    }
    if (abilities.ucx) {
      FERRY_ASSIGN_OR_RETURN(ucx, abilities.ucx(node, node_count));
    }
    return std::make_shared<NegotiatedTransport>(abilities, std::move(gloo), std::move(ucx), node,
                                                 node_count);
  };
}

}  // namespace ferry::server
