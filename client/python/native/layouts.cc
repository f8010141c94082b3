
#include "client/cpp/client.h"
#include "client/python/native/bindings.h"
#include "model/checkpoint_files.h"
#include "model/json_file.h"
#include "model/layout_file.h"
#include "model/presets.h"

template <>
struct nanobind::detail::type_caster<ferry::Index> : list_caster<ferry::Index, int64_t> {};

namespace ferry::python {
namespace {

absl::StatusOr<Layout> LayoutOf(absl::StatusOr<ModelConfig> config, const LayoutSpec& spec,
                                std::optional<DType> dtype) {
  FERRY_RETURN_IF_ERROR(config.status());
  FERRY_ASSIGN_OR_RETURN(const Model model, Model::AsConfigured(*std::move(config), dtype));
  return MakeLayout(model, spec);
}

std::string TextOf(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void BindLayout(nb::module_& module) {
  nb::class_<Box>(module, "Box").def_ro("offset", &Box::offset).def_ro("shape", &Box::shape);
  nb::class_<TensorSpec>(module, "TensorSpec")
      .def(nb::init<std::string, DType, Shape>())
      .def_ro("name", &TensorSpec::name)
      .def_ro("dtype", &TensorSpec::dtype)
      .def_ro("shape", &TensorSpec::shape);
  nb::class_<Piece>(module, "Piece")
      .def(
          "__init__",
          [](Piece* self, int tensor, Index offset, Index shape, bool transposed,
             std::optional<std::pair<int64_t, int64_t>> flat, int buffer, Index position) {
            new (self) Piece{tensor,     {std::move(offset), std::move(shape)},
                             transposed, std::nullopt,
                             buffer,     std::move(position)};
            if (flat) self->flat = {flat->first, flat->second};
          },
          nb::arg("tensor"), nb::arg("offset"), nb::arg("shape"), nb::arg("transposed"),
          nb::arg("flat").none(), nb::arg("buffer"), nb::arg("position"))
      .def_ro("tensor", &Piece::tensor)
      .def_ro("box", &Piece::box)
      .def_ro("transposed", &Piece::transposed)
      .def_prop_ro("flat",
                   [](const Piece& self) {
                     return self.flat ? std::optional(std::pair(self.flat->start, self.flat->end))
                                      : std::nullopt;
                   })
      .def_ro("buffer", &Piece::buffer)
      .def_ro("position", &Piece::position);
  nb::class_<RankLayout>(module, "RankLayout")
      .def(nb::init<int, std::vector<TensorSpec>, std::vector<Piece>>())
      .def_rw("node", &RankLayout::node)
      .def_ro("buffers", &RankLayout::buffers)
      .def_ro("pieces", &RankLayout::pieces);
  nb::class_<LayoutSpec>(module, "LayoutSpec")
      .def_static("parse", [](const std::string& text) { return Unwrap(LayoutSpec::Parse(text)); })
      .def("__str__", &LayoutSpec::ToString);

  nb::class_<Layout>(module, "Layout")
      .def_static(
          "make",
          [](const nb::bytes& config, bool is_path, const LayoutSpec& spec,
             std::optional<DType> dtype) {
            const std::string text = TextOf(config);
            return Await([&] {
              return LayoutOf(is_path ? ReadModelConfig(text) : ParseModelConfig(text), spec,
                              dtype);
            });
          },
          nb::arg("config"), nb::arg("is_path"), nb::arg("spec"), nb::arg("dtype").none())
      .def_static(
          "build",
          [](std::vector<TensorSpec> tensors, std::vector<RankLayout> ranks) {
            Layout layout = {std::move(tensors), std::move(ranks)};
            const absl::Status checked = CheckLayout(layout);
            return Unwrap(checked.ok() ? absl::StatusOr<Layout>(std::move(layout)) : checked);
          })
      .def_static("config_text",
                  [](const nb::bytes& path) {
                    return Unwrap(ReadSmallText(Unwrap(FindConfigFile(TextOf(path)))));
                  })
      .def_static("read",
                  [](const nb::bytes& path) { return Unwrap(ReadLayoutFile(TextOf(path))); })
      .def_static("from_json",
                  [](const std::string& text) { return Unwrap(ParseLayoutJson(text)); })
      .def("to_json", [](const Layout& self) { return Unwrap(ToLayoutJson(self)); })
      .def_ro("tensors", &Layout::tensors)
      .def_ro("ranks", &Layout::ranks);
}

void BindPlan(nb::module_& module) {
  nb::class_<BufferPlace>(module, "BufferPlace")
      .def_ro("rank", &BufferPlace::rank)
      .def_ro("buffer", &BufferPlace::buffer)
      .def_ro("offset", &BufferPlace::offset)
      .def_ro("strides", &BufferPlace::strides);
  nb::class_<Transfer>(module, "Transfer")
      .def_ro("tensor", &Transfer::tensor)
      .def_ro("box", &Transfer::box)
      .def_ro("source", &Transfer::from)
      .def_prop_ro("destinations", [](const Transfer& self) {
        return std::vector(self.to.begin(), self.to.end());
      });
  nb::class_<NodePlan>(module, "NodePlan").def_ro("transfers", &NodePlan::transfers);

  module.def(
      "plan_transfer",
      [](const Client* client, const Layout& source, const Layout& target,
         std::optional<int> node) {
        return Await([&] {
          return client == nullptr ? PlanTransfer(source, target, {node})
                                   : client->PlanTransfer(source, target, node);
        });
      },
      nb::arg("client").none(), nb::arg("source"), nb::arg("target"), nb::arg("node").none());
}

}  // namespace

void BindLayouts(nb::module_& module) {
  BindLayout(module);
  BindPlan(module);
}

}  // namespace ferry::python
