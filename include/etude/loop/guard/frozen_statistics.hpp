// Keeps the statistics of BatchNorm in a frozen part as they are, and has the part normalise with them.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/tensor_memory.hpp"
#include "etude/core/module_view.hpp"
#include "etude/loop/metrics/rank_zero_logger.hpp"

namespace etude::detail {

/// A norm is any module with a buffer `running_mean`. A frozen norm is in evaluation mode only for the length of an
/// update, so that callbacks and checkpoints see the modes that the program has set.
class FrozenStatistics {
 public:
  /// Calls `release` at its end.
  class Scope {
   public:
    explicit Scope(FrozenStatistics& owner) : owner_(owner) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { owner_.release(); }

   private:
    FrozenStatistics& owner_;
  };

  FrozenStatistics(ModuleView& module, std::vector<std::string> exported_parts, bool enabled, RankZeroLogger& logger)
      : module_(module), exported_parts_(std::move(exported_parts)), logger_(logger) {
    if (enabled && std::ranges::any_of(module.buffers(), [](const auto& entry) { return is_mean(entry.first); })) {
      parameters_ = module.all_parameters();
    }
  }

  /// Call before an update's first forward, since a callback may have frozen or thawed a part.
  [[nodiscard]] Scope hold() {
    if (!std::ranges::equal(parameters_, trainable_, {}, [](auto& entry) { return entry.second.requires_grad(); })) {
      find_frozen();
    }
    if (!norms_.empty()) {
      modes_ = module_.modes();
      std::vector<bool> modes = *modes_;
      for (const Norm& norm : norms_) {
        modes.at(norm.place) = modes.at(norm.place) && norm.exported;
        torch::autograd::impl::set_name(norm.mean, kHeldStatistics);
      }
      module_.set_modes(modes);
      if (!fixed_.empty()) {
        at::_foreach_copy_(copies_, fixed_);
      }
    }
    return Scope(*this);
  }

  /// Call after the update's last forward. A graph whose mode is fixed may have written to the statistics.
  void restore() {
    if (!fixed_.empty()) {
      const auto is_same = [](const at::Tensor& a, const at::Tensor& b) {
        return !a.is_floating_point() || a.equal(b);
      };
      if (!std::exchange(compared_, true) && !std::ranges::equal(fixed_, copies_, is_same)) {
        logger_.notify_from_rank({.kind = NoticeKind::warning,
                                  .message = "a frozen part's BatchNorm is fixed in training mode, so it keeps its "
                                             "statistics but normalises with each batch's: put the part in evaluation "
                                             "mode before tracing or exporting the model"});
      }
      at::_foreach_copy_(fixed_, copies_);
    }
    release();
  }

 private:
  struct Norm {
    /// Among the module's modes.
    std::size_t place;
    at::Tensor mean;
    std::string mark;
    /// An exported graph has no modes, and looks at the mean's name.
    bool exported;
  };

  static bool is_mean(const std::string& name) { return name.ends_with(".running_mean"); }
  static std::string parent_of(const std::string& name) {
    return name.substr(0, name.find('.') == std::string::npos ? 0 : name.rfind('.'));
  }
  static bool is_within(const std::string& name, const std::string& part) {
    return part.empty() || name.starts_with(part + ".");
  }

  /// A norm without trainable parameters is frozen if `freeze` has chosen it, or if the part around it is frozen: as a
  /// whole, or up to the norm. So the statistics still follow a trained layer where only the norm's own weights are
  /// frozen.
  bool is_frozen(const std::string& norm, const at::Tensor& mean,
                 const std::map<std::string, std::size_t>& places) const {
    std::string part = parent_of(norm);
    while (!part.empty() &&
           std::ranges::none_of(parameters_, [&](auto& entry) { return is_within(entry.first, part); })) {
      part = parent_of(part);
    }
    bool all_frozen = true;
    std::optional<bool> earlier_frozen;
    for (const auto& [name, parameter] : parameters_) {
      const bool frozen = !parameter.requires_grad();
      if (is_within(name, norm) && !frozen) {
        return false;
      }
      if (is_within(name, part)) {
        all_frozen = all_frozen && frozen;
        if (const auto owner = places.find(parent_of(name)); owner != places.end() && owner->second < places.at(norm)) {
          earlier_frozen = earlier_frozen.value_or(true) && frozen;
        }
      }
    }
    return mean.name() == kFrozenStatistics || all_frozen || earlier_frozen.value_or(false);
  }

  void find_frozen() {
    trainable_.clear();
    for (const auto& [name, parameter] : parameters_) {
      trainable_.push_back(parameter.requires_grad());
    }
    std::map<std::string, std::size_t> places;
    for (const std::string& name : module_.module_names()) {
      places.emplace(name, places.size());
    }
    norms_.clear();
    fixed_.clear();
    copies_.clear();
    const NamedTensors buffers = module_.buffers();
    for (const auto& [name, mean] : buffers) {
      const std::string norm = parent_of(name);
      if (!is_mean(name) || !is_persistent(mean) || !is_frozen(norm, mean, places)) {
        continue;
      }
      const bool exported = std::ranges::any_of(exported_parts_, [&](auto& part) { return is_within(norm, part); });
      norms_.push_back({places.at(norm), mean, mean.name(), exported});
      if (exported || module_.script({})) {
        keep_copies(norm, buffers);
      }
    }
  }

  void keep_copies(const std::string& norm, const NamedTensors& buffers) {
    for (const auto& [name, buffer] : buffers) {
      if (parent_of(name) == norm && is_dense(buffer) && !buffer.is_inference()) {
        fixed_.push_back(buffer.detach());
        copies_.push_back(at::empty_like(buffer));
      }
    }
  }

  void release() {
    if (const std::optional<std::vector<bool>> before = std::exchange(modes_, std::nullopt)) {
      std::vector<bool> modes = module_.modes();
      for (const Norm& norm : norms_) {
        modes.at(norm.place) = before->at(norm.place);
        torch::autograd::impl::set_name(norm.mean, norm.mark);
      }
      module_.set_modes(modes);
    }
  }

  ModuleView& module_;
  std::vector<std::string> exported_parts_;
  RankZeroLogger& logger_;
  NamedTensors parameters_;  // none if there is nothing to look after
  std::vector<bool> trainable_;
  std::vector<Norm> norms_;
  std::vector<at::Tensor> fixed_;  // the frozen norms' buffers, where a graph may not heed the mode
  std::vector<at::Tensor> copies_;
  bool compared_ = false;
  std::optional<std::vector<bool>> modes_;  // from before `hold`
};

}  // namespace etude::detail
