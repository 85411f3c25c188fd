// The hotwords of SeacoParaformer and ContextualParaformer, with the distribution of FunASR's AudioDatasetHotword.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "etude/config/section.hpp"
#include "etude/core/random.hpp"
#include "etude/data/padding.hpp"

namespace asr {

/// Draws pieces of a batch's transcripts as the hotwords that all its utterances share.
struct Hotwords {
  /// The one token of the hotword after the drawn ones, which stands for no hotword.
  std::int64_t last_id = 1;
  /// SeacoParaformer's label for a token outside its utterance's hotwords.
  std::optional<std::int64_t> no_bias_id{};

  /// From the export's options. FunASR has the same label once more, as `dataset_conf.seaco_id`.
  static Hotwords read(etude::Section options, etude::Section& dataset_conf, std::int64_t vocab_size) {
    Hotwords hotwords;
    options.read_within("last_id", hotwords.last_id, 0, vocab_size - 1);
    if (options.has("no_bias_id")) {
      options.read_within("no_bias_id", hotwords.no_bias_id.emplace(), 0, vocab_size - 1);
    }
    options.finish();
    const auto stated = dataset_conf.get("seaco_id", hotwords.no_bias_id.value_or(0));
    if (hotwords.no_bias_id && stated != *hotwords.no_bias_id) {
      dataset_conf.fail("seaco_id", c10::str("must be the model's NO_BIAS, ", *hotwords.no_bias_id, ": remove it"));
    }
    return hotwords;
  }

  /// The hotwords [words, tokens] and their lengths. With `no_bias_id`, also the labels, which are padded as `text` is.
  /// Empty hotwords fill the list to a size that follows from the batch's, since a CUDA graph serves one shape.
  std::vector<at::Tensor> operator()(const etude::Padded& text, etude::Rng& rng) const {
    const auto tokens = text.values.accessor<std::int64_t, 2>();
    const at::Tensor labels = text.values.clone();
    auto label = labels.accessor<std::int64_t, 2>();
    std::vector<std::int64_t> words;
    std::vector<std::int64_t> lengths;
    for (std::int64_t row = 0; row < std::ssize(text.sizes); ++row) {
      for (std::int64_t place = 0; place < text.sizes[row]; ++place) {
        label[row][place] = no_bias_id.value_or(0);
      }
      for (const Span& span : draw_spans(text.sizes[row], rng)) {
        lengths.push_back(span.last - span.first + 1);
        for (std::int64_t place = span.first; place <= span.last; ++place) {
          words.push_back(label[row][place] = tokens[row][place]);
        }
        words.resize(lengths.size() * kLongest);
      }
    }
    lengths.push_back(1);
    words.push_back(last_id);
    lengths.resize(std::max(lengths.size(), text.sizes.size() + kSpare));
    words.resize(lengths.size() * kLongest);
    std::vector inputs{torch::tensor(words).view({-1, kLongest}), torch::tensor(lengths)};
    if (no_bias_id) {
      inputs.push_back(labels);
    }
    return inputs;
  }

 private:
  static constexpr std::int64_t kShortest = 2;
  static constexpr std::int64_t kLongest = 8;
  /// The list's places beyond one for each utterance. Under 1% of the batches need more, whatever their size.
  static constexpr std::size_t kSpare = 3;
  /// The shares of the utterances that give a hotword, and of the long ones among those that give two.
  static constexpr double kSampleRate = 0.75;
  static constexpr double kDoubleRate = 0.1;

  /// Both ends are included.
  struct Span {
    std::int64_t first;
    std::int64_t last;
  };

  /// A hotword that starts at `earliest` or later.
  static Span draw_span(std::int64_t earliest, std::int64_t tokens, etude::Rng& rng) {
    const std::int64_t first = rng.integer(earliest, tokens - kShortest);
    return {first, rng.integer(first + kShortest, std::min(first + kLongest, tokens)) - 1};
  }

  static std::vector<Span> draw_spans(std::int64_t tokens, etude::Rng& rng) {
    if (tokens < kShortest || rng.uniform() >= kSampleRate) {
      return {};
    }
    if (tokens <= kShortest + kLongest + 2 || rng.uniform() >= kDoubleRate) {
      return {draw_span(0, tokens, rng)};
    }
    const std::int64_t first = rng.integer(0, tokens / 3);
    const std::int64_t last = first + rng.integer(kShortest, std::min(kLongest, tokens / 2)) - 1;
    return {{first, last}, draw_span(last + 1, tokens, rng)};
  }
};

}  // namespace asr
