// A loss of several terms, each of which is a mean over something else.
#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "etude/loop/metrics/batch_outputs.hpp"
#include "etude/policy/communicator.hpp"

namespace etude::detail {

/// Collective. Each term's weight over one window on all ranks. `window` has the batches that this rank could take.
inline TermWeights all_reduce_term_weights(const std::vector<BatchInfo>& window, bool stop_with_shortest,
                                           const Communicator& communicator) {
  nlohmann::json own = nlohmann::json::array();
  for (const BatchInfo& batch : window) {
    require_term_weights(batch);
    own.push_back(batch.term_weights);
  }
  const std::vector<nlohmann::json> all = communicator.all_gather_object(std::move(own), Topic::batch);
  const auto [fewest, most] = std::ranges::minmax_element(all, {}, &nlohmann::json::size);
  const std::size_t micro_batches = stop_with_shortest ? fewest->size() : most->size();
  // In the order of the batches, so that the sums do not depend on the number of ranks.
  TermWeights totals;
  for (std::size_t batch = 0; batch < micro_batches; ++batch) {
    for (const nlohmann::json& theirs : all) {
      for (const auto& [name, weight] : batch < theirs.size() ? theirs[batch].get<TermWeights>() : TermWeights{}) {
        totals[name] += weight;
      }
    }
  }
  return totals;
}

/// This batch's share of the window's loss: the sum of scale x loss x weight / total weight over its terms. The shares
/// of all batches add up to the loss of the joined batch. It is undefined if no term has weight here.
inline at::Tensor share_of_loss(const StepOutput& output, const BatchInfo& batch, const TermWeights& totals) {
  require_terms(output, batch);
  const bool is_whole = output.terms.contains(kWholeLoss);
  at::Tensor share;
  for (const auto& [name, weight] : batch.term_weights) {
    if (weight == 0 || (name == kWholeLoss) != is_whole) {
      continue;
    }
    if (!output.terms.contains(name)) {
      throw Error(concat("term_weights gives '", name, "' the weight ", weight, " for ", batch.describe(),
                         ", but the model has returned no such term: return it in `terms`, or give it the weight 0"));
    }
    const LossTerm& term = output.terms.at(name);
    if (!term.loss.defined()) {
      continue;  // a whole loss that the step has left out
    }
    const at::Tensor wide = term.loss.squeeze().to(at::promote_types(term.loss.scalar_type(), at::kFloat));
    const at::Tensor part = wide * (term.scale * weight / totals.at(name));
    share = share.defined() ? share + part : part;
  }
  return share;
}

}  // namespace etude::detail
