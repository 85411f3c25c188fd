// The definitions for etude/speech/search.hpp.
#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <numeric>

#include "etude/speech/detail/beams.hpp"
#include "etude/speech/search.hpp"

namespace etude {

namespace detail {

inline void check(const SearchOptions& o) {
  require_option(o.beam_size >= 1 && o.beam_size <= 1024, "beam_size", o.beam_size, "from 1 to 1024");
  require_option(o.ctc_weight >= 0 && o.ctc_weight <= 1, "ctc_weight", o.ctc_weight, "from 0 to 1");
  require_option(o.ctc_weight == 0 || o.style == BeamStyle::espnet, "ctc_weight", o.ctc_weight,
                 "0 in transformers' style");
  require_option(std::isfinite(o.length_penalty), "length_penalty", o.length_penalty, "finite");
  require_option(std::isfinite(o.token_bonus), "token_bonus", o.token_bonus, "finite");
}

/// Drives one decoder and a beam for each of its utterances. Each step waits for the device once.
class BatchSearch {
 public:
  BatchSearch(StepDecoder& decoder, const std::vector<SearchInput>& inputs, const SearchOptions& options)
      : decoder_(decoder), inputs_(inputs), options_(options), rows_(inputs.size()) {
    std::iota(rows_.begin(), rows_.end(), 0);
    for (const SearchInput& input : inputs) {
      require_option(!input.prompt.empty() && input.prompt.size() == inputs.front().prompt.size(),
                     "the length of a prompt", input.prompt.size(), "at least 1, and the same for all utterances");
      require_option(input.max_tokens >= 1, "max_tokens", input.max_tokens, "at least 1");
      require_option(!with_ctc() || (input.ctc_log_probs.defined() && input.ctc_log_probs.dim() == 2), "ctc_weight",
                     options.ctc_weight, "0 without ctc_log_probs of [steps, vocabulary]");
      if (is_full_beam()) {
        beams_.push_back(std::make_unique<TransformersBeam>(options, input.max_tokens));
      } else {
        beams_.push_back(std::make_unique<EspnetBeam>(options, input, with_ctc()));
      }
    }
  }

  std::vector<TokenIds> run() {
    TokenIds prompts;
    for (const SearchInput& input : inputs_) {
      prompts.insert(prompts.end(), input.prompt.begin(), input.prompt.end());
    }
    at::Tensor tokens = torch::tensor(prompts, at::kLong).view({std::ssize(inputs_), 1, -1});
    for (std::int64_t length = 1; !rows_.empty(); ++length) {
      advance(allowed(decoder_.step(tokens), length == 1));
      tokens = select();
    }
    std::vector<TokenIds> found(beams_.size());
    std::ranges::transform(beams_, found.begin(), &Beam::best);
    return found;
  }

 private:
  bool with_ctc() const { return options_.beam_size > 1 && options_.ctc_weight > 0; }
  bool is_full_beam() const { return options_.beam_size > 1 && options_.style == BeamStyle::transformers; }

  /// How many next tokens of each hypothesis the beams look at.
  std::int64_t width() const {
    if (is_full_beam()) {
      return options_.beam_size + 1;  // one of them may be the end token
    }
    return with_ctc() ? options_.beam_size * 3 / 2 : options_.beam_size;
  }

  at::Tensor allowed(const at::Tensor& log_probs, bool is_first) {
    if (is_first) {
      check_vocabulary(log_probs.size(-1));
      TokenIds both = options_.suppress_ids;
      both.insert(both.end(), options_.begin_suppress_ids.begin(), options_.begin_suppress_ids.end());
      suppressed_ = torch::tensor(both, at::kLong).to(log_probs.device());
    } else {
      suppressed_ = suppressed_.narrow(0, 0, std::ssize(options_.suppress_ids));
    }
    constexpr double never = -std::numeric_limits<double>::infinity();
    return suppressed_.numel() == 0 ? log_probs : log_probs.index_fill(-1, suppressed_, never);
  }

