// Tensors and arrays, to and from DLPack.
#include <nanobind/ndarray.h>

#include <map>
#include <vector>

#include "client/cpp/tensor.h"
#include "client/python/native/bindings.h"
#include "client/python/native/dlpack.h"
#include "core/array.h"
#include "core/box.h"

namespace ferry::python {
namespace {

using Code = nb::dlpack::dtype_code;

Code CodeOf(DType dtype) {
  using enum DType;
  static const std::map<DType, Code> kNamed = {
      {kBool, Code::Bool},
      {kBFloat16, Code::Bfloat},
      {kFloat8E4M3FN, Code::Float8_E4M3FN},
      {kFloat8E5M2, Code::Float8_E5M2},
      {kFloat8E4M3FNUZ, Code::Float8_E4M3FNUZ},
      {kFloat8E5M2FNUZ, Code::Float8_E5M2FNUZ},
      {kFloat8E8M0FNU, Code::Float8_E8M0FNU},
      {kFloat4E2M1FNX2, Code::Float4_E2M1FN},
  };
  if (const auto named = kNamed.find(dtype); named != kNamed.end()) return named->second;
  if (IsIntegral(dtype)) return NameOf(dtype)[0] == 'u' ? Code::UInt : Code::Int;
  return IsComplex(dtype) ? Code::Complex : Code::Float;
}

nb::dlpack::dtype ToDLPack(Code code, DType dtype) {
  if (code == Code::Float4_E2M1FN) return {static_cast<uint8_t>(code), /*bits=*/4, /*lanes=*/2};
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

absl::StatusOr<DType> FromDLPack(nb::dlpack::dtype given) {
  static const auto kKnown = [] {
    std::vector<std::pair<nb::dlpack::dtype, DType>> known;
    for (const DType dtype : AllDTypes()) known.emplace_back(ToDLPack(CodeOf(dtype), dtype), dtype);
    return known;
  }();
  for (const auto& [described, dtype] : kKnown) {
    if (described == given) return dtype;
  }
  return InvalidArgument(
      "its dtype, DLPack's code %d with %d bits%s, is not supported; view it as an integer type",
      given.code, given.bits, given.lanes == 1 ? "" : absl::StrFormat(" in %d lanes", given.lanes));
}

absl::StatusOr<std::optional<int>> GpuOf(int device_type, int device_id) {
  if (device_type == nb::device::cuda::value) return device_id;
  if (device_type == nb::device::cpu::value || device_type == nb::device::cuda_host::value) {
    return std::nullopt;
  }
  return InvalidArgument("it is neither in host memory nor on a CUDA device; copy it to one");
}

absl::StatusOr<Array> Import(nb::handle object) {
  const auto imported = std::make_shared<nb::ndarray<nb::ro>>();
  nb::ndarray<> writable;
  if (nb::try_cast(object, writable, /*convert=*/false)) {
    *imported = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(object, *imported, /*convert=*/false)) {
    return InvalidArgument("DLPack cannot describe it; give a copy with a numeric dtype");
  }
  FERRY_ASSIGN_OR_RETURN(const auto gpu, GpuOf(imported->device_type(), imported->device_id()));
  FERRY_ASSIGN_OR_RETURN(const DType dtype, FromDLPack(imported->dtype()));
  return Array{.data = const_cast<void*>(imported->data()),
               .dtype = dtype,
               .shape = {imported->shape_ptr(), imported->shape_ptr() + imported->ndim()},
               .strides = {imported->stride_ptr(), imported->stride_ptr() + imported->ndim()},
               .read_only = !writable.is_valid(),
               .owner = DroppableAnywhere(imported),
               .gpu = gpu};
}

absl::StatusOr<Array> Reinterpret(Array array, DType dtype) {
  if (SizeOf(dtype) != SizeOf(array.dtype)) {
    return InvalidArgument("%s cannot be read as %s", array.ToString(), NameOf(dtype));
  }
  array.dtype = dtype;
  return array;
}

// Requires a dense array.
nb::object Export(const Array& array, bool as_unsigned) {
  using Owner = std::shared_ptr<void>;
  const nb::capsule owner(new Owner(array.owner),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const std::vector<size_t> shape(array.shape.begin(), array.shape.end());
  return nb::ndarray<nb::array_api>(
             array.data, shape.size(), shape.data(), owner, /*strides=*/nullptr,
             ToDLPack(as_unsigned ? Code::UInt : CodeOf(array.dtype), array.dtype),
             array.gpu ? nb::device::cuda::value : nb::device::cpu::value, array.gpu.value_or(0))
      .cast();
}

absl::StatusOr<Array> CopyOf(const Tensor& tensor) {
  FERRY_ASSIGN_OR_RETURN(Array array, Array::Allocate(tensor.dtype(), tensor.shape()));
  FERRY_RETURN_IF_ERROR(tensor.Read(array.data, array.nbytes()));
  return array;
}

// The array also holds the tensor's handle, so that ops can use the array in place.
absl::StatusOr<Array> ViewOf(const Tensor& tensor) {
  Array array = {.dtype = tensor.dtype(), .shape = tensor.shape()};
  FERRY_ASSIGN_OR_RETURN(const Mapping mapping, tensor.Map());
  if (const std::string device = tensor.device(); device != "cpu") {
    array.gpu = std::stoi(device.substr(device.find(':') + 1));
  } else if (mapping.size() == 0) {
    return CopyOf(tensor);  // NumPy takes a null pointer for no array.
  }
  array.data = mapping.data();
  array.owner = std::make_shared<std::pair<Tensor, Mapping>>(tensor, mapping);
  return array;
}

}  // namespace

absl::StatusOr<Array> BorrowArray(const nb::capsule& capsule) {
  const auto& given = *static_cast<const nb::dlpack::dltensor*>(capsule.data("dltensor"));
  Array array = {.data = static_cast<std::byte*>(given.data) + given.byte_offset,
                 .shape = {given.shape, given.shape + given.ndim}};
  const Index dense = StridesOf(array.shape);
  if (given.strides != nullptr && !std::equal(dense.begin(), dense.end(), given.strides)) {
    array.strides.assign(given.strides, given.strides + given.ndim);
  }
  FERRY_ASSIGN_OR_RETURN(array.gpu, GpuOf(given.device.device_type, given.device.device_id));
  FERRY_ASSIGN_OR_RETURN(array.dtype, FromDLPack(given.dtype));
  return array;
}

void BindArrays(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (const DType dtype : AllDTypes()) dtypes.value(std::string(NameOf(dtype)).c_str(), dtype);

  nb::class_<Array>(module, "Array")
      .def_static("of", [](nb::handle object) { return Unwrap(Import(object)); })
      .def("view", [](const Array& self, DType dtype) { return Unwrap(Reinterpret(self, dtype)); })
      .def_ro("dtype", &Array::dtype)
      .def_ro("shape", &Array::shape)
      .def_prop_ro("device", &Array::device)
      .def("export", Export, nb::arg("as_unsigned") = false);

  nb::class_<Shard>(module, "Shard")
      .def(nb::init<Shape, Shape>())
      .def_ro("global_shape", &Shard::global_shape)
      .def_ro("offset", &Shard::offset);

  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("dtype", &Tensor::dtype)
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("device", &Tensor::device)
      .def_prop_ro("shard", &Tensor::shard)
      .def_prop_ro("nbytes", &Tensor::nbytes)
      .def_prop_ro("read_only", &Tensor::read_only)
      .def("view", [](const Tensor& self) { return Await([&] { return ViewOf(self); }); })
      .def("copy", [](const Tensor& self) { return Await([&] { return CopyOf(self); }); })
      .def("to", Blocking(&Tensor::To))
      .def("free", Blocking(&Tensor::Free));
}

}  // namespace ferry::python
