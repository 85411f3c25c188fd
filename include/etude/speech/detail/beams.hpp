// One utterance's hypotheses during a search, under each set of rules.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "etude/speech/detail/ctc_prefix_scorer.hpp"
#include "etude/speech/search_options.hpp"

namespace etude::detail {

/// One of a hypothesis's likeliest next tokens.
struct Continuation {
  std::int64_t parent = 0;
  std::int64_t token = 0;
  /// The decoder's log-probability of the hypothesis with this token.
  double log_prob = 0;
  /// What the beam ranks by.
  double score = log_prob;
};

struct Hypothesis {
  TokenIds tokens{};
  std::int64_t parent = 0;
  double log_prob = 0;
};

class Beam {
 public:
  Beam(const SearchOptions& options, std::int64_t max_tokens) : options_(options), max_tokens_(max_tokens) {}
  virtual ~Beam() = default;

  /// Empty once the search is over.
  const std::vector<Hypothesis>& running() const { return running_; }
  TokenIds best() const { return best_; }

  /// Without any continuation, the search ends with the tokens so far.
  void advance(std::vector<Continuation> continuations) {
    if (continuations.empty() && !best_score_) {
      best_ = running_.front().tokens;
    }
    ++length_;
    running_ = next_running(std::move(continuations), length_ >= max_tokens_);
  }

 protected:
  const SearchOptions& options() const { return options_; }
  /// The number of tokens in each continuation.
  std::int64_t length() const { return length_; }
  std::optional<double> best_score() const { return best_score_; }

  static void sort(std::vector<Continuation>& continuations) {
    std::ranges::stable_sort(continuations, std::greater{}, &Continuation::score);
  }

  Hypothesis joined(const Continuation& next) const {
    Hypothesis longer{running_[next.parent].tokens, next.parent, next.log_prob};
    if (next.token != options_.end_id) {
      longer.tokens.push_back(next.token);
    }
    return longer;
  }

  void finish(const Continuation& last, double score) {
    if (!best_score_ || score > *best_score_) {
      best_score_ = score;
      best_ = joined(last).tokens;
    }
  }

 private:
  virtual std::vector<Hypothesis> next_running(std::vector<Continuation> continuations, bool is_last) = 0;

  const SearchOptions& options_;
  std::int64_t max_tokens_;
  std::int64_t length_ = 0;
  std::vector<Hypothesis> running_{Hypothesis{}};
  TokenIds best_;
  std::optional<double> best_score_;
};

/// The beam of transformers' `generate`, without `early_stopping`.
class TransformersBeam final : public Beam {
 public:
  using Beam::Beam;

 private:
  std::vector<Hypothesis> next_running(std::vector<Continuation> continuations, bool is_last) override {
    sort(continuations);
    const std::int64_t size = options().beam_size;
    const double divisor = std::pow(static_cast<double>(length()), options().length_penalty);
    std::vector<Hypothesis> next;
    for (std::int64_t rank = 0; rank < std::ssize(continuations) && std::ssize(next) < size; ++rank) {
      const Continuation& continuation = continuations[rank];
      if (!is_last && continuation.token != options().end_id) {
        next.push_back(joined(continuation));
      } else if (rank < size) {
        finish(continuation, continuation.score / divisor);
        finished_.push_back(continuation.score / divisor);
      }
    }
    std::ranges::sort(finished_, std::greater{});
    if (std::ssize(finished_) >= size && !next.empty() && next.front().log_prob / divisor <= finished_[size - 1]) {
      next.clear();
    }
    return next;
  }

  std::vector<double> finished_;
};

/// The beam of ESPnet and FunASR. With a size of 1 and no CTC, that is the greedy search.
class EspnetBeam final : public Beam {
 public:
  EspnetBeam(const SearchOptions& options, const SearchInput& input, bool with_ctc) : Beam(options, input.max_tokens) {
    if (with_ctc) {
      prefixes_.push_back(ctc_.emplace(input.ctc_log_probs, options.blank_id).empty());
    }
  }

 private:
  std::vector<Hypothesis> next_running(std::vector<Continuation> continuations, bool is_last) override {
    for (Continuation& continuation : continuations) {
      continuation.score = score_of(continuation);
    }
    sort(continuations);
    continuations.resize(std::min(std::ssize(continuations), options().beam_size));
    std::vector<Hypothesis> next;
    std::vector<CtcPrefixScorer::Prefix> prefixes;
    for (const Continuation& continuation : continuations) {
      if (is_last || continuation.token == options().end_id) {
        finish(continuation, continuation.score);
        best_of_length_.try_emplace(length(), continuation.score);
        continue;
      }
      next.push_back(joined(continuation));
      if (ctc_) {
        prefixes.push_back(ctc_->extended(prefixes_[continuation.parent], continuation.token));
      }
    }
    prefixes_ = std::move(prefixes);
    if (options().detect_end && is_hopeless(length() - 2) && is_hopeless(length() - 3) && is_hopeless(length() - 4)) {
      next.clear();
    }
    return next;
  }

  double score_of(const Continuation& continuation) const {
    const double bonus = options().token_bonus * static_cast<double>(length());
    if (!ctc_) {
      return continuation.log_prob + bonus;
    }
    const CtcPrefixScorer::Prefix& prefix = prefixes_[continuation.parent];
    const double ctc = continuation.token == options().end_id ? CtcPrefixScorer::final_score(prefix)
                                                              : ctc_->score(prefix, continuation.token);
    return std::lerp(continuation.log_prob, std::isfinite(ctc) ? ctc : CtcPrefixScorer::kImpossible,
                     options().ctc_weight) +
           bonus;
  }

  bool is_hopeless(std::int64_t tokens) const {
    const auto found = best_of_length_.find(tokens);
    return found != best_of_length_.end() && found->second < best_score().value() - 10;
  }

  std::optional<CtcPrefixScorer> ctc_;
  std::vector<CtcPrefixScorer::Prefix> prefixes_;
  /// The best score among the finished hypotheses of each length.
  std::map<std::int64_t, double> best_of_length_;
};

}  // namespace etude::detail