  void check_vocabulary(std::int64_t size) const {
    const std::string within = concat("a token of the decoder's ", size);
    for (const TokenIds& ids :
         {options_.suppress_ids, options_.begin_suppress_ids, TokenIds{options_.end_id, options_.blank_id}}) {
      for (const std::int64_t id : ids) {
        require_option(id >= 0 && id < size, "a token in the search's options", id, within);
      }
    }
    for (const SearchInput& input : inputs_) {
      if (with_ctc()) {
        require_option(input.ctc_log_probs.size(1) == size, "the CTC head's vocabulary", input.ctc_log_probs.size(1),
                       "the decoder's");
      }
    }
  }

  void advance(const at::Tensor& log_probs) {
    const auto [values, ids] = log_probs.topk(std::min(width(), log_probs.size(2)), 2);
    const at::Tensor both = torch::stack({values.to(at::kDouble), ids.to(at::kDouble)}).cpu();
    const auto top = both.accessor<double, 4>();
    for (std::int64_t row = 0; row < std::ssize(rows_); ++row) {
      Beam& beam = *beams_[rows_[row]];
      std::vector<Continuation> continuations;
      for (std::int64_t parent = 0; parent < std::ssize(beam.running()); ++parent) {
        for (std::int64_t rank = 0; rank < top.size(3); ++rank) {
          if (const double log_prob = top[0][row][parent][rank]; std::isfinite(log_prob)) {
            continuations.push_back({parent, static_cast<std::int64_t>(top[1][row][parent][rank]),
                                     beam.running()[parent].log_prob + log_prob});
          }
        }
      }
      beam.advance(std::move(continuations));
    }
  }

  /// Tells the decoder what goes on, and gives the next tokens. The last row takes a finished row's place, so that a
  /// decoder has few rows to move. A beam with fewer hypotheses than another repeats its last.
  at::Tensor select() {
    std::vector<std::int64_t> kept(rows_.size());
    std::iota(kept.begin(), kept.end(), 0);
    std::size_t hypotheses = 0;
    for (std::int64_t row = std::ssize(rows_) - 1; row >= 0; --row) {
      hypotheses = std::max(hypotheses, beams_[rows_[row]]->running().size());
      if (beams_[rows_[row]]->running().empty()) {
        rows_[row] = rows_.back();
        kept[row] = kept.back();
        rows_.pop_back();
        kept.pop_back();
      }
    }
    if (rows_.empty()) {
      return {};
    }
    TokenIds parents;
    TokenIds tokens;
    for (const std::size_t utterance : rows_) {
      const std::vector<Hypothesis>& running = beams_[utterance]->running();
      for (std::size_t k = 0; k < hypotheses; ++k) {
        const Hypothesis& hypothesis = running[std::min(k, running.size() - 1)];
        parents.push_back(hypothesis.parent);
        tokens.push_back(hypothesis.tokens.back());
      }
    }
    decoder_.select(kept, torch::tensor(parents, at::kLong).view({std::ssize(rows_), -1}));
    return torch::tensor(tokens, at::kLong).view({std::ssize(rows_), -1, 1});
  }

  StepDecoder& decoder_;
  const std::vector<SearchInput>& inputs_;
  const SearchOptions& options_;
  std::vector<std::unique_ptr<Beam>> beams_;
  /// The utterance in each of the decoder's rows.
  std::vector<std::size_t> rows_;
  at::Tensor suppressed_;
};

}  // namespace detail

inline std::vector<TokenIds> search_tokens(StepDecoder& decoder, const std::vector<SearchInput>& inputs,
                                           const SearchOptions& options) {
  detail::check(options);
  const at::NoGradGuard no_grad;
  return inputs.empty() ? std::vector<TokenIds>{} : detail::BatchSearch(decoder, inputs, options).run();
}

inline std::vector<TokenIds> best_paths(const at::Tensor& scores, const at::Tensor& lengths) {
  const at::Tensor best = scores.argmax(-1).cpu().contiguous();
  const at::Tensor places = lengths.clamp(0, best.size(1)).to(at::kCPU, at::kLong);
  std::vector<TokenIds> paths;
  paths.reserve(best.size(0));
  for (std::int64_t i = 0; i < best.size(0); ++i) {
    const auto* first = best[i].const_data_ptr<std::int64_t>();
    paths.emplace_back(first, first + places[i].item<std::int64_t>());
  }
  return paths;
}

}  // namespace etude
