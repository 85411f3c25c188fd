// The sums behind a Cmvn.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "etude/data/loader.hpp"
#include "etude/speech/cmvn.hpp"

namespace etude::detail {

/// Workers compute the features, and the sums take them in order.
class FeatureStatistics {
 public:
  FeatureStatistics(std::size_t workers, const ProgressCallback& on_progress)
      : task_(on_progress, "computing the features' statistics"), ahead_(2 * workers), pool_(workers) {}

  /// An unreadable utterance is left out.
  void add(std::function<at::Tensor()> compute) {
    pool_.submit(std::move(compute));
    sum_until(ahead_);
  }

  Cmvn finish() {
    sum_until(0);
    if (frames_ == 0) {
      throw InputError("no training recording can be read. The first: " + first_fault_);
    }
    const auto listed = [](const at::Tensor& tensor) {
      const at::Tensor values = tensor.to(at::kFloat);
      return std::vector<float>(values.data_ptr<float>(), values.data_ptr<float>() + values.numel());
    };
    const at::Tensor mean = sums_[0] / frames_;
    return {listed(mean), listed((sums_[1] / frames_ - mean.square()).clamp_min(1e-4).sqrt())};
  }

 private:
  void sum_until(std::size_t pending) {
    while (pool_.pending() > pending) {
      try {
        const at::Tensor exact = pool_.take().to(at::kDouble);
        frames_ += exact.size(0);
        sums_ = sums_ + torch::stack({exact.sum(0), exact.square().sum(0)});
      } catch (const UnreadableUtterance& fault) {
        first_fault_ = first_fault_.empty() ? fault.what() : first_fault_;
      }
      task_.advance(1, /*total=*/0);
    }
  }

  std::string first_fault_;
  std::int64_t frames_ = 0;
  at::Tensor sums_ = torch::zeros({}, at::kDouble);  // of the values, and of their squares
  ProgressTask task_;
  std::size_t ahead_;
  OrderedPool<at::Tensor> pool_;
};

}  // namespace etude::detail
