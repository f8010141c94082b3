#include "client/cpp/client.h"

#include <nanobind/ndarray.h>

#include "client/cpp/local_cluster.h"
#include "client/python/native/bindings.h"
#include "core/wire.h"

namespace ferry::python {
namespace {

using IntervalArray = nb::ndarray<const int64_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>;
using IntervalList = std::variant<Tensor, IntervalArray>;

Intervals ToIntervals(const IntervalList& list) {
  if (const auto* tensor = std::get_if<Tensor>(&list)) return *tensor;
  const auto& array = std::get<IntervalArray>(list);
  return absl::Span(reinterpret_cast<const Interval*>(array.data()), array.shape(0));
}

std::vector<std::string> AsStrings(const std::vector<nb::bytes>& entries) {
  std::vector<std::string> strings;
  for (const nb::bytes& entry : entries) strings.emplace_back(entry.c_str());
  return strings;
}

Client Connect(const std::string& address, const std::string& token, const std::string& name_space,
               const nb::bytes& daemon_program, const std::vector<nb::bytes>& daemon_environment,
               const nb::bytes& tls_ca, const nb::bytes& tls_cert, const nb::bytes& tls_key) {
  const ConnectOptions options = {.address = address,
                                  .token = token,
                                  .name_space = name_space,
                                  .daemon_program = daemon_program.c_str(),
                                  .daemon_environment = AsStrings(daemon_environment),
                                  .interrupted = IsInterrupted,
                                  .current_stream = CurrentStream,
                                  .tls = {tls_ca.c_str(), tls_cert.c_str(), tls_key.c_str()},
                                  .free_gpu_cache = FreeGpuCache};
  return Await([&] { return Client::Connect(options); });
}

void Close(const Client& client) {
  Await([&] {
    absl::Status failure = client.CheckPublishes();  // Close() would also print it.
    failure.Update(client.Close());
    return failure;
  });
}

std::string StatusAsJson(const Client& client) {
  return Unwrap(ToJson(Await([&] { return client.GetStatus(); })));
}

// Python destroys objects at unpredictable times, so this wrapper can be stopped explicitly.
struct Cluster {
  std::vector<std::string> addresses;
  std::vector<std::string> tcp_addresses;
  std::string token;
  std::vector<pid_t> pids;
  std::shared_ptr<LocalCluster> running;
};

void BindCluster(nb::module_& module) {
  nb::class_<Cluster>(module, "LocalCluster")
      .def_static("start",
                  [](int nodes, std::vector<std::string> flags, const nb::bytes& program,
                     const std::vector<std::vector<nb::bytes>>& environments) {
                    std::vector<std::vector<std::string>> by_node;
                    for (const auto& entries : environments) by_node.push_back(AsStrings(entries));
                    const LocalClusterOptions options = {
                        nodes, std::move(flags), program.c_str(),
                        [&](int node) { return by_node.at(node); }};
                    const std::shared_ptr<LocalCluster> cluster =
                        Await([&] { return LocalCluster::Start(options); });
                    return Cluster{cluster->addresses(), cluster->tcp_addresses(), cluster->token(),
                                   cluster->pids(), cluster};
                  })
      .def_ro("addresses", &Cluster::addresses)
      .def_ro("tcp_addresses", &Cluster::tcp_addresses)
      .def_ro("token", &Cluster::token)
      .def_ro("pids", &Cluster::pids)
      .def("stop", [](Cluster& self) {
        std::shared_ptr<LocalCluster> running = std::move(self.running);
        WithoutGil([&] { running = nullptr; });
      });
}

void BindIntervalOps(nb::class_<Client>& client) {
  client
      .def("slice_intervals",
           [](const Client& self, const Operand& source, const IntervalList& list) {
             const auto slice = [&](const auto& whole) -> Operand {
               return Await([&] { return self.SliceIntervals(whole, ToIntervals(list)); });
             };
             return std::visit(slice, source);
           })
      .def("slice_intervals_into",
           [](const Client& self, const Operand& source, const IntervalList& list,
              const Operand& out) {
             Await([&] { return self.SliceIntervals(source, ToIntervals(list), out); });
           })
      .def("set_intervals", [](const Client& self, const Operand& source,
                               const Operand& destination, const IntervalList& list) {
        Await([&] { return self.SetIntervals(source, destination, ToIntervals(list)); });
      });
}

}  // namespace

void BindClient(nb::module_& module) {
  BindCluster(module);

  nb::class_<Topology>(module, "Topology").def(nb::init<int32_t, int32_t, int32_t>());

  nb::class_<TensorOptions>(module, "TensorOptions")
      .def(nb::init<std::string, std::optional<Shard>>(), nb::arg("device"),
           nb::arg("shard") = nb::none());

  nb::class_<Fp8Options>(module, "Fp8Options")
      .def(nb::init<std::optional<DType>, float, std::optional<Operand>, std::optional<int>>(),
           nb::arg("format").none(), nb::arg("scale"), nb::arg("scales").none(),
           nb::arg("axis").none());

  nb::class_<Scaling>(module, "Scaling")
      .def(nb::init<std::optional<int>, std::optional<std::array<int64_t, 2>>>(),
           nb::arg("axis").none(), nb::arg("block").none())
      .def("shape_of_scales", [](const Scaling& self, const Shape& shape) {
        return Unwrap(ShapeOfScales(shape, self));
      });

  nb::class_<Client> client(module, "Client");
  client.def_static("connect", Connect)
      .def("close", Close)
      .def("abort", [](const Client& self) { WithoutGil([&] { self.Abort(); }); })
      .def_prop_ro("is_local", &Client::is_local)
      .def("status_as_json", StatusAsJson)
      .def("empty", Blocking(&Client::Empty))
      .def("zeros", Blocking(&Client::Zeros))
      .def("from_array", Blocking(&Client::FromArray))
      .def("copy", Blocking(&Client::Copy))
      .def("move", Blocking(&Client::Move))
      .def("convert_fp8", Blocking(&Client::ConvertFp8))
      .def("quantize_fp8", Blocking(&Client::QuantizeFp8))
      .def("dequantize_fp8", Blocking(&Client::DequantizeFp8))
      .def("plan_reshape", Blocking(&Client::PlanReshape))
      .def("can_reshape", Blocking(&Client::CanReshape))
      .def("join_group", [](const Client& self, const std::string& name, int rank, int size,
                            const std::string& backend, double timeout) {
        return Await(
            [&] { return self.JoinGroup(name, rank, size, {backend, absl::Seconds(timeout)}); });
      });
  BindIntervalOps(client);
  module.def(
      "block_intervals", [](const Shape& shape, const std::vector<int64_t>& block_ids, int axis) {
        const std::vector<Interval> intervals = Unwrap(BlockIntervals(shape, block_ids, axis));
        return nb::bytes(intervals.data(), intervals.size() * sizeof(Interval));
      });

  module.def(
      "set_launch",
      [](PublishOptions& options, std::string name, bool is_reused) {
        options.launch = {std::move(name), is_reused};
      },
      nb::arg("options"), nb::arg("name"), nb::arg("is_reused"));
}

}  // namespace ferry::python
