// The searches over a decoder, against brute force on small seeded tables.
#include "etude/speech/search.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

using etude::TokenIds;

/// Its tokens are the blank 0, the letters 1 and 2, and the end 3. A prompt is the seed of its utterance's table.
class TableDecoder final : public etude::StepDecoder {
 public:
  static constexpr std::int64_t kEnd = 3;
  static constexpr std::int64_t kLongest = 4;

  /// The history begins with the prompt. Only the end can follow kLongest letters.
  static std::vector<double> log_probs(const TokenIds& history) {
    std::uint64_t seed = 0;
    for (const std::int64_t token : history) {
      seed = (seed * 5) + token + 1;
    }
    etude::Rng rng((seed * 8) + history.size());
    const double letters = std::ssize(history) > kLongest ? 0 : 1;
    std::vector<double> weights{0, letters * rng.uniform(0, 1), letters * rng.uniform(0, 1), rng.uniform(0, 0.6)};
    const double sum = weights[1] + weights[2] + weights[3];
    std::ranges::transform(weights, weights.begin(), [sum](double weight) { return std::log(weight / sum); });
    return weights;
  }

  /// Of the letters and then the end.
  static double log_prob(std::int64_t seed, const TokenIds& letters) {
    TokenIds history{seed};
    double sum = 0;
    for (const std::int64_t letter : letters) {
      sum += log_probs(history)[letter];
      history.push_back(letter);
    }
    return sum + log_probs(history)[kEnd];
  }

  Tensor step(const Tensor& tokens) override {
    histories_.resize(tokens.size(0), {TokenIds{}});
    batch_sizes.push_back(tokens.size(0));
    const auto given = tokens.accessor<std::int64_t, 3>();
    std::vector<double> all;
    for (std::int64_t row = 0; row < tokens.size(0); ++row) {
      for (std::int64_t k = 0; k < tokens.size(1); ++k) {
        histories_[row].at(k).push_back(given[row][k][0]);
        std::ranges::copy(log_probs(histories_[row][k]), std::back_inserter(all));
      }
    }
    return torch::tensor(all, torch::kDouble).view({tokens.size(0), tokens.size(1), 4});
  }

  void select(const std::vector<std::int64_t>& utterances, const Tensor& parents) override {
    std::vector<std::vector<TokenIds>> kept(utterances.size());
    const auto chosen = parents.accessor<std::int64_t, 2>();
    for (std::int64_t row = 0; row < parents.size(0); ++row) {
      for (std::int64_t k = 0; k < parents.size(1); ++k) {
        kept[row].push_back(histories_.at(utterances[row]).at(chosen[row][k]));
      }
    }
    histories_ = std::move(kept);
  }

  std::vector<std::int64_t> batch_sizes;

 private:
  std::vector<std::vector<TokenIds>> histories_;
};

std::vector<etude::SearchInput> table_inputs(std::int64_t max_tokens = 9) {
  std::vector<etude::SearchInput> inputs;
  for (std::int64_t seed = 0; seed < 16; ++seed) {
    etude::Rng rng(seed);
    inputs.push_back({{seed}, max_tokens, (2 * torch::randn({3 + (seed % 5), 4}, rng.generator())).log_softmax(1)});
  }
  return inputs;
}

std::vector<TokenIds> search_table(const std::vector<etude::SearchInput>& inputs, etude::SearchOptions options) {
  TableDecoder decoder;
  options.end_id = TableDecoder::kEnd;
  return etude::search_tokens(decoder, inputs, options);
}

TokenIds best_by_brute_force(const std::function<double(const TokenIds&)>& score) {
  std::map<double, TokenIds> by_score;
  for (std::int64_t number = 1; number < 32; ++number) {  // its binary digits, after the first, are the letters
    TokenIds letters;
    for (std::int64_t rest = number; rest > 1; rest /= 2) {
      letters.push_back(1 + (rest % 2));
    }
    by_score[score(letters)] = letters;
  }
  return by_score.rbegin()->second;
}

