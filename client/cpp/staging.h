// Internal: one op's operands on their way to the daemon and back.
#pragma once

#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "client/cpp/operand.h"
#include "client/cpp/stager.h"

namespace ferry::internal {

enum class Use { kRead, kWrite, kReadAndWrite };

// Add() each operand, then Commit(), then make the call, and Finish() once it has succeeded. The
// arrays that need it share one buffer in the daemon.
class Staging {
 public:
  // `timeout` is for each wait for an earlier op on an operand.
  explicit Staging(std::shared_ptr<Stager> stager,
                   absl::Duration timeout = absl::InfiniteDuration())
      : stager_(std::move(stager)), timeout_(timeout) {}
  Staging(const Staging&) = delete;
  ~Staging();

  // `ref` must stay where it is until Commit(), which also reports any error.
  void Add(const Operand& operand, Use use, v1::TensorRef& ref);
  void Add(const Parts& parts, Use use, v1::Parts& proto);

  // Copies the inputs in.
  absl::Status Commit();

  bool empty() const { return staged_.empty(); }

  // Copies the outputs back.
  absl::Status Finish();

 private:
  struct Staged {
    Array array;
    Use use;
    v1::TensorRef* ref;
    std::optional<Tensor> slot;
  };

  absl::Status CheckOutputsApart() const;

  const std::shared_ptr<Stager> stager_;
  const absl::Duration timeout_;
  absl::Status status_;
  std::vector<Staged> staged_;
  std::vector<Tensor> in_place_;  // Keeps their handles open until the call has been made.
  std::optional<Tensor> buffer_;
  std::shared_ptr<std::byte> mapped_;  // The buffer's bytes, unless the daemon is remote.
  std::vector<Claims::Id> claims_;
  std::promise<void> released_;
};

// Copy between an array and a tensor of as many bytes, after earlier ops on the tensor.
absl::Status Upload(const Array& array, const Tensor& tensor);
absl::Status Download(const Tensor& tensor, const Array& array);

}  // namespace ferry::internal
