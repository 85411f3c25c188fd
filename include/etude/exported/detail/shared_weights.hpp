// Frozen weights whose memory a module shares with its copies, until one of them writes.
#pragma once

#include <c10/core/impl/COW.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/types.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace etude::detail::pt2 {

inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

/// A new tensor on `storage`, with the dtype, the sizes, the strides and the offset of `like`.
inline at::Tensor tensor_on(c10::Storage storage, const at::Tensor& like) {
  const c10::DispatchKeySet keys(like.options().device(storage.device()).computeDispatchKey());
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return tensor;
}

/// Makes the tensors of a module's copy. Tied tensors stay tied, and views of one storage stay views of one storage.
class TensorCopier {
 public:
  /// With a `device`, the copies are made there.
  explicit TensorCopier(std::optional<at::Device> device) : device_(device) {}

  /// The copies of the tensors on `source` will be on `storage`.
  void place(const c10::StorageImpl* source, c10::Storage storage) { storages_[source] = std::move(storage); }

  bool has_storage_of(const at::Tensor& tensor) const { return storages_.contains(storage_of(tensor)); }

  at::Tensor operator()(const at::Tensor& source) {
    at::Tensor& copy = copies_[source.unsafeGetTensorImpl()];
    if (!copy.defined()) {
      copy = source.has_storage() ? tensor_on(storage_for(source), source) : copy_of(source.detach());
      copy.set_requires_grad(source.requires_grad());
      if (!source.name().empty()) {  // etude's marks, as of a buffer that is not saved
        torch::autograd::impl::set_name(copy, source.name());
      }
    }
    return copy;
  }

 private:
  at::Tensor copy_of(const at::Tensor& tensor) const {
    return tensor.to(tensor.options().device(device_.value_or(tensor.device())), /*non_blocking=*/false, /*copy=*/true);
  }

  const c10::Storage& storage_for(const at::Tensor& source) {
    c10::Storage& storage = storages_[storage_of(source)];
    if (!storage) {
      const at::Tensor bytes =
          at::empty({static_cast<std::int64_t>(source.storage().nbytes())}, at::dtype(at::kByte).device(at::kMeta));
      storage = copy_of(tensor_on(source.storage(), bytes)).storage();
    }
    return storage;
  }

  std::optional<at::Device> device_;
  std::map<const c10::StorageImpl*, c10::Storage> storages_;
  std::map<const c10::TensorImpl*, at::Tensor> copies_;
};

/// A shared weight is on one of LibTorch's copy-on-write storages, so a write by any code first gives the weight memory
/// of its own. That alone is not safe to serve from: a kernel that only reads sets the copying off too if it calls
/// `data_ptr`, and two threads that do so at once corrupt the storage. So graphs are given a plain view of the shared
/// memory in the weight's place. Any thread may call the class.
class SharedWeights {
  /// LibTorch may crash if two threads drop the last two references to copy-on-write memory at once. So the view is
  /// destroyed after the weight, and views let go one at a time.
  struct Shared {
    at::Tensor view;
    at::Tensor weight;
  };
  using Table = std::unordered_map<const c10::TensorImpl*, Shared>;

 public:
  /// One run of a graph. No weight begins to be shared while the run lasts.
  class Reading {
   public:
    explicit Reading(SharedWeights& weights) {
      const std::scoped_lock lock(weights.mutex_);
      weights.drop_changed();
      table_ = weights.table_;
      running_ = std::shared_lock(weights.running_);
    }

    /// Replaces each shared weight by its view.
    void substitute(std::vector<c10::IValue>& values) const {
      for (std::size_t i = 0; i < values.size() && !table_->empty(); ++i) {
        const auto found = table_->find(values[i].isTensor() ? values[i].unsafeToTensorImpl() : nullptr);
        if (found != table_->end()) {
          values[i] = found->second.view;
        }
      }
    }

   private:
    std::shared_ptr<const Table> table_;
    std::shared_lock<std::shared_mutex> running_;
  };

