// The C++ side of python_bench.py. For each line "CASE COUNT" of its input, it makes that many
// calls, and prints the microseconds that each took.
#include <array>
#include <chrono>
#include <iostream>
#include <map>

#include "client/cpp/client.h"

namespace ferry {
namespace {

absl::Status Serve() {
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect());
  FERRY_ASSIGN_OR_RETURN(const Group group, client.JoinGroup("c++", 0, 1));
  FERRY_ASSIGN_OR_RETURN(const Tensor x, client.Zeros({256}, DType::kFloat32));
  FERRY_ASSIGN_OR_RETURN(const Tensor out, client.Zeros({256}, DType::kFloat32));
  std::array<float, 512> own{};
  const Array own_x = {own.data(), DType::kFloat32, {256}};
  const Array own_out = {own.data() + 256, DType::kFloat32, {256}};
  const std::map<std::string, std::function<absl::StatusOr<Task>()>> cases = {
      {"barrier", [&] { return group.Barrier(); }},
      {"tensors", [&] { return group.AllGather(out, x); }},
      {"arrays", [&] { return group.AllGather(own_out, own_x); }},
  };

  std::string name;
  for (int count = 0; std::cin >> name >> count;) {
    const auto& call = cases.at(name);
    std::vector<std::chrono::duration<double, std::micro>> times(count);
    for (auto& time : times) {
      const auto start = std::chrono::steady_clock::now();
      FERRY_RETURN_IF_ERROR(call().status());
      time = std::chrono::steady_clock::now() - start;
    }
    for (const auto time : times) std::cout << time.count() << " ";
    std::cout << std::endl;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace ferry

int main() {
  const absl::Status status = ferry::Serve();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