TEST_CASE("a greedy search takes the likeliest allowed token, and drops finished utterances from the batch") {
  const std::vector<etude::SearchInput> inputs = table_inputs(/*max_tokens=*/3);
  TableDecoder decoder;
  const std::vector<TokenIds> found =
      etude::search_tokens(decoder, inputs, {.end_id = TableDecoder::kEnd, .begin_suppress_ids = {2}});
  std::vector<std::int64_t> batch_sizes(3);
  for (std::int64_t seed = 0; seed < std::ssize(inputs); ++seed) {
    TokenIds history{seed};
    for (std::size_t step = 0; step < 3 && history.size() > step; ++step) {
      ++batch_sizes[step];
      std::vector<double> scores = TableDecoder::log_probs(history);
      scores[2] -= step == 0 ? 1e9 : 0;
      if (const std::int64_t best = std::ranges::max_element(scores) - scores.begin(); best != TableDecoder::kEnd) {
        history.push_back(best);
      }
    }
    CHECK(found[seed] == TokenIds(history.begin() + 1, history.end()));
  }
  CHECK(decoder.batch_sizes == batch_sizes);
  CHECK(batch_sizes.back() < batch_sizes.front());
  for (const TokenIds& tokens : search_table(inputs, {.suppress_ids = {1, TableDecoder::kEnd}})) {
    CHECK(tokens == TokenIds{2, 2, 2});
  }
}

TEST_CASE("a wide beam in transformers' style finds the best score for each token") {
  for (const double penalty : {0.0, 1.0, 2.0}) {
    const std::vector<TokenIds> found = search_table(table_inputs(), {.beam_size = 32, .length_penalty = penalty});
    for (std::int64_t seed = 0; seed < std::ssize(found); ++seed) {
      CHECK(found[seed] == best_by_brute_force([&](const TokenIds& letters) {
              return TableDecoder::log_prob(seed, letters) / std::pow(letters.size() + 1, penalty);
            }));
    }
  }
}

TEST_CASE("a wide beam in ESPnet's style finds the best joint score, by PyTorch's CTC") {
  const std::vector<etude::SearchInput> inputs = table_inputs();
  for (const double weight : {0.0, 0.4, 1.0}) {
    const std::vector<TokenIds> found = search_table(
        inputs, {.beam_size = 32, .style = etude::BeamStyle::espnet, .ctc_weight = weight, .token_bonus = 0.7});
    for (std::int64_t seed = 0; seed < std::ssize(found); ++seed) {
      const Tensor ctc = inputs[seed].ctc_log_probs.unsqueeze(1);
      CHECK(found[seed] == best_by_brute_force([&](const TokenIds& letters) {
              const Tensor loss = torch::ctc_loss(ctc, torch::tensor(letters, torch::kLong), TokenIds{ctc.size(0)},
                                                  TokenIds{std::ssize(letters)}, 0, at::Reduction::Sum);
              return std::lerp(TableDecoder::log_prob(seed, letters), -std::min(loss.item<double>(), 1e9), weight) +
                     (0.7 * static_cast<double>(letters.size()));
            }));
    }
  }
}

TEST_CASE("a narrow beam gives an utterance the same tokens in a batch as alone") {
  const std::vector<etude::SearchInput> inputs = table_inputs();
  for (const etude::SearchOptions& options :
       {etude::SearchOptions{.beam_size = 2}, {.beam_size = 3, .style = etude::BeamStyle::espnet, .ctc_weight = 0.5}}) {
    const std::vector<TokenIds> together = search_table(inputs, options);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      CHECK(search_table({inputs[i]}, options).front() == together[i]);
    }
    CHECK(together != search_table(inputs, {}));
  }
}

/// Gives the same scores at every step.
class StuckDecoder final : public etude::StepDecoder {
 public:
  explicit StuckDecoder(Tensor scores) : scores_(std::move(scores)) {}
  Tensor step(const Tensor& tokens) override { return scores_.expand({tokens.size(0), tokens.size(1), -1}); }
  void select(const std::vector<std::int64_t>& /*utterances*/, const Tensor& /*parents*/) override {}

 private:
  Tensor scores_;
};

TEST_CASE("a search over a decoder that never ends, or has diverged, is short") {
  const std::vector<etude::SearchInput> inputs(2, {{0}, 40});
  StuckDecoder stuck(torch::tensor({-9.0, -0.1}));
  CHECK(etude::search_tokens(stuck, inputs, {}).back() == TokenIds(40, 1));
  CHECK(etude::search_tokens(stuck, {{{0}, 2}, {{0}, 40}}, {}).back() == TokenIds(40, 1));
  StuckDecoder diverged(torch::full({2}, std::nan("")));
  for (const std::int64_t beam_size : {1, 2}) {
    CHECK(etude::search_tokens(diverged, inputs, {.beam_size = beam_size}) == std::vector<TokenIds>(2));
  }
  CHECK_THROWS_WITH(etude::search_tokens(stuck, inputs, {.suppress_ids = {2}}), ContainsSubstring("decoder's 2"));
  CHECK_THROWS_WITH(etude::search_tokens(stuck, {{{0}, 4}, {{0, 1}, 4}}, {}), ContainsSubstring("prompt"));
}

}  // namespace
}  // namespace testing
