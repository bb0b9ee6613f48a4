// Registers the device and its kernels with torch, and gives Python the tools that the tests use.
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/csrc/utils/pybind.h>

#include "collectives.h"
#include "device.h"

C10_REGISTER_GUARD_IMPL(PrivateUse1, sim::Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, kernels) {
  kernels.impl("empty.memory_format", sim::empty);
  kernels.impl("empty_strided", sim::empty_strided);
  kernels.impl("_copy_from", sim::copy_from);
  kernels.impl("_local_scalar_dense", sim::item);
  kernels.impl("resize_", sim::resize_in_place);
  kernels.impl("set_.source_Storage", sim::set_whole_storage);
  kernels.impl("set_.source_Storage_storage_offset", sim::set_storage);

  // Views touch no data.
  kernels.impl("view", at::native::view);
  kernels.impl("view_as_real", at::native::view_as_real);
  kernels.impl("view_as_complex", at::native::view_as_complex);
  kernels.impl("as_strided", at::native::as_strided_tensorimpl);
  kernels.impl("unfold", at::native::unfold);
  kernels.impl("_reshape_alias", at::native::_reshape_alias);

  // Torch's own versions of these lead to kernels that the CPU lacks, or to an `out=` that cannot be sized.
  for (const char* name : {"convolution", "convolution_backward", "nonzero", "index.Tensor"})
    kernels.impl(name, torch::CppFunction::makeFromBoxedFunction<&sim::any_kernel>());
}

// The copy reads these lazy bits itself. Torch would resolve them with another copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, kernels) { kernels.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, kernels) { kernels.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, kernels) {
  kernels.fallback(torch::CppFunction::makeFromBoxedFunction<&sim::any_kernel>());
}

PYBIND11_MODULE(_sim, module) {
  c10::SetAllocator(sim::DEVICE_TYPE, &sim::allocator);
  at::RegisterPrivateUse1HooksInterface(new sim::Hooks);

  module.def("host_waits", [] { return sim::host_waits.load(); });
  module.def("kernels_launched", [] { return sim::kernels_launched.load(); });
  module.def("peak_bytes", [] { return sim::Allocator::peak.load(); });
  module.def("reset_peak", [] { sim::Allocator::peak = sim::Allocator::used.load(); });
  module.def("limit_memory", [](size_t more_bytes) { sim::Allocator::limit = sim::Allocator::used + more_bytes; });
  module.def("launches", [] {
    std::lock_guard lock(sim::launches_mutex);
    return sim::launches;
  });
  module.def("sleep", [](int ms) {
    sim::streams[sim::current].push([ms] { std::this_thread::sleep_for(std::chrono::milliseconds(ms)); });
  });
  module.def("communicator", [](c10::intrusive_ptr<c10d::Backend> gloo) -> c10::intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<sim::Communicator>(gloo);
  });
}
