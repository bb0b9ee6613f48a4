// Every kernel is the CPU's, run late on the current stream. Meta kernels tell the host the results' shapes at once.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include "memory.h"

namespace sim {

using at::Tensor;
using torch::jit::Stack;
using Convert = std::function<Tensor(const Tensor&)>;
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout> = {},
             std::optional<at::Device> = {}, std::optional<bool> = {}, std::optional<at::MemoryFormat> format = {}) {
  return at::detail::empty_generic(sizes, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout> = {}, std::optional<at::Device> = {}, std::optional<bool> = {}) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, KEYS, c10::dtype_or_default(dtype));
}

bool on_device(const Tensor& tensor) { return tensor.defined() && tensor.device().type() == DEVICE_TYPE; }

// The same memory, as a CPU tensor. It does not keep the block alive, as a real kernel's pointer would not.
Tensor as_host(const Tensor& tensor) {
  if (!on_device(tensor)) return tensor;
  void* data = tensor.numel() ? tensor.data_ptr() : static_cast<void*>(streams);
  c10::InferenceMode outside(false);  // as the stream's thread is
  Tensor view = at::from_blob(data, tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()).device(at::kCPU));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Tensor as_meta(const Tensor& tensor) {
  if (!on_device(tensor)) return tensor;
  return at::empty_strided(tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()).device(at::kMeta));
}

Tensor allocated_like(const Tensor& tensor) {
  return tensor.defined() ? empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type()) : tensor;
}

c10::IValue converted(const c10::IValue& value, const Convert& convert, c10::Device device) {
  if (value.isTensor()) return convert(value.toTensor());
  if (value.isDevice()) return device;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); index++) list.set(index, converted(list.get(index), convert, device));
  return list;
}

Stack converted(const Stack& values, const Convert& convert, c10::Device device) {
  return c10::fmap(values, [&](const c10::IValue& value) { return converted(value, convert, device); });
}

std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> found;
  converted(values, [&](const Tensor& tensor) { return found.emplace_back(tensor); }, DEVICE);
  return found;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  kernels_launched++;
  Tensor from = on_device(source) ? as_host(source) : source.detach().clone();
  Tensor to = on_device(target) ? as_host(target) : target.tensor_data();
  streams[current].push([from, to] {
    c10::InferenceMode either_kind_of_tensor;
    to.copy_(from);
  });
  if (on_device(source) != on_device(target) && !non_blocking) host_waits_for(current);
  return target;
}

at::Scalar item(const Tensor& tensor) {
  host_waits_for(current);
  return as_host(tensor).item();
}

Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                    c10::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

Tensor& set_whole_storage(Tensor& tensor, at::Storage storage) {
  return set_storage(tensor, storage, 0, {static_cast<int64_t>(storage.nbytes() / tensor.itemsize())}, {1});
}

const Tensor& resize_in_place(const Tensor& tensor, c10::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() == sizes) return tensor;
  Tensor same = tensor, made = empty(sizes, tensor.scalar_type(), {}, {}, {}, format);
  set_storage(same, made.storage(), 0, made.sizes(), made.strides());
  return tensor;
}

// An empty `out=` gets its size at once, as the host must know it.
void size_outputs(const c10::OperatorHandle& op, const Stack& arguments) {
  for (size_t index = 0; index < arguments.size(); index++) {
    const auto& argument = arguments[index];
    if (!op.schema().arguments()[index].is_out() || !argument.isTensor() || argument.toTensor().numel()) continue;
    Stack trial = converted(arguments, as_meta, at::kMeta);
    Tensor sized = trial[index].toTensor();
    op.callBoxed(trial);
    resize_in_place(argument.toTensor(), sized.sizes(), {});
  }
}

Stack run_in_place(const c10::OperatorHandle& op, const Stack& arguments) {
  size_outputs(op, arguments);
  streams[current].push([op, call = converted(arguments, as_host, at::kCPU)]() mutable { op.callBoxed(call); });
  Stack results;
  for (const auto& returned : op.schema().returns())
    for (size_t index = 0; index < arguments.size(); index++) {
      const auto* alias = op.schema().arguments()[index].alias_info();
      if (alias && returned.alias_info() && *alias == *returned.alias_info()) results.push_back(arguments[index]);
    }
  return results;
}

void copy_results(const Stack& computed, const std::vector<Tensor>& targets) {
  std::vector<Tensor> sources = tensors_in(computed);
  for (size_t index = 0; index < targets.size(); index++)
    if (targets[index].defined() && sources[index].defined() && sources[index].numel())
      targets[index].copy_(sources[index]);
}

Stack run_late(const c10::OperatorHandle& op, const Stack& arguments) {
  Stack shapes = converted(arguments, as_meta, at::kMeta);
  op.callBoxed(shapes);
  Stack results = converted(shapes, allocated_like, DEVICE);
  streams[current].push([op, call = converted(arguments, as_host, at::kCPU),
                         targets = c10::fmap(tensors_in(results), as_host)]() mutable {
    op.callBoxed(call);
    copy_results(call, targets);
  });
  return results;
}

// As on a real device, the host waits for a result that is no tensor, or whose shape depends on the data.
Stack run_now(const c10::OperatorHandle& op, const Stack& arguments) {
  host_waits_for(current);
  Stack call = converted(arguments, as_host, at::kCPU);
  op.callBoxed(call);
  Stack results = converted(call, allocated_like, DEVICE);
  copy_results(call, c10::fmap(tensors_in(results), as_host));
  return results;
}

void any_kernel(const c10::OperatorHandle& op, Stack* stack) {
  kernels_launched++;
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  bool needs_data = op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  auto run = op.schema().is_mutable() ? run_in_place : needs_data ? run_now : run_late;
  for (auto& result : run(op, arguments)) stack->push_back(result);
  // Random numbers come from the CPU's generator, which the host may save or seed next.
  if (op.hasTag(at::Tag::nondeterministic_seeded)) streams[current].drain();
}

}  // namespace sim
