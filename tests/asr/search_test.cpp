// The language model and the beam search of `etude-asr decode --lm`.
#include "asr/own/beam_search.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

using Ids = std::vector<std::int64_t>;

asr::NgramModel small_language(std::int64_t order) {
  asr::NgramModel language(3, order);
  for (const Ids& ids : {Ids{1, 2}, Ids{1, 1}, Ids{2}}) {
    language.add(ids);
  }
  return language;
}

TEST_CASE("the n-gram model follows Witten and Bell's formula") {
  // Of the 8 events, 3 are ends, 3 are token 1 and 2 are token 2. After token 1 come each of the three once.
  const double unigram = (2 + 1.0) / (8 + 3);
  CHECK(small_language(1).after(Ids{1})[2] == Approx(unigram));
  const double bigram = (1 + (3 * unigram)) / (3 + 3);
  CHECK(small_language(2).after(Ids{1})[2] == Approx(bigram));
  CHECK(small_language(9).after(Ids{1})[2] == Approx((1 + (2 * bigram)) / (2 + 2)));  // it is the first token too
  CHECK(small_language(9).after(Ids{2, 1})[2] == Approx(bigram));
  CHECK(small_language(2).after({})[0] == Approx(2 * (4.0 / 11) / (3 + 2)));
}

TEST_CASE("a wide beam finds the transcript with the best score, by PyTorch's CTC") {
  const asr::NgramModel language = small_language(3);
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    etude::Rng rng(seed);
    const asr::SearchOptions options{
        .lm_weight = rng.uniform(0, 2), .token_bonus = rng.uniform(-1, 3), .beam_size = 64};
    const Tensor probabilities = torch::randn({5, 3}, rng.generator(), torch::kDouble).softmax(1);
    std::map<double, Ids> by_score;
    for (std::int64_t number = 1; number < 64; ++number) {  // its binary digits, after the first, are the tokens
      Ids ids;
      double score = 0;
      for (std::int64_t rest = number; rest > 1; rest /= 2) {
        score += (options.lm_weight * std::log(language.after(ids)[1 + (rest % 2)])) + options.token_bonus;
        ids.push_back(1 + (rest % 2));
      }
      const Tensor loss = torch::ctc_loss(probabilities.log().unsqueeze(1), torch::tensor(ids, torch::kLong), Ids{5},
                                          Ids{std::ssize(ids)}, 0, at::Reduction::Sum);
      by_score[score + (options.lm_weight * std::log(language.after(ids)[0])) - loss.item<double>()] = ids;
    }
    CHECK(asr::BeamSearch(language, options)({probabilities.data_ptr<double>(), 15}) == by_score.rbegin()->second);
  }
}

}  // namespace
}  // namespace testing
