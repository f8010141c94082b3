// The C++ client, method for method. The Python files above it check and convert the arguments.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "client/python/native/gil.h"

namespace ferry::python {

namespace nb = nanobind;

void BindArrays(nb::module_& module);
void BindGroup(nb::module_& module);
void BindEventLoop(nb::module_& module);
void BindClient(nb::module_& module);
void BindLayouts(nb::module_& module);
void BindWeights(nb::module_& module);

}  // namespace ferry::python
