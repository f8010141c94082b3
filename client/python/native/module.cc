#include "client/python/native/bindings.h"
#include "core/version.h"

NB_MODULE(_native, module) {
  // Daemon threads and forks leave objects behind, through no fault of the user's.
  nanobind::set_leak_warnings(false);
  module.attr("version") = ferry::kVersion;
  ferry::python::BindArrays(module);
  ferry::python::BindGroup(module);
  ferry::python::BindEventLoop(module);
  ferry::python::BindClient(module);
  ferry::python::BindLayouts(module);
  ferry::python::BindWeights(module);
}
