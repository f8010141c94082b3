// What the other nodes of a group send while they agree on a collective.
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "server/comm/inline_payload.h"
#include "tests/fuzz/targets.h"

namespace ferry::fuzz {
namespace {

// Gives each receive the script's next message. With an empty script it echoes each send instead,
// as a peer that made the same call would, and keeps the messages as a seed.
class ScriptedTransport : public server::Transport {
 public:
  explicit ScriptedTransport(std::vector<std::string> script)
      : echoes_(script.empty()), script_(std::move(script)) {}

  const std::vector<std::string>& script() const { return script_; }

  std::vector<std::string> Addresses() override { return {}; }
  absl::Status Connect(const std::vector<std::string>&) override { return absl::OkStatus(); }
  void Abort() override {}

  absl::Status TransferWhile(uint64_t, absl::Span<const Send> sends,
                             absl::Span<const Receive> receives, absl::Duration,
                             absl::FunctionRef<void()>) override {
    for (size_t i = 0; i < receives.size(); ++i) {
      if (echoes_)
        script_.emplace_back(reinterpret_cast<const char*>(sends[i].data), sends[i].size);
      if (next_ == script_.size()) return server::LinksAbortedError();
      script_[next_++].copy(reinterpret_cast<char*>(receives[i].data), receives[i].size);
    }
    return absl::OkStatus();
  }

 private:
  const bool echoes_;
  std::vector<std::string> script_;
  size_t next_ = 0;
};

// This node's call: 'G' is a gather with an inline payload, 'U' is uneven, and any other is
// refused.
server::CallSignature CallOf(char letter) {
  if (letter == 'G') return Collective{.kind = Collective::Kind::kAllGather, .shape = {4}};
  if (letter != 'U') return InvalidArgument("refused");
  return Collective{
      .kind = Collective::Kind::kAllToAll, .send_counts = {1, 1, 1}, .receive_counts = {1, 1, 2}};
}

bool Agrees(char letter, ScriptedTransport& transport) {
  const server::Placement placement = {.ranks = {{0}, {1}, {2}}, .size = 3};
  const server::CallSignature call = CallOf(letter);
  std::vector<std::byte> bytes(4);
  const server::Block block = absl::MakeSpan(bytes);
  const std::vector<server::RankBuffers> buffers = {{{block}, {block, block, block}}};
  server::AgreementBuffers scratch;
  const auto agreed = server::Agree(placement, &transport, 1, {call}, scratch,
                                    server::InlinePayloadOf(placement, {call}, buffers));
  if (!agreed.ok()) return false;
  Expect(call.ok() || agreed->closing || !agreed->mismatch.ok(), "a refused call is not agreed on");
  if (agreed->payloads.empty()) return true;
  const auto all = server::UnpackInlinePayloads(placement, *call, buffers, agreed->payloads);
  for (size_t rank = 0; all.ok() && rank < all->size(); ++rank) {
    Expect((*all)[rank].inputs.at(0).size() == bytes.size(),
           "each rank's input has the call's size");
  }
  return all.ok();
}

// A letter for CallOf(), and then the messages.
bool Agreements(const std::string& input) {
  if (input.empty()) return false;
  ScriptedTransport transport(absl::StrSplit(input.substr(1), kSeparator));
  return Agrees(input[0], transport);
}

std::string Seed(char letter) {
  ScriptedTransport echo({});
  Agrees(letter, echo);
  return letter + absl::StrJoin(echo.script(), kSeparator);
}

}  // namespace

std::vector<Target> AgreementTargets() {
  return {{"agreements", Agreements, {Seed('G'), Seed('U'), Seed('R')}}};
}

}  // namespace ferry::fuzz
