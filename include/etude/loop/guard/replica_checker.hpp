// Checks that the copies of each weight agree: those on the ranks, and a working copy with its master.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "etude/loop/update/grad_norm.hpp"
#include "etude/policy/strategy.hpp"

namespace etude::detail {

/// Comparing values waits for the device. So values are compared where the loop waits anyway, and otherwise only after
/// a weight's first, second, fourth, eighth edit, and so on.
class ReplicaChecker {
 public:
  ReplicaChecker(NamedTensors weights, const Strategy& strategy, const World& world)
      : weights_(std::move(weights)),
        strategy_(strategy),
        traits_(strategy.traits()),
        communicator_(world),
        edits_(weights_.size()) {}

  [[noreturn]] static void refuse_lost_edit(const std::string& name) {
    throw Error("'" + name + "' has been edited, but the optimizer steps a copy of it that is sharded, offloaded or " +
                "in fp32, so the edit would be lost: use DdpPolicy, with the default working_dtype");
  }

  /// Takes the values now, since a sharded step would overwrite them.
  void note_edit(std::size_t index) {
    if (traits_.equal_weights && communicator_.size() > 1) {
      const bool due = std::has_single_bit(++edits_[index]);
      if (at::Tensor& digest = edited_[index]; due) {
        digest = digest_of(index);
      }
    }
  }

  bool has_edits() const { return !edited_.empty(); }

  /// Collective. Call it when any rank `has_edits`.
  void all_gather_edits() {
    const std::vector<Digests> all = all_gather(std::exchange(edited_, {}));
    std::map<std::size_t, at::Tensor> uneven;
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      for (const auto& entry : all[rank]) {
        const std::size_t index = entry.first;
        if (std::ranges::all_of(all, [&](const Digests& other) { return other.contains(index); })) {
          continue;
        }
        if (strategy_.slice(index)) {
          refuse_difference(index, concat("has been edited on rank ", rank, ", but not on all ranks"));
        }
        uneven[index] = digest_of(index);
      }
    }
    require_equal(all);
    if (!uneven.empty()) {
      require_equal(all_gather(uneven));
    }
  }

  /// Collective. Call it after the strategy's `synchronize`.
  void all_gather_weights() const {
    std::map<std::size_t, at::Tensor> digests;
    for (std::size_t i = 0; i < weights_.size(); ++i) {
      if (!strategy_.slice(i) && communicator_.size() > 1) {
        digests[i] = digest_of(i);
      } else if (strategy_.slice(i) && !traits_.weights_move) {
        require_master_matches(i);
      }
    }
    if (communicator_.size() > 1) {
      require_equal(all_gather(digests));
    }
  }

 private:
  /// By the weight's index: its size, its norm and its sum. The list is empty if no digest was due.
  using Digests = std::map<std::size_t, std::vector<double>>;

  at::Tensor digest_of(std::size_t index) const {
    const at::Tensor weight = weights_[index].second.detach();
    if (!weight.is_floating_point() || weight.layout() != at::kStrided || !weight.is_non_overlapping_and_dense()) {
      return {};
    }
    const at::Tensor norm = norms_of({weight}, 2);
    const at::Tensor sum = weight.sum(at::promote_types(weight.scalar_type(), at::kFloat)).to(at::kDouble).view({1});
    return at::cat({at::full_like(norm, weight.numel()), norm, sum});
  }

  std::vector<Digests> all_gather(const std::map<std::size_t, at::Tensor>& own) const {
    Digests read;
    for (const auto& [index, digest] : own) {
      const at::Tensor host = digest.defined() ? digest.cpu() : at::empty({0}, at::kDouble);
      read[index].assign(host.data_ptr<double>(), host.data_ptr<double>() + host.numel());
    }
    const std::vector<nlohmann::json> all = communicator_.all_gather_object(read, Topic::weights);
    std::vector<Digests> digests(all.size());
    std::ranges::transform(all, digests.begin(), [](const nlohmann::json& one) { return one.get<Digests>(); });
    return digests;
  }

  /// Unlike processors round differently, so the figures need only be close. A frozen table that has grown to fit a
  /// rank's batches cannot be compared.
  void require_equal(const std::vector<Digests>& all) const {
    for (const auto& [index, first] : all.front()) {
      for (std::size_t rank = 1; rank < all.size() && !first.empty(); ++rank) {
        const auto other = all[rank].find(index);
        if (other == all[rank].end() || other->second.empty() || other->second[0] != first[0]) {
          continue;
        }
        const double tolerance = 1e-4 * first[1];
        if (std::abs(other->second[1] - first[1]) > tolerance ||
            std::abs(other->second[2] - first[2]) > tolerance + (1e-5 * std::abs(first[2]))) {
          refuse_difference(index, concat("differs between rank 0 and rank ", rank));
        }
      }
    }
  }

  [[noreturn]] void refuse_difference(std::size_t index, const std::string& how) const {
    throw Error(concat("'", weights_[index].first, "' ", how, ": edit a parameter alike on all ranks, by nothing that ",
                       "depends on a rank's batches or on its random generator, or register the tensor as a buffer. ",
                       "Under a parallel policy of your own, check that it sums the gradients over the ranks"));
  }

  void require_master_matches(std::size_t index) const {
    const at::Tensor working = weights_[index].second.detach();
    const at::Tensor master = strategy_.parameters()[index].second.detach();
    if (working.is_alias_of(master)) {
      return;
    }
    const at::Tensor own = working.reshape(-1).narrow(0, strategy_.slice(index)->begin, master.numel());
    if (!own.allclose(master.to(own.options()), 0, 0, /*equal_nan=*/true)) {
      refuse_lost_edit(weights_[index].first);
    }
  }

  NamedTensors weights_;
  const Strategy& strategy_;
  StrategyTraits traits_;
  Communicator communicator_;
  std::vector<std::uint64_t> edits_;
  std::map<std::size_t, at::Tensor> edited_;  // since the last exchange, each with its digest if that was due
};

}  // namespace etude::detail
