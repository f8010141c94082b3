#include "client/cpp/group.h"

#include "client/python/native/bindings.h"

namespace ferry::python {
namespace {

using Options = CollectiveOptions;
using TaskAndList = std::pair<Task, std::vector<Tensor>>;

// For the collectives that give an empty list new tensors.
template <typename Call>
TaskAndList AwaitList(Call call) {
  std::vector<Tensor> made;
  Task task = Await([&] { return call(made); });
  return {std::move(task), std::move(made)};
}

std::optional<absl::Duration> AsDuration(std::optional<double> seconds) {
  return seconds ? std::optional(absl::Seconds(*seconds)) : std::nullopt;
}

void BindArguments(nb::module_& module) {
  nb::enum_<Reduction> reductions(module, "Reduction");
  for (const Reduction reduction : AllReductions()) {
    reductions.value(std::string(NameOf(reduction)).c_str(), reduction);
  }

  nb::class_<Parts>(module, "Parts")
      .def(nb::init<Operand, std::vector<int64_t>>())
      .def(nb::init<std::vector<Operand>>());

  nb::class_<Options>(module, "Options")
      .def(
          "__init__",
          [](Options* self, bool sync_op, bool use_calc_stream, std::optional<double> timeout) {
            new (self) Options{sync_op, use_calc_stream, AsDuration(timeout)};
          },
          nb::arg("sync_op"), nb::arg("use_calc_stream"), nb::arg("timeout").none())
      .def_rw("refusal", &Options::refusal);
}

}  // namespace

void BindGroup(nb::module_& module) {
  BindArguments(module);

  nb::class_<Task>(module, "Task")
      .def("wait", [](const Task& self,
                      double timeout) { Await([&] { return self.Wait(absl::Seconds(timeout)); }); })
      .def("synchronize",
           [](const Task& self, double timeout) {
             Await([&] { return self.Synchronize(absl::Seconds(timeout)); });
           })
      .def("done", &Task::done)
      .def("cancel", [](const Task& self) { WithoutGil([&] { self.Cancel(); }); })
      .def("ignore_error", &Task::IgnoreError)
      .def("source_rank", &Task::source_rank);

  // These have overloads for an empty list.
  using AllGather =
      absl::StatusOr<Task> (Group::*)(const Parts&, const Operand&, const Options&) const;
  using Gather =
      absl::StatusOr<Task> (Group::*)(const Parts&, const Operand&, int, const Options&) const;

  nb::class_<Group>(module, "Group")
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def_prop_ro("former_ranks", &Group::former_ranks)
      .def(
          "recover",
          [](const Group& self, std::optional<double> timeout) {
            Await([&] { return self.Recover(AsDuration(timeout)); });
          },
          nb::arg("timeout").none())
      .def(
          "shrink",
          [](const Group& self, std::optional<double> timeout) {
            return Await([&] { return self.Shrink(AsDuration(timeout)); });
          },
          nb::arg("timeout").none())
      .def("all_gather", Blocking(AllGather{&Group::AllGather}))
      .def("all_gather_new",
           [](const Group& self, const Operand& input, const Options& options) {
             return AwaitList([&](auto& made) { return self.AllGather(made, input, options); });
           })
      .def("all_gather_shared",
           [](const Group& self, const Operand& input, const Options& options) {
             auto [tensor, task] = Await([&] { return self.AllGatherShared(input, options); });
             return std::pair(std::move(task), std::move(tensor));
           })
      .def("all_reduce", Blocking(&Group::AllReduce))
      .def("reduce", Blocking(&Group::Reduce))
      .def("reduce_scatter", Blocking(&Group::ReduceScatter))
      .def("broadcast", Blocking(&Group::Broadcast))
      .def("gather", Blocking(Gather{&Group::Gather}))
      .def("gather_new",
           [](const Group& self, const Operand& input, int root, const Options& options) {
             return AwaitList([&](auto& made) { return self.Gather(made, input, root, options); });
           })
      .def("scatter", Blocking(&Group::Scatter))
      .def("all_to_all", Blocking(&Group::AllToAll))
      .def("barrier", Blocking(&Group::Barrier))
      .def("send", Blocking(&Group::Send))
      .def("recv", Blocking(&Group::Recv), nb::arg("tensor"), nb::arg("source").none(),
           nb::arg("tag"), nb::arg("options"))
      .def("close", Blocking(&Group::Close));
}

}  // namespace ferry::python
