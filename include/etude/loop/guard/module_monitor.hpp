// Notices what the model and the callbacks do to the module's tensors, and refuses what cannot be trained rightly.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/loop/guard/replica_checker.hpp"
#include "etude/policy/strategy.hpp"

namespace etude::detail {

/// Reads only a tensor's address, layout and version counter, which the host knows. A write through `data()` or a
/// pointer changes none of the three, and is left to the ReplicaChecker.
class ModuleMonitor {
 public:
  enum class Editor : std::uint8_t { model, callback };

  ModuleMonitor(const ModuleView& module, const Strategy& strategy, ReplicaChecker& replicas, int ranks)
      : module_(module),
        strategy_(strategy),
        replicas_(replicas),
        ranks_(ranks),
        weights_(module.parameters()),
        registered_(module.all_parameters()),
        buffers_(module.buffers()),
        seen_(weights_.size()) {
    module.list_tensors({}, addresses_);
    accept();
  }

  /// The parameters that the strategy has, in the strategy's order.
  const NamedTensors& weights() const { return weights_; }
  const NamedTensors& buffers() const { return buffers_; }
  /// Whether a buffer has been added, replaced or removed since the last call.
  bool take_buffer_change() { return std::exchange(buffers_changed_, false); }

  /// Call after the trainer or the strategy has changed the weights.
  void accept() {
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      seen_[i].update(weights_[i].second);
    }
  }

