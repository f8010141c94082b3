#include "server/transport/negotiated_transport.h"

#include "server/transport/memory_transport.h"
#include "server/transport/metered_transport.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

class NegotiatedTransportTest : public testing::Test {
 protected:
  static TransportFactory Counting(std::atomic<int64_t>& bytes) {
    return [&bytes, factory = MemoryTransportFactory()](int node, int node_count) {
      return std::make_shared<MeteredTransport>(Must(factory(node, node_count)),
                                                std::vector(node_count, &bytes));
    };
  }

  // Sends one byte from the first to the second.
  absl::Status SendAByte(LinkAbilities first, LinkAbilities second) {
    first.on_fallback = second.on_fallback = [this] { ++fallback_count_; };
    const auto sender = Must(NegotiatedTransportFactory(first)(0, 2));
    const auto receiver = Must(NegotiatedTransportFactory(second)(1, 2));
    const std::vector offers = {sender->Addresses()[1], receiver->Addresses()[0]};
    FERRY_RETURN_IF_ERROR(sender->Connect(offers));
    FERRY_RETURN_IF_ERROR(receiver->Connect(offers));
    std::byte byte{7};
    FERRY_RETURN_IF_ERROR(sender->Transfer(0, {{1, &byte, 1}}, {}, kNoTimeout));
    return receiver->Transfer(0, {}, {{0, &byte, 1}}, kNoTimeout);
  }

  std::atomic<int64_t> by_gloo_ = 0, by_ucx_ = 0;
  int fallback_count_ = 0;
  const TransportFactory gloo_ = Counting(by_gloo_), ucx_ = Counting(by_ucx_);
};

TEST_F(NegotiatedTransportTest, UcxIsTakenWhereBothHaveIt) {
  EXPECT_OK(SendAByte({gloo_, ucx_}, {gloo_, ucx_}));
  EXPECT_OK(SendAByte({gloo_, ucx_}, {nullptr, ucx_}));
  EXPECT_EQ(by_ucx_, 2);
  EXPECT_EQ(by_gloo_ + fallback_count_, 0);
}

TEST_F(NegotiatedTransportTest, AFallbackIsCountedByTheEndThatHasUcx) {
  EXPECT_OK(SendAByte({gloo_, ucx_}, {gloo_}));
  EXPECT_EQ(by_gloo_, 1);
  EXPECT_EQ(fallback_count_, 1);
}

TEST_F(NegotiatedTransportTest, UcxThatWasAskedForNeverFallsBack) {
  EXPECT_THAT(SendAByte({nullptr, ucx_}, {gloo_}),
              Fails(absl::StatusCode::kUnavailable, "--transport"));
  EXPECT_THAT(SendAByte({gloo_}, {nullptr, ucx_}),
              Fails(absl::StatusCode::kUnavailable, "--transport"));
}

TEST_F(NegotiatedTransportTest, ItEncryptsWhereEitherEndWantsThat) {
  EXPECT_OK(SendAByte({gloo_}, {gloo_}));
  EXPECT_EQ(by_gloo_.exchange(0), 1);
  EXPECT_OK(SendAByte({gloo_, nullptr, true}, {gloo_}));
  EXPECT_OK(SendAByte({gloo_}, {gloo_, nullptr, true}));
  EXPECT_EQ(by_gloo_, 2 * 33);
}

}  // namespace
}  // namespace ferry::server
