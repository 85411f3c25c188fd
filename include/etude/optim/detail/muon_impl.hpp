// The definitions for etude/optim/muon.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <utility>

#include "etude/core/detail/aliases.hpp"
#include "etude/optim/muon.hpp"

namespace etude {

ETUDE_INLINE Muon::MatrixMuon::MatrixMuon(const MuonOptions& options)
    : FusedOptimizer("Muon", {options.lr, options.weight_decay, options.groups}, {"momentum_buffer"}),
      options_(options) {
  detail::require_share("momentum", options.momentum);
  detail::require_option(options.eps > 0, "eps", options.eps, "positive");
  detail::require_option(options.ns_steps >= 0 && options.ns_steps < 100, "ns_steps", options.ns_steps, "from 0 to 99");
  detail::require_option(options.ns_dtype == at::kBFloat16 || options.ns_dtype == at::kFloat, "ns_dtype",
                         options.ns_dtype, "kBFloat16 or kFloat32");
}

// A skipped update has its gradients and its rates set to 0 on the device, so that the host never waits to learn of it.
ETUDE_INLINE void Muon::MatrixMuon::step(const OptimizerStep& step) {
  const at::Tensor skipped = step.skip.ne(0);
  const at::Tensor applied = 1 - step.skip;
  run(step, [&](const detail::FusedList& list, double rate, double decay) {
    const double momentum = step.momentum_or(list.group, options_.momentum);
    const at::Tensor share = applied * (1 - momentum);
    const at::Tensor kept = at::where(skipped, applied + 1, 1 - (rate * decay));
    std::map<std::pair<std::int64_t, std::int64_t>, std::vector<std::size_t>> by_shape;
    for (std::size_t i = 0; i < list.weights.size(); ++i) {
      by_shape[std::minmax({list.weights[i].size(0), list.weights[i].size(1)})].push_back(i);
    }
    // Matrices of one shape share each kernel. A tall one takes part as its transpose, whose Gram matrix is smaller.
    const auto wide = [](const at::Tensor& matrix) { return matrix.size(0) > matrix.size(1) ? matrix.t() : matrix; };
    for (const auto& [shape, members] : by_shape) {
      std::vector<at::Tensor> updates;
      for (const std::size_t i : members) {
        const at::Tensor& grad = list.grads[i].div_(step.grad_scale).masked_fill_(skipped, 0);
        const at::Tensor& buffer = list.slots[0][i].lerp_(grad, share.to(grad.dtype()));
        updates.push_back(wide(options_.nesterov ? grad.lerp_(buffer, momentum) : buffer));
      }
      const std::vector<at::Tensor> directions = orthogonalized(at::stack(updates)).mul_(applied).unbind();
      for (std::size_t k = 0; k < members.size(); ++k) {
        const at::Tensor& weight = list.weights[members[k]];
        wide(weight.mul_(kept)).add_(directions[k], -rate * rate_factor(weight));
      }
    }
  });
}

/// Newton-Schulz steps on [matrices, rows, columns], which bring each singular value near to 1.
ETUDE_INLINE at::Tensor Muon::MatrixMuon::orthogonalized(const at::Tensor& updates) const {
  const auto& [a, b, c] = options_.ns_coefficients;
  at::Tensor x = updates.to(options_.ns_dtype);
  x.div_(at::linalg_vector_norm(x, 2, {1, 2}, /*keepdim=*/true).clamp_min_(options_.eps));
  for (std::int64_t i = 0; i < options_.ns_steps; ++i) {
    const at::Tensor gram = at::bmm(x, x.mT());
    x = at::baddbmm(x, at::baddbmm(gram, gram, gram, b, c), x, a);
  }
  return x.to(updates.dtype());
}

ETUDE_INLINE double Muon::MatrixMuon::rate_factor(const at::Tensor& weight) const {
  const auto rows = static_cast<double>(weight.size(0));
  const auto columns = static_cast<double>(weight.size(1));
  if (options_.adjust_lr_fn == AdjustLr::match_rms_adamw) {
    return 0.2 * std::sqrt(std::max(rows, columns));
  }
  return std::sqrt(std::max(options_.adjust_lr_fn == AdjustLr::original ? 1.0 : 0.0, rows / columns));
}

ETUDE_INLINE Muon::Muon(const MuonOptions& options) : matrices_(options), others_(options.adamw) {}

ETUDE_INLINE void Muon::bind(const NamedTensors& parameters, const TiedNames& tied) {
  const MuonOptions& options = matrices_.options();
  detail::require_matches("Muon's exclude", options.exclude, detail::with_aliases(detail::names_of(parameters), tied));
  NamedTensors matrices;
  NamedTensors others;
  is_matrix_.clear();
  for (const auto& entry : parameters) {
    is_matrix_.push_back(entry.second.dim() == 2 && !detail::matches_parameter(options.exclude, entry.first, tied));
    (is_matrix_.back() ? matrices : others).push_back(entry);
  }
  if (matrices.empty()) {
    throw InputError("Muon has no matrix to train in this model: exclude fewer parameters, or use AdamW");
  }
  const auto require_groups = [&](const char* name, const std::vector<ParamGroup>& groups, const NamedTensors& share) {
    for (const ParamGroup& group : groups) {
      detail::require_matches(name, group.match, detail::with_aliases(detail::names_of(share), tied));
    }
  };
  try {
    require_groups("groups", options.groups, matrices);
    require_groups("adamw.groups", options.adamw.groups, others);
  } catch (const InputError& error) {
    throw InputError(detail::concat(
        "Muon's groups are for its matrices, and adamw.groups for the other parameters. Among those, ", error.what()));
  }
  matrices_.bind(matrices, tied);
  if (has_others()) {
    others_.bind(others, tied);
  }
}

ETUDE_INLINE std::vector<double> Muon::base_rates() const {
  std::vector<double> rates = matrices_.base_rates();
  if (has_others()) {
    std::ranges::copy(others_.base_rates(), std::back_inserter(rates));
  }
  return rates;
}

ETUDE_INLINE void Muon::step(const OptimizerStep& step) {
  std::vector<at::Tensor> matrices;
  std::vector<at::Tensor> others;
  for (std::size_t i = 0; i < step.grads.size(); ++i) {
    (is_matrix_[i] ? matrices : others).push_back(step.grads[i]);
  }
  matrices_.step({matrices, step.rates, step.grad_scale, step.skip, step.momenta});
  if (has_others()) {
    const std::size_t first = matrices_.options().groups.size() + 1;
    others_.step({others, step.rates.subspan(first), step.grad_scale, step.skip,
                  step.momenta.empty() ? step.momenta : step.momenta.subspan(first)});
  }
}

ETUDE_INLINE std::vector<detail::GroupInfo> Muon::groups(detail::Internal key) const {
  std::vector<detail::GroupInfo> all = matrices_.groups(key);
  if (has_others()) {
    std::ranges::copy(others_.groups(key), std::back_inserter(all));
  }
  return all;
}

ETUDE_INLINE State Muon::save_state() const {
  State state = matrices_.save_state();
  if (has_others()) {
    state.tensors.merge(others_.save_state().tensors);
  }
  return state;
}

ETUDE_INLINE void Muon::load_state(const State& state) {
  matrices_.load_state(state);
  if (has_others()) {
    others_.load_state(state);
  }
}

ETUDE_INLINE bool Muon::has_others() const { return std::ranges::count(is_matrix_, false) > 0; }

}  // namespace etude
