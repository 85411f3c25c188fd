// Muon (Jordan et al., 2024) for a model's matrices, with AdamW for its other parameters.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "etude/optim/adam.hpp"

namespace etude {

/// The factor for the rate of a matrix with r rows and c columns.
enum class AdjustLr : std::uint8_t {
  /// sqrt(max(1, r / c)).
  original,
  /// 0.2 sqrt(max(r, c)), with which a rate and a weight decay that suit AdamW suit Muon too.
  match_rms_adamw,
  /// sqrt(r / c).
  spectral_unclamped,
};

/// The options of `torch.optim.Muon`, with its defaults, and then etude's own.
struct MuonOptions {
  /// The learning rate, before scheduling.
  double lr = 1e-3;
  /// The weight decay, applied as in PyTorch's optimizer of this name.
  double weight_decay = 0.1;
  /// The share of the last direction that each update keeps.
  double momentum = 0.95;
  /// Use Nesterov's momentum.
  bool nesterov = true;
  /// The coefficients of the Newton-Schulz polynomial.
  std::array<double, 3> ns_coefficients = {3.4445, -4.775, 2.0315};
  /// Keeps the first division, by the matrix's norm, from 0.
  double eps = 1e-7;
  /// The number of Newton-Schulz steps.
  std::int64_t ns_steps = 5;
  /// How the rate is scaled by a matrix's shape.
  AdjustLr adjust_lr_fn = AdjustLr::original;
  /// The precision of the Newton-Schulz steps: PyTorch's `kBFloat16`, or `kFloat32`, which rounds less and is faster
  /// on a CPU without bf16 instructions.
  at::ScalarType ns_dtype = at::kBFloat16;
  /// Groups of the matrices.
  std::vector<ParamGroup> groups{};
  /// Matrices that AdamW is to train, named as in a ParamGroup. Embeddings and the output layer belong here.
  std::vector<std::string> exclude{};
  /// AdamW's options, for the excluded matrices and for the parameters that are not matrices.
  AdamWOptions adamw{};
};

/// Steps each matrix along its orthogonalised momentum. It needs whole matrices, so a policy that shards them, or has a
/// `working_dtype`, refuses it.
class Muon {
 public:
  Muon() : Muon(MuonOptions{}) {}
  /// Throws InputError for an option that is out of range.
  explicit Muon(const MuonOptions& options);

  /// Starts afresh on these parameters, of which at least one must be a matrix for Muon.
  void bind(const NamedTensors& parameters, const TiedNames& tied = {});

  /// The rates of the matrices' groups, and then those of AdamW's.
  std::vector<double> base_rates() const;

  /// Applies one update, and overwrites the gradients.
  void step(const OptimizerStep& step);
  /// Lets a scheduler set the momentum, and gives true.
  static bool accept_momentum() { return true; }
  /// For the trainer alone.
  std::vector<detail::GroupInfo> groups(detail::Internal key) const;

  /// A matrix has the tensor `<name>/momentum_buffer`, and any other parameter has AdamW's.
  State save_state() const;
  /// Restores the state that `save_state` gave.
  void load_state(const State& state);

 private:
  /// Muon itself, on parameters that are all matrices.
  class MatrixMuon : public detail::FusedOptimizer {
   public:
    explicit MatrixMuon(const MuonOptions& options);
    void step(const OptimizerStep& step);
    const MuonOptions& options() const { return options_; }

   private:
    at::Tensor orthogonalized(const at::Tensor& updates) const;
    double rate_factor(const at::Tensor& weight) const;

    MuonOptions options_;
  };

  bool has_others() const;

  MatrixMuon matrices_;
  AdamW others_;
  std::vector<bool> is_matrix_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/optim/detail/muon_impl.hpp"
#endif
