// Sees each operator that names a weight which may be absent, before it runs. C++ modules have no forward hooks.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
#include <torch/types.h>

#include <cstddef>
#include <mutex>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "etude/core/error.hpp"

namespace etude::detail {

/// The dispatch key is one that LibTorch keeps for its tests, so this file alone knows it. The key is set on the
/// weights, not on a thread, so it reaches views, backward and TorchScript, and slows no other operator.
class WeightAccessHook {
 public:
  /// Makes units whole.
  class Owner {
   public:
    virtual ~Owner() = default;
    /// The weights stay whole at least until the next call.
    virtual void need(std::span<const std::size_t> units) = 0;
    virtual std::string name_of(std::size_t unit) const = 0;
  };

  /// Gives a weight other memory. If `marked`, its use is then reported to the owner that this is enlisted with.
  static void point(const at::Tensor& weight, const at::Tensor& memory, bool marked) {
    const c10::impl::ExcludeDispatchKeyGuard unreported(kKey);  // set_data itself runs an operator
    weight.set_data(marked ? with_mark(memory) : memory);
  }

  static bool is_marked(const at::Tensor& weight) { return weight.key_set().has(kKey); }

  static void register_with(const c10::StorageImpl* storage, Owner& owner, std::size_t unit) {
    WeightAccessHook& all = instance();
    const std::scoped_lock lock(all.mutex_);
    all.units_[storage] = {&owner, unit};
  }

  static void unregister(const Owner& owner) {
    WeightAccessHook& all = instance();
    const std::scoped_lock lock(all.mutex_);
    std::erase_if(all.units_, [&](const auto& entry) { return entry.second.first == &owner; });
  }

 private:
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

  using Named = std::vector<std::pair<Owner*, std::size_t>>;

  WeightAccessHook() : library_(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__) {
    library_.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
  }

  static at::Tensor with_mark(const at::Tensor& tensor) {
    instance();
    auto impl = c10::make_intrusive<c10::TensorImpl>(c10::Storage(tensor.storage()), tensor.key_set().add(kKey),
                                                     tensor.dtype());
    impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    return at::Tensor(std::move(impl));
  }

  static WeightAccessHook& instance() {
    static auto* const only = new WeightAccessHook;  // marked tensors may outlive any destructor
    return *only;
  }

  static void intercept(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard outermost_only(kKey);
    const std::vector<c10::Argument>& formals = op.schema().arguments();
    Named named;
    for (std::size_t i = 0; i < formals.size(); ++i) {
      const std::size_t before = named.size();
      instance().find((*stack)[stack->size() - formals.size() + i], named);
      if (named.size() > before && formals[i].alias_info() != nullptr && formals[i].alias_info()->isWrite()) {
        throw Error(concat(op.schema().name(), " writes to a weight near '",
                           named.back().first->name_of(named.back().second),
                           "', which is sharded, so the write would be lost: make it a buffer, or shard only the "
                           "gradients and the optimizer"));
      }
    }
    std::vector<std::size_t> units;
    for (const auto& [owner, unit] : named) {
      if (owner != named.front().first) {
        throw Error(op.schema().name() + " names the sharded weights of two runs: finish one fit before the other");
      }
      units.push_back(unit);
    }
    if (!named.empty()) {
      named.front().first->need(units);
    }
    op.callBoxed(stack);
  }

  void find(const c10::IValue& value, Named& named) {
    if (value.isList()) {
      for (const c10::IValue& item : value.toListRef()) {
        find(item, named);
      }
    } else if (value.isTensor() && value.toTensor().key_set().has(kKey)) {
      const std::scoped_lock lock(mutex_);
      const c10::StorageImpl* storage = value.toTensor().storage().unsafeGetStorageImpl();
      if (const auto found = units_.find(storage); found != units_.end()) {
        named.push_back(found->second);
      } else if (storage->nbytes() == 0 && value.toTensor().numel() > 0) {
        throw Error("this tensor is a view of a weight that was sharded, and that run has ended: take the view again");
      }
    }
  }

  torch::Library library_;
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, std::pair<Owner*, std::size_t>> units_;
};

}  // namespace etude::detail
