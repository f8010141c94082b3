// The demo's weight sync: the first half of its ranks publish rows, and the second fetch columns.
#pragma once

#include <vector>

#include "client/cpp/client.h"
#include "model/safetensors.h"

namespace ferry::cli {

class DemoSync {
 public:
  // Takes as many tensors as fit in a bounded size. `checkpoint` must outlive this object.
  DemoSync(Client client, int rank, int rank_count, const Checkpoint& checkpoint);

  // The size of this rank's part. 0 for the role that the rank does not have.
  int64_t published_bytes() const { return is_trainer_ ? own_bytes_ : 0; }
  int64_t fetched_bytes() const { return is_trainer_ ? 0 : own_bytes_; }

  // Changes one element in a hundred, as the model of the next version.
  void TakeStep();

  // Each does nothing on the ranks of the other role.
  absl::Status Publish();
  absl::Status Fetch();
  absl::Status CheckFetched() const;

  int64_t received_bytes() const { return received_bytes_; }  // By the last Fetch().

 private:
  // A tensor as a matrix, whose rows are its first axis.
  struct Matrix {
    NamedTensor tensor;
    int64_t rows = 0;
    int64_t columns = 0;
    std::vector<std::byte> model;
    std::vector<std::byte> fetched;
  };

  Interval ShareOf(int64_t count) const;
  StateDict OwnPart();

  const Client client_;
  const int size_;  // Of each role.
  const int rank_;  // In its role.
  const bool is_trainer_;
  std::vector<Matrix> matrices_;
  int64_t own_bytes_ = 0;
  int64_t version_ = 1;
  int64_t received_bytes_ = 0;
};

}  // namespace ferry::cli
