// Adam and AdamW on LibTorch's fused kernels.
#pragma once

#include <array>
#include <vector>

#include "etude/optim/detail/fused_adam.hpp"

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

/// Adam, with weight decay added to the gradient.
class Adam : public detail::FusedAdam {
 public:
  Adam() : Adam(AdamOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit Adam(const AdamOptions& options) : FusedAdam(options, /*decoupled=*/false) {}
};

/// Adam with decoupled weight decay.
class AdamW : public detail::FusedAdam {
 public:
  AdamW() : AdamW(AdamWOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit AdamW(const AdamWOptions& options) : FusedAdam(options, /*decoupled=*/true) {}
};

}  // namespace etude
