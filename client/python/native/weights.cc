#include <nanobind/stl/map.h>

#include <atomic>
#include "client/cpp/client.h"
#include "client/python/native/bindings.h"
#include "client/python/native/dlpack.h"

namespace ferry::python {
namespace {

using Stripes = std::map<int, std::vector<std::pair<int64_t, int64_t>>>;

// What many entries of a state dict may have in common.
struct Placement {
  Shard shard;
  std::optional<Shape> local_shape;
  std::map<int, std::vector<Interval>> stripes;
};

struct State {
  void Add(std::string name, Operand tensor, const Placement* place) {
    Weight& weight = weights.emplace_back(std::move(name), std::move(tensor));
    if (place == nullptr) return;
    weight.shard = place->shard;
    weight.stripes = place->stripes;
  }

  // The fast path for a PyTorch tensor. False if the tensor needs the general path.
  // It holds the tensor and not the capsule, which is much cheaper to free while it is in the
  // cache.
  bool Borrow(std::string name, nb::object tensor, const nb::capsule& dlpack,
              int64_t storage_offset, const Placement* place) {
    absl::StatusOr<Array> array = BorrowArray(dlpack);
    if (!array.ok() || IsComplex(array->dtype)) return false;  // It may be a conjugate view.
    const bool is_freed =
        reinterpret_cast<intptr_t>(array->data) == storage_offset * SizeOf(array->dtype);
    if (is_freed || (place != nullptr && place->local_shape != array->shape)) return false;
    Add(std::move(name), *std::move(array), place);
    borrowed.push_back(std::move(tensor));
    return true;
  }

