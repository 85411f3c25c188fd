// Finds the trainable parameters that get no gradient, such as a parameter that the model has stopped using.
#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "etude/core/report.hpp"
#include "etude/core/state.hpp"

namespace etude::detail {

/// Judges a stretch of updates at a time, and names each parameter once in a run.
class UnusedParameters {
 public:
  /// A first epoch may be long, so its first stretch ends here.
  static constexpr std::int64_t kFirstUpdates = 200;

  /// A parameter may miss so many updates if an earlier epoch has used it, and as many more under layer drop.
  static constexpr std::int64_t kPatience = 20;

  explicit UnusedParameters(const NamedTensors& weights)
      : weights_(weights), use_(weights.size(), kUnknown), patience_(weights.size()) {}

  /// Takes an update's gradients, from all ranks.
  void observe(std::span<const at::Tensor> gradients, bool skipped_layers) {
    for (std::size_t i = 0; i < use_.size(); ++i) {
      if (use_[i] < kUsed && gradients[i].defined()) {
        use_[i] = kUsed;
      } else if (use_[i] == kUnknown && weights_[i].second.requires_grad() && weights_[i].second.numel() > 0) {
        use_[i] = --patience_[i] < (skipped_layers ? -kPatience : 0) ? kMissed : kUnknown;
      }
    }
  }

  /// A warning, if parameters have had no gradient in the stretch so far.
  std::optional<Notice> review() {
    std::vector<std::string> names;
    for (std::size_t i = 0; i < use_.size(); ++i) {
      if (use_[i] == kMissed && weights_[i].second.requires_grad()) {
        use_[i] = kReported;
        names.push_back(weights_[i].first);
      }
    }
    if (names.empty()) {
      return std::nullopt;
    }
    return Notice{.kind = NoticeKind::warning,
                  .message = "these parameters are trainable, but have had no gradient in this epoch: " +
                             list_of(names, names.size()) +
                             ". If the model is not to use them, freeze them. Assigning " +
                             "to a module's `weight` member does not tie it: register one tensor under both names"};
  }

  void begin_epoch() {
    for (std::size_t i = 0; i < use_.size(); ++i) {
      patience_[i] = use_[i] == kUsed ? kPatience : patience_[i];
      use_[i] = use_[i] == kReported ? kReported : kUnknown;
    }
  }

  nlohmann::json save() const {
    nlohmann::json saved = nlohmann::json::object();
    for (std::size_t i = 0; i < use_.size(); ++i) {
      if (use_[i] != kUsed) {
        saved[weights_[i].first] = use_[i];
      }
    }
    return saved;
  }

  void load(const nlohmann::json& saved) {
    for (std::size_t i = 0; i < use_.size(); ++i) {
      use_[i] = saved.value(weights_[i].first, kUsed);
    }
  }

 private:
  /// A checkpoint stores these numbers.
  enum Use : std::uint8_t { kUnknown, kMissed, kUsed, kReported };

  const NamedTensors& weights_;
  std::vector<Use> use_;
  std::vector<std::int64_t> patience_;
};

}  // namespace etude::detail
