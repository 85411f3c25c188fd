// CTC's prefix beam search with a language model (Hannun et al., 2014).
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "asr/own/language_model.hpp"

namespace asr {

struct SearchOptions {
  /// A manifest whose transcripts make the language model. Without one, decoding is greedy.
  std::filesystem::path lm{};
  std::int64_t lm_order = 5;
  double lm_weight = 0.6;
  double token_bonus = 1.5;
  std::int64_t beam_size = 32;
};

/// A transcript's score is its log-probability under CTC, plus `lm_weight` times that under the language model, plus
/// `token_bonus` for each token.
class BeamSearch {
 public:
  BeamSearch(NgramModel language, SearchOptions options)
      : language_(std::move(language)), options_(std::move(options)) {}

  /// The best transcript of one utterance's probabilities, [frames, classes], whose class 0 is the blank.
  std::vector<std::int64_t> operator()(std::span<const double> probabilities) const {
    Beam beam{{{}, {.on_blank = 1}}};
    for (std::size_t place = 0; place < probabilities.size(); place += language_.classes()) {
      beam = best_of(extended(beam, &probabilities[place]));
    }
    const auto final_score = [&](const auto& entry) {
      return entry.second.total() * std::pow(language_.after(entry.first)[0], options_.lm_weight);
    };
    return beam.empty() ? std::vector<std::int64_t>{} : std::ranges::max_element(beam, {}, final_score)->first;
  }

 private:
  /// The exponential of a prefix's score, over the paths that end on a blank, and over those that end on its last
  /// token.
  struct Paths {
    double on_blank = 0;
    double on_token = 0;
    double total() const { return on_blank + on_token; }
  };
  using Beam = std::map<std::vector<std::int64_t>, Paths>;

  /// A class that is less likely than this at a frame starts no token there.
  static constexpr double kLeastProbability = 1e-7;

  Beam extended(const Beam& beam, const double* frame) const {
    Beam next;
    for (const auto& [prefix, paths] : beam) {
      const std::int64_t last = prefix.empty() ? 0 : prefix.back();
      next[prefix].on_blank += paths.total() * frame[0];
      next[prefix].on_token += paths.on_token * frame[last];
      const std::vector<double> expected = language_.after(prefix);
      std::vector<std::int64_t> longer = prefix;
      longer.push_back(0);
      for (std::int64_t token = 1; token < std::ssize(expected); ++token) {
        if (frame[token] > kLeastProbability) {
          longer.back() = token;
          next[longer].on_token += (token == last ? paths.on_blank : paths.total()) * frame[token] *
                                   std::pow(expected[token], options_.lm_weight) * std::exp(options_.token_bonus);
        }
      }
    }
    return next;
  }

  /// The scores are scaled so that the best has a total of 1, which keeps the others within a double's range.
  Beam best_of(Beam beam) const {
    std::erase_if(beam, [](const auto& entry) { return !(entry.second.total() > 0); });
    std::vector<std::pair<std::vector<std::int64_t>, Paths>> ranked(beam.begin(), beam.end());
    std::ranges::stable_sort(ranked, std::greater{}, [](const auto& entry) { return entry.second.total(); });
    beam.clear();
    for (std::int64_t i = 0; i < std::min(options_.beam_size, std::ssize(ranked)); ++i) {
      const double best = ranked.front().second.total();
      beam[ranked[i].first] = {ranked[i].second.on_blank / best, ranked[i].second.on_token / best};
    }
    return beam;
  }

  NgramModel language_;
  SearchOptions options_;
};

}  // namespace asr
