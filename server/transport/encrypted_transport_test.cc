#include "server/transport/encrypted_transport.h"

#include <deque>

#include "core/limits.h"
#include "tests/harness/bytes.h"
#include "tests/harness/matchers.h"

namespace ferry::server {
namespace {

// Holds the records between two ends, where a test can change them.
struct Wire : Transport {
  std::vector<std::string> Addresses() override { return {}; }
  absl::Status Connect(const std::vector<std::string>&) override { return absl::OkStatus(); }
  void Abort() override { is_aborted = true; }
  absl::Status TransferWhile(uint64_t, absl::Span<const Send> sends,
                             absl::Span<const Receive> receives, absl::Duration,
                             absl::FunctionRef<void()> meanwhile) override {
    meanwhile();
    for (const Send& send : sends) records.emplace_back(send.data, send.data + send.size);
    for (const Receive& receive : receives) {
      if (records.empty() || std::ssize(records[0]) > receive.size) return LinksAbortedError();
      std::ranges::copy(records[0], receive.data);
      records.pop_front();
    }
    return absl::OkStatus();
  }

  std::deque<Bytes> records;
  bool is_aborted = false;
};

class EncryptedTransportTest : public testing::Test {
 protected:
  void Send(const Bytes& bytes, uint64_t tag = 0) {
    Must(sender_->Transfer(tag, {{1, bytes.data(), std::ssize(bytes)}}, {}, kNoTimeout));
  }
  absl::Status Receive(int64_t size, uint64_t tag = 0) {
    received_.assign(size, std::byte{0});
    return receiver_->Transfer(tag, {}, {{0, received_.data(), size}}, kNoTimeout);
  }
  void ExpectRefused(int64_t size, uint64_t tag = 0) {
    const absl::Status outcome = Receive(size, tag);
    EXPECT_THAT(outcome, Fails(absl::StatusCode::kDataLoss, "authentication"));
    EXPECT_THAT(outcome, BlamesRanks(std::vector{0}));
    EXPECT_TRUE(SameBytes(received_, Bytes(size)));
    EXPECT_TRUE(wire_->is_aborted);
  }

  const RecordCipher::Key there_ = RecordCipher::NewKey(), back_ = RecordCipher::NewKey();
  const std::shared_ptr<Wire> wire_ = std::make_shared<Wire>();
  const std::shared_ptr<Transport> sender_ = Encrypted(wire_, {{}, {there_, back_}});
  const std::shared_ptr<Transport> receiver_ = Encrypted(wire_, {{back_, there_}, {}});
  const Bytes message_ = RandomBytes(40, 1);
  Bytes received_;
};

TEST_F(EncryptedTransportTest, TheSameMessageNeverLooksTheSame) {
  for (int i = 0; i < 2; ++i) Send(message_, kFirstSendTag);
  const auto body = [&](int index) {
    return Bytes(&wire_->records[index][16], &wire_->records[index][56]);
  };
  EXPECT_TRUE(body(0) != body(1) && body(0) != message_);
}

TEST_F(EncryptedTransportTest, AChangeToAnyByteIsRefused) {
  for (int64_t at = 0; at < 40 + RecordCipher::kOverheadBytes; ++at) {
    Send(message_, kFirstSendTag + at);
    wire_->records[0][at] ^= std::byte{1};
    ExpectRefused(40, kFirstSendTag + at);
  }
}

TEST_F(EncryptedTransportTest, AReplayIsRefused) {
  Send(message_);
  wire_->records.push_back(wire_->records[0]);
  EXPECT_OK(Receive(40));
  EXPECT_TRUE(SameBytes(received_, message_));
  ExpectRefused(40);
}

TEST_F(EncryptedTransportTest, AMessageCutShortIsRefusedThoughTheLastOnesBytesRemain) {
  for (int i = 0; i < 2; ++i) Send(message_);
  wire_->records[1].clear();
  EXPECT_OK(Receive(40));
  ExpectRefused(40);
}

TEST_F(EncryptedTransportTest, SwappedPartsOfALargeMessageAreRefused) {
  Send(RandomBytes(3 * kMiB, 2));
  ASSERT_EQ(wire_->records.size(), 3);
  std::swap(wire_->records[0], wire_->records[1]);
  ExpectRefused(3 * kMiB);
}

TEST_F(EncryptedTransportTest, AnotherTagOrSizeIsRefused) {
  Send(message_, kFirstSendTag);
  ExpectRefused(40, kFirstSendTag + 1);
  Send(message_, kFirstSendTag + 2);
  ExpectRefused(41, kFirstSendTag + 2);
}

TEST_F(EncryptedTransportTest, ANodesOwnRecordIsRefusedWhenItComesBack) {
  Must(receiver_->Transfer(0, {{0, message_.data(), 40}}, {}, kNoTimeout));
  ExpectRefused(40);
}

}  // namespace
}  // namespace ferry::server
