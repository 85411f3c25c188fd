// The tests by which an utterance is left out of training or validation.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "etude/speech/dataset_options.hpp"
#include "etude/speech/frontend.hpp"

namespace etude::detail {

inline constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();
/// Beyond these lengths memory is at risk, so only the user's own limits let an utterance in.
inline constexpr std::int64_t kMostTrainingSeconds = 60;
inline constexpr std::int64_t kMostValidationSeconds = 120;
inline constexpr std::int64_t kMostTokens = 8192;

/// The frames that the front end makes of a `source_len`, with so many times 10 ms more.
inline std::int64_t frames_for(const Frontend& frontend, const SpeechDatasetOptions& options, std::int64_t source_len,
                               std::int64_t margin) {
  return options.count_frontend_frames ? source_len
                                       : frontend.num_frames((source_len + margin) * frontend.sample_rate() / 100);
}

inline bool model_takes(const Frontend& frontend, const SpeechPipeline& pipeline, std::int64_t samples) {
  return samples <= frontend.max_samples() && frontend.num_frames(samples) <= pipeline.max_frames;
}

/// All that decides on one utterance.
struct UtteranceLengths {
  /// As the limits count them.
  std::int64_t source_len;
  std::int64_t tokens;
  /// 0 for stored features.
  std::int64_t samples;
  /// The front end's frames: those that the utterance has, and the fewest that its transcript needs.
  std::int64_t frames;
  std::int64_t min_frames;
  /// False for an unreadable utterance whose length is only a guess.
  bool is_measured;
  /// Whether the recording has no samples, though a front end pads it to some frames.
  bool is_empty;
  /// Whether the pipeline's `encode` has thrown.
  bool is_refused;
};

struct LengthTest {
  /// Who wants the utterances left out.
  enum class Origin : std::uint8_t { user, model, defaults };

  Origin origin;
  /// Empty where the reason is `encode`'s own error.
  std::string reason;
  std::function<bool(const UtteranceLengths&)> is_unfit;
};

/// Builds lists of tests, of which the first that applies gives the reason. The tests refer to this object.
struct LengthTests {
  using Origin = LengthTest::Origin;

  std::shared_ptr<const Frontend> frontend;
  DataOptions data;
  SpeechPipeline pipeline;
  /// The `source_len` of a second.
  double per_second = 100;

  /// With `lifted`, the default limits give way as far as memory allows.
  std::vector<LengthTest> for_training(bool lifted) const {
    std::vector<LengthTest> tests{refused()};
    add_limits(tests, Origin::user, limits_of(Origin::user));
    add_model(tests);
    const BatchPacker packer(data.sampler);
    const LengthTest oversized{
        data.may_keep_oversized ? Origin::defaults : Origin::user, packer.why_oversized(),
        [packer](const UtteranceLengths& u) { return packer.is_oversized(packer.length_of(u.source_len, u.tokens)); }};
    if (!data.may_keep_oversized) {
      tests.push_back(oversized);
    }
    if (lifted) {
      add_ceilings(tests, oversized);
    } else {
      add_limits(tests, Origin::defaults, limits_of(Origin::defaults));
      tests.push_back(oversized);
    }
    return tests;
  }

  std::vector<LengthTest> for_validation() const {
    std::vector<LengthTest> tests{refused()};
    add_model(tests);
    const std::int64_t allowed = data.limits.max_source_length;
    const std::int64_t most = std::max(source_len_of(kMostValidationSeconds), allowed == kNoLimit ? 0 : allowed);
    tests.push_back(
        {Origin::defaults, longer_than(most), [most](const UtteranceLengths& u) { return u.source_len > most; }});
    return tests;
  }

 private:
  static LengthTest refused() {
    return {Origin::model, "", [](const UtteranceLengths& u) { return u.is_refused; }};
  }

  std::int64_t source_len_of(std::int64_t seconds) const {
    return std::llround(per_second * static_cast<double>(seconds));
  }

  std::string longer_than(std::int64_t source_len) const {
    return concat("longer than ", std::llround(static_cast<double>(source_len) / per_second),
                  " s, which may exhaust the memory; dataset_conf.max_source_length allows more");
  }

  /// The limits that the user has chosen, or the others.
  LengthLimits limits_of(Origin origin) const {
    LengthLimits limits = origin == Origin::user ? data.limits : LengthLimits{};
    for (const auto most :
         {&LengthLimits::max_source_length, &LengthLimits::max_target_length, &LengthLimits::max_token_length}) {
      const bool is_default = data.limits.*most == data.default_limits.*most;
      limits.*most = is_default == (origin == Origin::defaults) ? data.limits.*most : kNoLimit;
    }
    return limits;
  }

  static void add_limits(std::vector<LengthTest>& tests, Origin origin, const LengthLimits& limits) {
    for (const auto& test : limits.tests({})) {
      tests.push_back({origin, test.first,
                       [unfit = test.second](const UtteranceLengths& u) { return unfit(u.source_len, u.tokens); }});
    }
  }

  /// Speeds need no test: the batch maker does not slow an utterance beyond the model's length, and `augment` lengthens
  /// an utterance that has become too short.
  void add_model(std::vector<LengthTest>& tests) const {
    const std::int64_t most_stored =
        frontend->max_samples() < kNoLimit ? frontend->num_frames(frontend->max_samples()) : kNoLimit;
    const auto is_too_long = [this, most_stored](const UtteranceLengths& u) {
      return u.samples == 0 ? u.frames > std::min(most_stored, pipeline.max_frames)
                            : !model_takes(*frontend, pipeline, u.samples);
    };
    tests.push_back({Origin::model, "longer than the model takes",
                     [is_too_long](const UtteranceLengths& u) { return u.is_measured && is_too_long(u); }});
    tests.push_back({Origin::model, concat("more than the ", pipeline.max_tokens, " tokens that the model takes"),
                     [this](const UtteranceLengths& u) { return u.tokens > pipeline.max_tokens; }});
    tests.push_back({Origin::model, "too short for its transcript", [](const UtteranceLengths& u) {
                       return u.is_measured && (u.frames < u.min_frames || (u.is_empty && u.tokens > 0));
                     }});
  }

  /// A ceiling leaves out only utterances that a default limit would have left out.
  void add_ceilings(std::vector<LengthTest>& tests, const LengthTest& oversized) const {
    const LengthLimits own = limits_of(Origin::user);
    const LengthLimits lifted = limits_of(Origin::defaults);
    if (own.max_source_length == kNoLimit) {
      const std::int64_t most = source_len_of(kMostTrainingSeconds);
      tests.push_back({Origin::defaults, longer_than(most), [=](const UtteranceLengths& u) {
                         return u.source_len > most &&
                                (u.source_len > lifted.max_source_length || oversized.is_unfit(u));
                       }});
    }
    if (lifted.max_target_length != kNoLimit) {
      tests.push_back({Origin::defaults,
                       concat("more than ", kMostTokens,
                              " tokens, which may exhaust the memory; dataset_conf.max_target_length allows more"),
                       [](const UtteranceLengths& u) { return u.tokens > kMostTokens; }});
    }
  }
};

}  // namespace etude::detail