  StateDict weights;
  std::vector<nb::object> borrowed;
};

void BindState(nb::module_& module) {
  nb::class_<Placement>(module, "Placement")
      .def(
          "__init__",
          [](Placement* self, const Shard& shard, std::optional<Shape> local_shape,
             const Stripes& stripes) {
            new (self) Placement{shard, std::move(local_shape)};
            for (const auto& [axis, ranges] : stripes) {
              for (const auto& [start, end] : ranges) self->stripes[axis].push_back({start, end});
            }
          },
          nb::arg("shard"), nb::arg("local_shape").none(), nb::arg("stripes"))
      .def_ro("local_shape", &Placement::local_shape);
  nb::class_<State>(module, "State")
      .def("__init__",
           [](State* self, size_t count) { (new (self) State)->weights.reserve(count); })
      .def("add", &State::Add, nb::arg("name"), nb::arg("tensor"), nb::arg("place").none())
      .def("release_borrowed", [](State& self) { self.borrowed.clear(); })
      .def("borrow", &State::Borrow, nb::arg("name"), nb::arg("tensor"), nb::arg("dlpack"),
           nb::arg("storage_offset"), nb::arg("place").none());
}

template <typename Options>
void BindCommonOptions(nb::class_<Options>& options) {
  options.def(nb::init<>())
      .def_rw("layout", &Options::layout)
      .def_rw("dtype", &Options::dtype)
      .def_rw("device", &Options::device)
      .def_rw("version", &Options::version)
      .def_rw("rank", &Options::rank)
      .def(
          "choose_dtype",
          [](Options& self, std::string pattern, std::optional<DType> dtype) {
            self.dtypes.push_back({std::move(pattern), dtype});
          },
          nb::arg("pattern"), nb::arg("dtype").none())
      .def("set_timeout",
           [](Options& self, double seconds) { self.timeout = absl::Seconds(seconds); });
}

// The options point to a layout and a state dict, which Python keeps alive during the call.
void BindOptions(nb::module_& module) {
  nb::class_<PublishOptions> publish(module, "PublishOptions");
  BindCommonOptions(publish);
  publish.def_rw("size", &PublishOptions::size)
      .def_rw("keep", &PublishOptions::keep)
      .def_rw("per_rank", &PublishOptions::per_rank)
      .def_rw("run", &PublishOptions::run)
      .def_rw("metadata", &PublishOptions::metadata)
      .def("add_file", [](PublishOptions& self, const std::string& name, const nb::bytes& bytes) {
        self.files[name].assign(bytes.c_str(), bytes.size());
      });

  nb::class_<VersionRef>(module, "VersionRef")
      .def(nb::init<>())
      .def_rw("label", &VersionRef::label)
      .def_rw("tag", &VersionRef::tag)
      .def_rw("id", &VersionRef::id);

  nb::enum_<Quantization>(module, "Quantization")
      .value("none", Quantization::kNone)
      .value("fp8", Quantization::kFp8)
      .value("fp8_block", Quantization::kFp8Block);
  nb::class_<FetchOptions> fetch(module, "FetchOptions");
  BindCommonOptions(fetch);
  fetch.def_rw("newer_than", &FetchOptions::newer_than)
      .def_rw("tag", &FetchOptions::tag)
      .def_rw("id", &FetchOptions::id)
      .def_rw("reader", &FetchOptions::reader)
      .def_rw("applied", &FetchOptions::applied)
      .def_rw("names", &FetchOptions::names)
      .def_rw("ignore", &FetchOptions::ignore)
      .def_rw("quantize", &FetchOptions::quantize)
      .def_rw("group", &FetchOptions::group)
      .def_rw("refusal", &FetchOptions::refusal)
      .def(
          "set_into", [](FetchOptions& self, const State& state) { self.into = &state.weights; },
          nb::keep_alive<1, 2>());
}

void BindResults(nb::module_& module) {
  using Info = v1::VersionInfo;
  nb::class_<Info>(module, "VersionInfo")
      .def_prop_ro("model", &Info::model)
      .def_prop_ro("version", &Info::version)
      .def_prop_ro("serial", &Info::serial)
      .def_prop_ro("id", &Info::id)
      .def_prop_ro(
          "tags",
          [](const Info& self) { return std::vector(self.tags().begin(), self.tags().end()); })
      .def_prop_ro("metadata", &Info::metadata)
      .def_prop_ro("run", &Info::run)
      .def_prop_ro("rank_count", &Info::rank_count)
      .def_prop_ro("tensor_count", &Info::tensor_count)
      .def_prop_ro("size_bytes", &Info::size_bytes)
      .def_prop_ro("on_disk", &Info::on_disk)
      .def_prop_ro("unavailable_reason", &Info::unavailable_reason);
  nb::class_<VersionContents>(module, "VersionContents")
      .def_ro("info", &VersionContents::info)
      .def_ro("tensors", &VersionContents::tensors)
      .def_ro("tied_to", &VersionContents::tied_to)
      .def_ro("file_sizes", &VersionContents::file_sizes);

  nb::class_<v1::Reader>(module, "Reader")
      .def_prop_ro("model", &v1::Reader::model)
      .def_prop_ro("name", &v1::Reader::name)
      .def_prop_ro("node", &v1::Reader::node)
      .def_prop_ro("version", &v1::Reader::version)
      .def_prop_ro("serial", &v1::Reader::serial)
      .def_prop_ro("lag", &v1::Reader::lag);
  nb::class_<Fetched>(module, "Fetched")
      .def_prop_ro("info", &Fetched::info, nb::rv_policy::copy)
      .def_prop_ro("bytes_received", &Fetched::bytes_received)
      .def("tensors", [](const Fetched& self) {
        std::vector<std::pair<std::string, Tensor>> tensors;
        for (const TensorSpec& buffer : self.buffers()) {
          tensors.emplace_back(buffer.name, Unwrap(self.Get(buffer.name)));
        }
        return tensors;
      });
}

struct AsyncFetch {
  PendingFetch pending;
  std::atomic<bool> is_interrupted = false;
};

void BindAsyncFetch(nb::module_& module) {
  nb::class_<AsyncFetch>(module, "AsyncFetch")
      .def(
          "__init__",
          [](AsyncFetch* self, const Client& client, const std::string& model,
             const FetchOptions& options) {
            std::optional<PendingFetch> started;
            WithoutGil([&] { started = client.StartFetch(model, options); });
            new (self) AsyncFetch{std::move(started).value()};
          },
          nb::keep_alive<1, 4>())
      .def_prop_ro("task", [](const AsyncFetch& self) { return self.pending.task(); })
      .def("interrupt", [](AsyncFetch& self) { self.is_interrupted = true; })
      .def("finish", [](const AsyncFetch& self) {
        return Await([&] {
          interruption = &self.is_interrupted;
          self.pending.Open().IgnoreError();  // Finish() returns it.
          interruption = nullptr;             // The write is never cut short.
          return self.pending.Finish();
        });
      });
}

// Binds a method whose last argument is a timeout, which Python gives in seconds.
template <typename... Arguments, typename Method>
auto Timed(Method method) {
  return [method](const Client& client, Arguments... arguments, double timeout) {
    return Await([&] { return (client.*method)(arguments..., absl::Seconds(timeout)); });
  };
}

void BindVersionCalls(nb::module_& module) {
  using Name = const std::string&;
  using Which = const VersionRef&;
  module.def("describe", Timed<Name, Which>(&Client::Describe));
  module.def("tag", Timed<Name, Name, Which>(&Client::Tag));
  module.def("untag", Blocking(&Client::Untag));
  module.def("rollback", Timed<Name, Which>(&Client::RollBack));
  module.def("wait_for_disk", Timed<Name, Which>(&Client::WaitForDisk));
  module.def("readers", Blocking(&Client::Readers));
  module.def("wait_for_readers", Timed<Name, uint64_t, int>(&Client::WaitForReaders));
  module.def("report_applied",
             [](const Client& client, Name model, int64_t label, uint64_t serial, Name reader) {
               v1::VersionInfo version;
               version.set_version(label);
               version.set_serial(serial);
               Await([&] { return client.ReportApplied(model, version, reader); });
             });
  module.def("fetch_files", [](const Client& client, Name model, Which version, double timeout) {
    std::map<std::string, nb::bytes> files;
    for (const auto& [name, bytes] :
         Timed<Name, Which> (&Client::FetchFiles)(client, model, version, timeout)) {
      files.emplace(name, nb::bytes(bytes.data(), bytes.size()));
    }
    return files;
  });
  module.def("version_of",
             [](const Task& task) { return Await([&] { return task.WaitForVersion(); }); });
}

std::vector<v1::VersionInfo> DropOnly(const Client& client, const std::string& model, int64_t label,
                                      uint64_t serial, uint64_t id) {
  v1::VersionInfo version;
  version.set_model(model);
  version.set_version(label);
  version.set_serial(serial);
  version.set_id(id);
  return Await([&] { return client.DropOnly(version); });
}

}  // namespace

void BindWeights(nb::module_& module) {
  BindState(module);
  BindOptions(module);
  BindResults(module);
  BindAsyncFetch(module);
  BindVersionCalls(module);
  module.def("publish", [](const Client& client, const std::string& model, const State& state,
                           const PublishOptions& options) {
    return Await([&] { return client.Publish(model, state.weights, options); });
  });
  module.def("fetch", Blocking(&Client::Fetch));
  module.def("prefetch", Blocking(&Client::Prefetch));
  module.def("versions", Blocking(&Client::Versions));
  module.def("drop_only", &DropOnly);
  module.def("drop", Blocking(&Client::Drop), nb::arg("client"), nb::arg("model"),
             nb::arg("version").none());
}

}  // namespace ferry::python