  /// Call after the user's code has run. Gives the name of a weight that was edited, or an empty string.
  std::string check(Editor editor) {
    scratch_.clear();
    module_.list_tensors({}, scratch_);
    if (scratch_ != addresses_) {
      follow_registrations();
    }
    for (const auto& [name, weight] : unbound_) {
      require_bound_unless(!weight.requires_grad(), name, "registered");
    }
    std::string edited;
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      const at::Tensor& weight = weights_[i].second;
      seen_[i].trained = seen_[i].trained || weight.requires_grad();
      if (!seen_[i].same_memory(weight) || seen_[i].version != weight._version()) {
        follow_edit(i, editor);
        edited = weights_[i].first;
      }
    }
    return edited;
  }

 private:
  struct Seen {
    bool same_kind(const at::Tensor& weight) const {
      return weight.sizes() == sizes && weight.scalar_type() == dtype && weight.device() == device;
    }

    bool same_memory(const at::Tensor& weight) const {
      return same_kind(weight) &&
             (!weight.has_storage() || (weight.storage().is_alias_of(storage) && weight.storage_offset() == offset &&
                                        weight.strides() == strides));
    }

    void update(const at::Tensor& weight) {
      version = weight._version();
      trained = trained || weight.requires_grad();
      if (same_memory(weight)) {
        return;
      }
      sizes = weight.sizes().vec();
      dtype = weight.scalar_type();
      device = weight.device();
      if (weight.has_storage()) {
        storage = weight.storage();
        offset = weight.storage_offset();
        strides = weight.strides().vec();
      }
    }

    c10::Storage storage{};  // held, so that no other storage can take its address
    std::int64_t offset = 0;
    Shape sizes{};
    Shape strides{};
    at::ScalarType dtype = at::ScalarType::Undefined;
    at::Device device = at::kCPU;
    std::int64_t version = 0;
    /// Whether the optimizer may have state for the weight.
    bool trained = false;
  };

  void follow_edit(std::size_t index, Editor editor) {
    const auto& [name, weight] = weights_[index];
    Seen& seen = seen_[index];
    if (strategy_.slice(index)) {
      require_sharded_edit_holds(index);
    }
    if (seen.trained && !seen.same_kind(weight)) {
      throw Error(concat("'", name, "' was ", seen.dtype, at::IntArrayRef(seen.sizes), " on ", seen.device,
                         " and has become ", weight.scalar_type(), weight.sizes(), " on ", weight.device(),
                         ", which its optimizer cannot follow: end the run, change the model, and call fit again"));
    }
    if (seen.trained && editor == Editor::model && ranks_ > 1) {
      throw Error(concat("the model's forward has changed '", name, "', as an Embedding with max_norm does. Each rank ",
                         "runs other batches, so the result would depend on their number: make that edit in a ",
                         "callback's on_update_end, alike on all ranks, or register the tensor as a buffer"));
    }
    if (seen.trained && weight.has_storage() && weight.strides() != seen.strides) {
      // The fused kernels walk the weight and its state without looking at strides.
      weight.set_data(at::empty_strided(seen.sizes, seen.strides, weight.options()).copy_(weight.detach()));
    }
    seen.update(weight);
    replicas_.note_edit(index);
  }

  void require_sharded_edit_holds(std::size_t index) const {
    const auto& [name, weight] = weights_[index];
    const bool in_place_holds = weight.is_alias_of(strategy_.parameters()[index].second);
    if (!in_place_holds) {
      ReplicaChecker::refuse_lost_edit(name);
    }
    if (!seen_[index].same_memory(weight)) {
      throw Error(concat("'", name, "' has been given other memory, as by set_data, while its values are in a shard ",
                         "that would not see that: ",
                         strategy_.traits().weights_move ? "" : "write to it in place, as with copy_, or ",
                         "use DdpPolicy"));
    }
  }

  static void require_bound_unless(bool harmless, const std::string& name, const char* change) {
    if (!harmless) {
      throw Error(concat("the parameter '", name, "' has been ", change, " during the run, which the optimizer cannot ",
                         "follow: do that before fit. To change its values, copy_ them into the tensor that it has"));
    }
  }

  /// Buffers may come and go, and so may parameters that are frozen and whole.
  void follow_registrations() {
    const NamedTensors now = module_.all_parameters();
    const std::map<std::string, at::Tensor> by_name(now.begin(), now.end());
    std::map<const void*, bool> bound;  // whether each of the strategy's parameters has to stay
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      bound[weights_[i].second.unsafeGetTensorImpl()] = seen_[i].trained || strategy_.slice(i).has_value();
    }
    for (const auto& [name, weight] : registered_) {
      const bool kept = by_name.contains(name) && by_name.at(name).is_same(weight);
      require_bound_unless(kept || !bound.at(weight.unsafeGetTensorImpl()), name,
                           by_name.contains(name) ? "replaced" : "removed");
    }
    const std::map<std::string, at::Tensor> at_start(registered_.begin(), registered_.end());
    unbound_.clear();
    std::ranges::copy_if(now, std::back_inserter(unbound_), [&](const auto& entry) {
      return !at_start.contains(entry.first) || !at_start.at(entry.first).is_same(entry.second);
    });
    copy_assigned_buffers();
    buffers_ = module_.buffers();
    buffers_changed_ = true;
    addresses_.clear();
    module_.list_tensors({}, addresses_);
  }

  /// TorchScript's `self.buffer = x` keeps x itself, which may be a part of a batch. The trainer writes to buffers when
  /// it skips an update, so they need memory of their own.
  void copy_assigned_buffers() const {
    if (!module_.script({})) {
      return;
    }
    std::vector<const void*> known = addresses_;
    std::ranges::sort(known);
    for (torch::jit::Module module : module_.script({})->modules()) {
      for (const auto& buffer : module.named_buffers(/*recurse=*/false)) {
        if (buffer.value.defined() &&
            !std::ranges::binary_search(known, static_cast<const void*>(buffer.value.unsafeGetTensorImpl()))) {
          module.setattr(buffer.name, buffer.value.detach().clone());
        }
      }
    }
  }

  const ModuleView& module_;
  const Strategy& strategy_;
  ReplicaChecker& replicas_;
  int ranks_;
  NamedTensors weights_;
  NamedTensors registered_;  // the same parameters, under all their names
  NamedTensors unbound_;     // the parameters that were registered during the run
  NamedTensors buffers_;
  bool buffers_changed_ = false;
  std::vector<Seen> seen_;
  std::vector<const void*> addresses_;
  std::vector<const void*> scratch_;
};

}  // namespace etude::detail
