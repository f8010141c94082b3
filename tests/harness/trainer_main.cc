// The process behind trainer.h. It reads one command a line, and answers each with a line.
#include <poll.h>
#include <unistd.h>

#include <iostream>
#include <sstream>

#include "tests/harness/gather_case.h"
#include "tests/harness/places.h"
#include "tests/harness/tensors.h"

namespace ferry {
namespace {

void Report(const absl::Status& status) {
  const std::vector<int> ranks = RanksAtFault(status);
  std::cout << static_cast<int>(status.code()) << " " << ranks.size() << " "
            << absl::StrJoin(ranks, " ") << " " << status.message() << std::endl;
}

absl::Status GatherAndCheck(const DeviceClient& client, const Group& group,
                            const GatherCase& gather) {
  const int64_t count = ElementCount(gather.shape), width = SizeOf(gather.dtype);
  const auto input_of = [&](int rank) { return RandomBytes(count * width, gather.seed + rank); };
  const Tensor input = Upload(client, input_of(group.rank()), gather.shape, gather.dtype);

  // The outputs that we provide lie between two guard elements.
  const Tensor guarded = Guarded(client, {group.size() * count + 2}, gather.dtype);
  std::vector<Tensor> parts;
  for (int rank = 0; rank < group.size() && gather.output != Output::kEmptyList; ++rank) {
    parts.push_back(Must(guarded.View(1 + rank * count, gather.shape)));
  }
  const CollectiveOptions options = {gather.sync_op, gather.use_calc_stream};
  FERRY_ASSIGN_OR_RETURN(
      const Task task,
      gather.output == Output::kOneTensor
          ? group.AllGather(Must(guarded.View(1, {group.size(), count})), input, options)
          : group.AllGather(parts, input, options));
  if (!gather.sync_op) FERRY_RETURN_IF_ERROR(task.Wait());

  if (!task.done() || std::ssize(parts) != group.size()) {
    return absl::DataLossError("not done, or a wrong list");
  }
  for (int rank = 0; rank < group.size(); ++rank) {
    if (parts[rank].shape() != gather.shape || parts[rank].dtype() != gather.dtype ||
        parts[rank].device() != client.device() || Download(parts[rank]) != input_of(rank)) {
      return absl::DataLossError(absl::StrFormat("the output from rank %d is wrong", rank));
    }
  }
  if (Download(input) != input_of(group.rank()) || !IsUntouched(Must(guarded.View(0, {}))) ||
      !IsUntouched(Must(guarded.View(guarded.numel() - 1, {})))) {
    return absl::DataLossError("the input or a guard has changed");
  }
  return absl::OkStatus();
}

GatherCase ReadCase(std::istream& words) {
  GatherCase gather;
  int dtype = 0, output = 0;
  words >> dtype >> output >> gather.sync_op >> gather.use_calc_stream >> gather.seed;
  gather.dtype = static_cast<DType>(dtype);
  gather.output = static_cast<Output>(output);
  for (int64_t size = 0; words >> size;) gather.shape.push_back(size);
  return gather;
}

[[noreturn]] void ActAsForkedWorker(const Client& client) {
  Report(client.Empty({1}, DType::kUInt8).status());
  pollfd hangup = {.fd = STDIN_FILENO, .events = POLLRDHUP};
  poll(&hangup, 1, 600'000);
  _exit(0);
}

void Serve(const DeviceClient& client) {
  std::optional<Group> group;
  std::vector<Tensor> held;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    if (command == "join") {
      std::string name, backend;
      int rank = 0, size = 0;
      words >> name >> rank >> size >> backend;
      group.reset();
      const absl::StatusOr<Group> joined = client.JoinGroup(name, rank, size, {backend});
      if (joined.ok()) group = *joined;
      Report(joined.status());
    } else if (command == "gather") {
      Report(GatherAndCheck(client, group.value(), ReadCase(words)));
    } else if (command == "barrier") {
      Report(group.value().Barrier().status());
    } else if (command == "leave") {
      Report(group.value().Close());
    } else if (command == "hold") {
      int64_t bytes = 0;
      words >> bytes;
      held.push_back(Guarded(client, {bytes}, DType::kUInt8));
      Report(client.is_local() ? held.back().Map().status() : absl::OkStatus());
    } else if (command == "fork" && fork() == 0) {
      ActAsForkedWorker(client);
    }
  }
}

}  // namespace
}  // namespace ferry

int main(int, char** argv) {
  ferry::Serve(
      {ferry::Must(ferry::Client::Connect({.address = argv[1], .token = argv[2]})), argv[3]});
}
