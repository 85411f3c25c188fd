// Adam and AdamW on LibTorch's fused kernels.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "etude/optim/detail/fused.hpp"

namespace etude {

/// The options of `torch.optim.Adam`, with its defaults.
struct AdamOptions {
  /// The learning rate, before scheduling.
  double lr = 1e-3;
  /// The shares of the first and the second moment that each update keeps.
  std::array<double, 2> betas = {0.9, 0.999};
  /// Keeps the divisor from 0.
  double eps = 1e-8;
  /// The weight decay, applied as in PyTorch's optimizer of this name.
  double weight_decay = 0;
  /// Divide by the largest second moment so far.
  bool amsgrad = false;
  /// Parameters that take another rate or weight decay.
  std::vector<ParamGroup> groups{};
};

/// The options of `torch.optim.AdamW`, with its defaults.
struct AdamWOptions {
  /// The learning rate, before scheduling.
  double lr = 1e-3;
  /// The shares of the first and the second moment that each update keeps.
  std::array<double, 2> betas = {0.9, 0.999};
  /// Keeps the divisor from 0.
  double eps = 1e-8;
  /// The weight decay, applied as in PyTorch's optimizer of this name.
  double weight_decay = 1e-2;
  /// Divide by the largest second moment so far.
  bool amsgrad = false;
  /// Parameters that take another rate or weight decay.
  std::vector<ParamGroup> groups{};
};

namespace detail {

class FusedAdam : public FusedOptimizer {
 public:
  static bool accept_momentum() { return true; }

  /// Applies one update.
  void step(const OptimizerStep& step);

 protected:
  template <class Options>
  FusedAdam(const Options& options, bool decoupled)
      : FusedOptimizer(concat(decoupled ? "AdamW" : "Adam", options.amsgrad ? " with amsgrad" : ""),
                       {options.lr, options.weight_decay, options.groups}, slot_names(options.amsgrad)),
        betas_(options.betas),
        eps_(options.eps),
        amsgrad_(options.amsgrad),
        decoupled_(decoupled) {
    for (const double beta : betas_) {
      require_share("one of betas", beta);
    }
    require_non_negative("eps", eps_);
  }

 private:
  static std::vector<std::string> slot_names(bool amsgrad);

  std::array<double, 2> betas_;
  double eps_;
  bool amsgrad_;
  bool decoupled_;
};

}  // namespace detail

/// Adam, with weight decay added to the gradient.
class Adam : public detail::FusedAdam {
 public:
  Adam() : Adam(AdamOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit Adam(const AdamOptions& options);
};

/// Adam with decoupled weight decay.
class AdamW : public detail::FusedAdam {
 public:
  AdamW() : AdamW(AdamWOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit AdamW(const AdamWOptions& options);
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/adam_impl.hpp"
#endif
