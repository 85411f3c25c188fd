// Shows device tensors to the CPU's kernels as host tensors on the same memory, and takes the results back.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <torch/types.h>

#include <unordered_map>

#include "etude/testing/detail/simulated_gpu/memory.hpp"

namespace etude::detail::simulated {

/// While it lives, this thread's operators go straight to their kernels, and no mode or profiler sees them.
class InsideKernel {
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  at::DisableRecordFunctionGuard unobserved_;
};

/// The defined tensors of an argument or a result.
inline std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (item.isTensor() && item.toTensor().defined()) {
      tensors.push_back(item.toTensor());
    }
  }
  return tensors;
}

/// The value, with each defined tensor changed.
inline c10::IValue with_tensors(const c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? change(value.toTensor()) : value;
  }
  if (!value.isList() || value.isIntList()) {
    return value;
  }
  const c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    list.push_back(with_tensors(item, change));
  }
  return list;
}

/// One call's tensors on both sides.
class Aliases {
 public:
  at::Tensor on_host(const at::Tensor& tensor) {
    if (!tensor.is_cuda()) {
      return tensor;
    }
    const c10::Storage& storage = tensor.storage();
    c10::Storage& host = host_storages_[storage.unsafeGetStorageImpl()];
    if (!host) {
      host = c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), {storage.data_ptr().get(), c10::kCPU},
                          c10::GetCPUAllocator(), storage.resizable());
      device_storages_[host.unsafeGetStorageImpl()] = storage;
    }
    const at::Tensor alias = laid_out_as(tensor, host, c10::DispatchKey::CPU);
    originals_[alias.unsafeGetTensorImpl()] = tensor;
    return alias;
  }

  /// For a result, or for an argument that the kernel has written and may have resized.
  at::Tensor on_device(const at::Tensor& tensor) {
    const c10::Storage& host = tensor.storage();
    c10::Storage& storage = device_storages_[host.unsafeGetStorageImpl()];
    if (!storage) {
      storage = c10::Storage(c10::Storage::use_byte_size_t(), host.nbytes(),
                             Memory::adopt(host, /*pinned=*/false, tensor.is_floating_point()), Allocator::of_device(),
                             /*resizable=*/true);
    } else if (host.nbytes() > storage.nbytes()) {
      storage.set_data_ptr_noswap(Memory::adopt(host, /*pinned=*/false, tensor.is_floating_point()));
      storage.set_nbytes(host.nbytes());
    }
    const auto found = originals_.find(tensor.unsafeGetTensorImpl());
    if (found == originals_.end()) {
      return laid_out_as(tensor, storage, c10::DispatchKey::CUDA);
    }
    const at::Tensor& original = found->second;
    if (original.sizes() != tensor.sizes() || original.strides() != tensor.strides()) {
      original.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    }
    return original;
  }

  bool is_alias(const at::Tensor& tensor) const { return originals_.contains(tensor.unsafeGetTensorImpl()); }

 private:
  static at::Tensor laid_out_as(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
    at::Tensor tensor =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
    return tensor;
  }

  std::unordered_map<const c10::StorageImpl*, c10::Storage> host_storages_;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> device_storages_;
  std::unordered_map<const c10::TensorImpl*, at::Tensor> originals_;
};

}  // namespace etude::detail::simulated
