// The probability under CTC that a transcript begins with some tokens (Watanabe et al., 2017).
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace etude::detail {

class CtcPrefixScorer {
 public:
  /// The log-probabilities that the first t steps spell exactly the prefix, for each t from 0.
  struct Prefix {
    /// Over the paths that end on a blank.
    std::vector<double> on_blank{};
    /// Over all paths.
    std::vector<double> total{};
    std::int64_t last = -1;
  };

  /// Finite, so that a hypothesis which CTC cannot spell still ranks.
  static constexpr double kImpossible = -1e10;

  /// `log_probs` is [steps, vocabulary].
  CtcPrefixScorer(const at::Tensor& log_probs, std::int64_t blank)
      : by_token_(log_probs.to(at::kCPU, at::kFloat).t().contiguous()), steps_(log_probs.size(0)), blank_(blank) {}

  Prefix empty() const {
    Prefix prefix{.on_blank = {0}};
    const float* blanks = row(blank_);
    for (std::int64_t t = 0; t < steps_; ++t) {
      prefix.on_blank.push_back(prefix.on_blank.back() + blanks[t]);
    }
    prefix.total = prefix.on_blank;
    return prefix;
  }

  /// The log-probability of all transcripts that begin with the prefix and then the token.
  double score(const Prefix& prefix, std::int64_t token) const {
    if (token == blank_) {
      return kImpossible;
    }
    const double* before = starts_of(prefix, token);
    const float* own = row(token);
    double sum = kImpossible;
    for (std::int64_t t = 0; t < steps_; ++t) {
      sum = log_add(sum, before[t] + own[t]);
    }
    return sum;
  }

  /// The log-probability that the prefix is the whole transcript.
  static double final_score(const Prefix& prefix) { return prefix.total.back(); }

  Prefix extended(const Prefix& prefix, std::int64_t token) const {
    Prefix longer{std::vector(steps_ + 1, kImpossible), std::vector(steps_ + 1, kImpossible), token};
    const double* before = starts_of(prefix, token);
    const float* own = row(token);
    const float* blanks = row(blank_);
    double on_token = kImpossible;
    for (std::int64_t t = 0; t < steps_; ++t) {
      on_token = log_add(on_token, before[t]) + own[t];
      longer.on_blank[t + 1] = longer.total[t] + blanks[t];
      longer.total[t + 1] = log_add(on_token, longer.on_blank[t + 1]);
    }
    return longer;
  }

 private:
  static double log_add(double a, double b) {
    const double high = a > b ? a : b;
    const double gap = (a > b ? b : a) - high;
    return gap > -30 ? high + std::log1p(std::exp(gap)) : high;
  }

  /// A repeated token can only start after a blank.
  static const double* starts_of(const Prefix& prefix, std::int64_t token) {
    return (token == prefix.last ? prefix.on_blank : prefix.total).data();
  }

  const float* row(std::int64_t token) const { return by_token_.const_data_ptr<float>() + (token * steps_); }

  at::Tensor by_token_;
  std::int64_t steps_;
  std::int64_t blank_;
};

}  // namespace etude::detail
