// The filter of the runs that release 544e3c4 has stored, which resume on the utterances that they began with.
#pragma once

#include <algorithm>
#include <vector>

#include "etude/core/detail/data_checksums.hpp"
#include "etude/speech/detail/batch_maker.hpp"
#include "etude/speech/detail/length_tests.hpp"

namespace etude::detail {

/// Those runs obeyed the default limits, judged by whole frames of 10 ms, and filtered only their training data.
struct ReleasedFilter {
  const Frontend& frontend;
  const SpeechDatasetOptions& options;
  /// False for a run on the lengths that its manifests state.
  bool measured;

  void apply(Corpus& corpus, const SpeechPipeline& pipeline) const {
    const auto cache_name = [&](const char* what) { return pipeline.name.empty() ? "" : concat(what, pipeline.name); };
    if (measured) {
      const auto tokens = [&](const Utterance& utterance) { return targets_of(pipeline, utterance).size(); };
      corpus.target_lens_ = corpus.column("counting the tokens", tokens, cache_name("tokens of "));
    }
    corpus.limit_lengths(options.data.limits);
    if (!options.count_frontend_frames && frontend.max_samples() < kNoLimit) {
      const std::vector<double>& speeds = options.data.speed_perturb;
      const double most = static_cast<double>(frontend.max_samples()) * (speeds.empty() ? 1 : std::ranges::min(speeds));
      corpus.reject_by_length("longer than the model takes", [&](std::int64_t source_len, std::int64_t) {
        return static_cast<double>(source_len * frontend.sample_rate()) / 100 > most;
      });
    }
    corpus.reject_by_length("more tokens than the model takes",
                            [&](std::int64_t, std::int64_t tokens) { return tokens > pipeline.max_tokens; });
    if (pipeline.min_frames) {
      const auto min_frames = [&](const Utterance& utterance) {
        return pipeline.min_frames(targets_of(pipeline, utterance));
      };
      const Corpus::Column fewest =
          corpus.column("filtering the transcripts", min_frames, cache_name("min_frames of "));
      corpus.leave_out("too short for its transcript", [&](std::size_t place) {
        return frames_for(frontend, options, corpus.source_len(place), measured ? 1 : 0) < fewest.get()[place];
      });
    }
  }
};

/// Whether a stored run's fingerprint has each of the values of `own`, which may be one slice's.
inline bool has_same_utterances(const Facts& stored, const Facts& own) {
  const Facts before = with_one_checksum(stored, /*without_paths=*/true);
  return std::ranges::all_of(with_one_checksum(own, /*without_paths=*/true), [&](const auto& fact) {
    const bool is_content = fact.first == "utterances" || fact.first.starts_with("corpus");
    return !is_content || std::ranges::count(before, fact.second, &Facts::value_type::second) > 0;
  });
}

}  // namespace etude::detail
