// An n-gram model of token sequences, with interpolated Witten-Bell smoothing.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace asr {

/// The blank is in no transcript, so its class, 0, stands for the start and the end of one.
class NgramModel {
 public:
  NgramModel(std::int64_t classes, std::int64_t order) : classes_(classes), order_(order) {}

  std::int64_t classes() const { return classes_; }

  void add(std::span<const std::int64_t> ids) {
    for (std::int64_t place = 0; place <= std::ssize(ids); ++place) {
      const std::int64_t next = place < std::ssize(ids) ? ids[place] : 0;
      for (std::int64_t back = 0, context = 0;; ++back) {
        ++contexts_[context].counts[next];
        ++contexts_[context].total;
        if (back + 1 == order_ || back > place) {
          break;
        }
        context = contexts_[context].longer.try_emplace(before(ids.first(place), back), contexts_.size()).first->second;
        contexts_.resize(std::max<std::size_t>(contexts_.size(), context + 1));
      }
    }
  }

  /// The probability of each class after these tokens.
  std::vector<double> after(std::span<const std::int64_t> ids) const {
    std::vector<double> probabilities(classes_, 1 / static_cast<double>(classes_));
    const Context* context = contexts_.data();
    for (std::int64_t back = 0; context != nullptr && context->total > 0; ++back) {
      // A context that has had many different successors leaves more to the shorter ones.
      const auto kinds = static_cast<double>(context->counts.size());
      std::ranges::for_each(probabilities, [&](double& p) { p *= kinds / (kinds + context->total); });
      for (const auto& [next, count] : context->counts) {
        probabilities[next] += count / (kinds + context->total);
      }
      const auto longer = context->longer.find(before(ids, back));
      context = longer == context->longer.end() ? nullptr : &contexts_[longer->second];
    }
    return probabilities;
  }

 private:
  struct Context {
    std::map<std::int64_t, double> counts;
    double total = 0;
    /// The longer contexts, by the token that comes before this context.
    std::map<std::int64_t, std::int64_t> longer;
  };

  static std::int64_t before(std::span<const std::int64_t> ids, std::int64_t back) {
    return back < std::ssize(ids) ? ids[ids.size() - 1 - back] : 0;
  }

  std::int64_t classes_;
  std::int64_t order_;
  std::vector<Context> contexts_{1};  // the first is the empty one
};

}  // namespace asr
