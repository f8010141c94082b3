// Each rank contributes its number, and prints everyone's. With ./dev serve running:
//
//   bazel build //examples:all_gather
//   .dev/bazel-bin/examples/all_gather 0 2 & .dev/bazel-bin/examples/all_gather 1 2
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "client/cpp/client.h"

absl::Status Run(int rank, int size) {
  FERRY_ASSIGN_OR_RETURN(auto client, ferry::Client::Connect());
  FERRY_ASSIGN_OR_RETURN(auto group, client.JoinGroup("example", rank, size));
  FERRY_ASSIGN_OR_RETURN(auto own, client.FromBytes(&rank, sizeof(rank), {}, ferry::DType::kInt32));
  FERRY_ASSIGN_OR_RETURN(auto all, client.Empty({size}, ferry::DType::kInt32));
  FERRY_RETURN_IF_ERROR(group.AllGather(all, own).status());
  FERRY_ASSIGN_OR_RETURN(auto mapping, all.Map());
  std::cout << absl::StrJoin(mapping.As<int>(), " ") << "\n";
  return absl::OkStatus();
}

int main(int argc, char** argv) {
  int rank = 0;
  int size = 0;
  const bool parsed =
      argc == 3 && absl::SimpleAtoi(argv[1], &rank) && absl::SimpleAtoi(argv[2], &size);
  const absl::Status status =
      parsed ? Run(rank, size) : ferry::InvalidArgument("usage: all_gather RANK SIZE");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
