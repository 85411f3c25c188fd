// Judges whether a run's weights may be handed on.
#pragma once

#include <algorithm>
#include <cmath>
#include <set>
#include <string>
#include <vector>

#include "etude/core/detail/scores.hpp"
#include "etude/core/detail/tensor_memory.hpp"
#include "etude/loop/resume/trainer_state.hpp"
#include "etude/policy/strategy.hpp"

namespace etude::detail {

/// Each verdict follows from the state that a checkpoint holds, so a run that is started again gets the same one.
class Soundness {
 public:
  Soundness(const FitOptions& options, TrainerState& state, const Strategy& strategy, const ModuleView& module,
            const World& world)
      : options_(options), state_(state), strategy_(strategy), module_(module), communicator_(world) {}

  /// Collective. Call before any resume. A constant such as a mask need not be finite.
  void note_constants() { state_.non_finite_constants = all_gather_non_finite(/*trained_too=*/false); }

  /// Collective. Why the weights are unsound, with the fix; empty if they are sound. The last step must have been read.
  std::string fault() const {
    std::vector<std::string> broken;
    std::ranges::set_difference(all_gather_non_finite(/*trained_too=*/true), state_.non_finite_constants,
                                std::back_inserter(broken));
    if (!broken.empty()) {
      return concat("the weights are not finite: ", list_of(broken, 5), ". Lower the learning rate, or check the data");
    }
    return fault_in_figures();
  }

  /// As `fault`, but without a look at the weights.
  std::string fault_in_figures() const {
    for (const std::string& fault : {too_many_skips(), divergence(), non_finite_validation()}) {
      if (!fault.empty()) {
        return fault;
      }
    }
    return "";
  }

 private:
  std::string too_many_skips() const {
    const Progress& made = state_.progress;
    const std::int64_t skipped = made.skipped_updates - (made.updates > 0 ? state_.scale_search.skips : 0);
    if (static_cast<double>(skipped) <= options_.max_skipped_share * static_cast<double>(skipped + made.updates)) {
      return "";
    }
    const bool searching = state_.scale_search.skips == made.skipped_updates;
    return concat(made.skipped_updates, " of its ", made.skipped_updates + made.updates, " updates were skipped. ",
                  searching ? "The loss scale was still too high: lower init_scale, or train for longer"
                            : "Mend the cause that the notices of the skips name, or raise max_skipped_share");
  }

  /// Pretrained weights that the checkpoint policy has kept compete with the later weights in validation instead. Other
  /// pretrained weights may start with a loss that is far below that of an ordinary batch, so their limit is higher.
  /// Neither holds for weights with a random part, which are of no use untrained.
  std::string divergence() const {
    const LossTrend& trend = state_.loss_trend;
    const double growth = options_.max_loss_growth * (state_.pretrained ? 10 : 1);
    const bool competes = state_.pretrained && state_.initial_weights_kept && state_.valid;
    if (growth == 0 || competes || !trend.has_grown(growth)) {
      return "";
    }
    return concat(
        "it has diverged, with a loss of ", *trend.first, " in the first update and about ", trend.median(),
        " in the last ones. Lower the learning rate, or, if the loss is meant to grow, set max_loss_growth to 0");
  }

  std::string non_finite_validation() const {
    const std::string name = state_.valid ? non_finite_loss(state_.valid->metrics) : "";
    return name.empty() ? ""
                        : concat("the last validation's '", name, "' is ", state_.valid->metrics.at(name),
                                 ". Check the utterances that its warning names, and the learning rate");
  }

  /// Minus infinity is allowed in what is not trained, since a mask may be built during the run.
  std::set<std::string> all_gather_non_finite(bool trained_too) const {
    std::set<std::string> own;
    for (const NamedTensors& tensors : {strategy_.parameters(), module_.buffers()}) {
      for (const auto& [name, tensor] : tensors) {
        if (!tensor.is_floating_point() || tensor.element_size() < 2 || tensor.layout() != at::kStrided ||
            tensor.numel() == 0 || !is_persistent(tensor) || (tensor.requires_grad() && !trained_too)) {
          continue;
        }
        const at::Tensor values = tensor.detach();
        if (!((tensor.requires_grad() ? values.abs() : values).max().item<double>() < INFINITY)) {
          own.insert(name);
        }
      }
    }
    std::set<std::string> all;
    for (const nlohmann::json& theirs : communicator_.all_gather_object(own, Topic::weights)) {
      all.merge(theirs.get<std::set<std::string>>());
    }
    return all;
  }

  const FitOptions& options_;
  TrainerState& state_;
  const Strategy& strategy_;
  const ModuleView& module_;
  Communicator communicator_;
};

}  // namespace etude::detail