  /// Whether the tensor is a view of shared memory, which nobody may write to.
  static bool is_view(const at::Tensor& tensor) {
    return storage_of(tensor) != nullptr && tensor.storage().data_ptr().get_deleter() == &release;
  }

  /// Has the copier share these weights' memory, as far as LibTorch can, and notes that in the copy's own `other`.
  void share(const std::vector<at::Tensor>& weights, TensorCopier& copier, SharedWeights& other) {
    const std::scoped_lock lock(mutex_);
    drop_changed();
    begin_sharing(weights);
    Table theirs;
    for (const at::Tensor& weight : weights) {
      if (const auto found = table_->find(weight.unsafeGetTensorImpl()); found != table_->end()) {
        if (!copier.has_storage_of(weight)) {
          copier.place(storage_of(weight), c10::impl::cow::lazy_clone_storage(*storage_of(weight)));
        }
        const at::Tensor copy = copier(weight);
        theirs.try_emplace(copy.unsafeGetTensorImpl(), Shared{found->second.view, copy});
      }
    }
    other.table_ = std::make_shared<const Table>(std::move(theirs));
  }

 private:
  static void release(void* reference) {
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    delete static_cast<c10::Storage*>(reference);
  }

  /// The view holds a reference of its own, so the memory stays as it is for as long as the view lives.
  static at::Tensor view_of(const at::Tensor& weight) {
    c10::StorageImpl& source = *storage_of(weight);
    const c10::Storage reference(source.allocator() != nullptr ? c10::impl::cow::lazy_clone_storage(source) : nullptr);
    if (!reference || reference.data() != source.data()) {
      return {};
    }
    at::DataPtr memory(reference.data_ptr().get(), new c10::Storage(reference), &release, weight.device());
    return tensor_on(c10::Storage(c10::Storage::use_byte_size_t(), source.nbytes(), std::move(memory)), weight);
  }

  /// Making a storage copy-on-write changes the storage, so that waits for the runs that are under way. Later runs wait
  /// for `mutex_`, which the caller holds.
  void begin_sharing(const std::vector<at::Tensor>& weights) {
    const auto is_shared = [&](const at::Tensor& weight) { return table_->contains(weight.unsafeGetTensorImpl()); };
    if (std::ranges::all_of(weights, is_shared)) {
      return;
    }
    const std::scoped_lock alone(running_);
    Table table = *table_;
    for (const at::Tensor& weight : weights) {
      if (const at::Tensor view = is_shared(weight) ? at::Tensor() : view_of(weight); view.defined()) {
        table.try_emplace(weight.unsafeGetTensorImpl(), Shared{view, weight});
      }
    }
    table_ = std::make_shared<const Table>(std::move(table));
  }

  static bool has_same_memory(const Shared& shared) {
    return shared.weight.has_storage() && shared.weight.storage().data() == shared.view.storage().data();
  }

  static bool is_unchanged(const Table::value_type& entry) {
    const auto& [view, weight] = entry.second;
    return has_same_memory(entry.second) && !weight.requires_grad() && weight.dtype() == view.dtype() &&
           weight.sizes() == view.sizes() && weight.strides() == view.strides() &&
           weight.storage_offset() == view.storage_offset();
  }

  /// Lets go of the memory of each weight that has been written, moved or thawed.
  void drop_changed() {
    if (std::ranges::all_of(*table_, is_unchanged)) {
      return;
    }
    for (const auto& entry : *table_) {
      if (!is_unchanged(entry) && has_same_memory(entry.second)) {
        entry.second.weight.storage().mutable_data();  // copies, here and not on several threads
      }
    }
    Table table = *table_;
    std::erase_if(table, [](const auto& entry) { return !is_unchanged(entry); });
    table_ = std::make_shared<const Table>(std::move(table));
  }

  std::mutex mutex_;
  std::shared_mutex running_;
  std::shared_ptr<const Table> table_ = std::make_shared<const Table>();
};

}  // namespace etude::detail::pt2
