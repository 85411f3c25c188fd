// A copy of the best weights so far, from which `fit` puts those weights back into the module.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

#include "etude/core/detail/ranking.hpp"
#include "etude/core/detail/tensor_memory.hpp"
#include "etude/loop/guard/write_values.hpp"
#include "etude/policy/strategy.hpp"

namespace etude::detail {

/// The copy is in the host's memory. It has the buffers, and this rank's part of each parameter that is, or has been,
/// trainable. Nothing here communicates, so the weights can be put back after a failure too.
class BestWeights {
 public:
  /// `kept` describes the copy, and is saved with the run.
  BestWeights(bool enabled, const Strategy& strategy, const ModuleView& module, std::optional<ModuleWeights>& kept)
      : enabled_(enabled), module_(module), kept_(kept), frozen_(enabled ? strategy.parameters() : NamedTensors{}) {}

  bool enabled() const { return enabled_; }

  /// Whether these weights should replace the copy. Of equals, the starting weights come first, then the newest of the
  /// run's own, and then an average, as among the checkpoint policy's files.
  bool prefers(const ModuleWeights& next, const Ranking& ranking) const {
    if (!enabled_ || !ranking.counts(next.scores)) {
      return false;
    }
    if (!kept_) {
      return true;
    }
    const bool wins_a_tie = next.source == WeightsSource::initial ||
                            (next.source == WeightsSource::best && kept_->source == WeightsSource::best);
    return wins_a_tie ? !ranking.beats(kept_->scores, next.scores) : ranking.beats(next.scores, kept_->scores);
  }

  /// Copies the weights that the model has now.
  void keep(ModuleWeights which) {
    kept_.reset();  // a copy that fails half-way must never be put back
    follow_trainable();
    for (const auto& [name, tensor] : followed()) {
      copy(name, tensor);
    }
    kept_ = std::move(which);
  }

  /// Call before each step. A parameter that has just been unfrozen still has its value from the time of the copy.
  void follow_trainable() {
    std::erase_if(frozen_, [this](const auto& entry) {
      const bool copied = copies_.contains(entry.first);
      if (!copied && !entry.second.requires_grad()) {
        return false;
      }
      if (kept_ && !copied) {
        copy(entry.first, entry.second);
      }
      trained_.push_back(entry);
      return true;
    });
  }

  /// Puts the copy into the strategy's parameters and the module's buffers; false if there is no copy. A buffer that
  /// forward has resized since stays as it is.
  bool restore() {
    if (!kept_) {
      return false;
    }
    follow_trainable();
    for (const auto& [name, tensor] : followed()) {
      if (const auto found = copies_.find(name); found != copies_.end() && found->second.sizes() == tensor.sizes()) {
        write_values(tensor, found->second);
      }
    }
    return true;
  }

  /// For a checkpoint.
  std::map<std::string, at::Tensor> tensors() const { return kept_ ? copies_ : std::map<std::string, at::Tensor>{}; }
  void load(std::map<std::string, at::Tensor> tensors) { copies_ = std::move(tensors); }

 private:
  NamedTensors followed() const {
    NamedTensors all = trained_;
    for (const auto& entry : module_.buffers()) {
      if (is_dense(entry.second) && is_persistent(entry.second) && !entry.second.is_inference()) {
        all.push_back(entry);
      }
    }
    return all;
  }

  void copy(const std::string& name, const at::Tensor& tensor) {
    at::Tensor& own = copies_[name];
    if (!own.defined() || own.sizes() != tensor.sizes() || own.dtype() != tensor.dtype()) {
      own = at::empty(tensor.sizes(), at::dtype(tensor.dtype()));
    }
    own.copy_(tensor.detach());
  }

  bool enabled_;
  const ModuleView& module_;
  std::optional<ModuleWeights>& kept_;
  NamedTensors frozen_;
  NamedTensors trained_;
  std::map<std::string, at::Tensor> copies_;
};

}  // namespace etude::detail
