// Optimizers that scale each element's step by the size of its past gradients.
#pragma once

#include <array>
#include <cmath>

#include "etude/core/optimizer.hpp"
#include "etude/detail/optim/unfused.hpp"
#include "etude/optim/groups.hpp"

namespace etude {

/// The options of `torch.optim.Adadelta`, with its defaults.
struct AdadeltaOptions {
  double lr = 1;
  double rho = 0.9;
  double eps = 1e-6;
  double weight_decay = 0;
  std::vector<ParamGroup> groups{};
};

/// Zeiler, 2012.
class Adadelta : public detail::UnfusedOptimizer {
 public:
  Adadelta() : Adadelta(AdadeltaOptions{}) {}
  explicit Adadelta(const AdadeltaOptions& o);

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  AdadeltaOptions options_;
};

/// The options of `torch.optim.Adagrad`, with its defaults.
struct AdagradOptions {
  double lr = 1e-2;
  double lr_decay = 0;
  double weight_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  std::vector<ParamGroup> groups{};
};

/// Duchi et al., 2011.
class Adagrad : public detail::UnfusedOptimizer {
 public:
  Adagrad() : Adagrad(AdagradOptions{}) {}
  explicit Adagrad(const AdagradOptions& o);

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  AdagradOptions options_;
};

/// The options of `torch.optim.Adamax`, with its defaults.
struct AdamaxOptions {
  double lr = 2e-3;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  std::vector<ParamGroup> groups{};
};

/// Adam with the infinity norm (Kingma and Ba, 2015).
class Adamax : public detail::UnfusedOptimizer {
 public:
  Adamax() : Adamax(AdamaxOptions{}) {}
  explicit Adamax(const AdamaxOptions& o);

  static bool accept_momentum() { return true; }

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  AdamaxOptions options_;
};

/// The options of FunASR's `fairseq_adam`, with its defaults.
struct FairseqAdamOptions {
  double lr = 1e-3;
  std::array<double, 2> adam_betas = {0.9, 0.999};
  double adam_eps = 1e-8;
  double weight_decay = 0;
  bool amsgrad = false;
  std::vector<ParamGroup> groups{};
};

/// AdamW, except that `adam_eps` is added before the bias is corrected.
class FairseqAdam : public detail::UnfusedOptimizer {
 public:
  FairseqAdam() : FairseqAdam(FairseqAdamOptions{}) {}
  explicit FairseqAdam(const FairseqAdamOptions& o);

  static bool accept_momentum() { return true; }

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  FairseqAdamOptions options_;
};

/// The options of `torch.optim.RMSprop`, with its defaults.
struct RmspropOptions {
  double lr = 1e-2;
  double alpha = 0.99;
  double eps = 1e-8;
  double weight_decay = 0;
  double momentum = 0;
  bool centered = false;
  std::vector<ParamGroup> groups{};
};

/// Tieleman and Hinton, 2012.
class Rmsprop : public detail::UnfusedOptimizer {
 public:
  Rmsprop() : Rmsprop(RmspropOptions{}) {}
  explicit Rmsprop(const RmspropOptions& o);
  bool accept_momentum();

  /// Applies one update.
  void step(const OptimizerStep& step);

 private:
  RmspropOptions options_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/detail/optim/adaptive_impl.hpp"
#endif
