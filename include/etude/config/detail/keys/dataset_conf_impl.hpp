// The keys of `dataset_conf`.
#pragma once

#include <algorithm>
#include <limits>

#include "etude/config/training_config.hpp"

namespace etude {
namespace detail {

ETUDE_INLINE void read_options(Section& section, SamplerOptions& options) {
  section.choose("batch_type", options.batch_type,
                 {{"example", BatchType::example}, {"length", BatchType::length}, {"token", BatchType::token}});
  section.read("batch_size", options.batch_size);
  section.read("sort_size", options.sort_size);
  section.read("shuffle", options.shuffle);
  section.read("batch_size_sample_max", options.batch_size_sample_max);
  section.read("keep_oversized", options.keep_oversized);
  section.read("num_shapes", options.num_shapes);
  section.read("length_jitter", options.length_jitter);
}

ETUDE_INLINE void read_options(Section& section, LengthLimits& options) {
  section.read("min_source_length", options.min_source_length);
  section.read("max_source_length", options.max_source_length);
  section.read("min_target_length", options.min_target_length);
  section.read("max_target_length", options.max_target_length);
  section.read("max_token_length", options.max_token_length);
}

ETUDE_INLINE void read_options(Section& section, LoaderOptions& options) {
  section.read("num_workers", options.num_workers);
  section.read("prefetch_factor", options.prefetch_factor);
  section.read("pin_memory", options.pin_memory);
}

/// FunASR has two samplers, one of them under six names.
inline void read_sampler(Section& section, SamplerOptions& options) {
  bool espnet = false;
  section.choose("batch_sampler", espnet,
                 {{"BatchSampler", false},
                  {"EspnetStyleBatchSampler", true},
                  {"CustomDistributedBatchSampler", false},
                  {"CustomDistributedDynamicBatchSampler", false},
                  {"DynamicBatchLocalShuffleSampler", false},
                  {"RankFullLocalShuffleBatchSampler", false},
                  {"RankFullLocalShuffleDynamicBatchSampler", false}});
  section.require<std::int64_t>("batch_size");
  options.batch_type = espnet ? BatchType::token : options.batch_type;
  read_options(section, options);
  if (espnet) {
    section.ignore({"sort_size"});
    options.sort_size = std::numeric_limits<std::int64_t>::max();
    return;
  }
  options.batch_type = options.batch_type == BatchType::token ? BatchType::length : options.batch_type;
  if (options.sort_size > 0 && !section.has("batch_size_sample_max")) {
    options.batch_size_sample_max = 200;
  }
}

/// FunASR's reader of chats counts `max_source_length` in 8 frames, and applies only that limit and
/// `max_target_length`.
inline void read_limits(Section& section, LengthLimits& limits) {
  if (Section(section).get<std::string>("index_ds", "") != "OpenAIIndexDSJsonl") {
    read_options(section, limits);
    section.ignore({"index_ds"});
    return;
  }
  section.has("index_ds");
  std::int64_t longest = 3000;
  section.read_within("max_source_length", longest, 0, std::int64_t{1} << 50U);
  limits = {.max_source_length = (8 * longest) + 7,
            .max_target_length = section.get<std::int64_t>("max_target_length", 2048)};
  section.ignore({"min_source_length", "min_target_length", "max_token_length"});
}

/// The filters that the config does not give are defaults, whatever their values.
inline void read_defaults(Section& section, DataOptions& options) {
  options.default_limits = {};
  for (const auto& [key, limit] : {std::pair{"max_source_length", &LengthLimits::max_source_length},
                                   {"max_target_length", &LengthLimits::max_target_length},
                                   {"max_token_length", &LengthLimits::max_token_length}}) {
    if (!Section(section).has(key)) {
      options.default_limits.*limit = options.limits.*limit;
    }
  }
  options.may_keep_oversized = !section.has("keep_oversized");
}

/// Any other preprocessor is left for the caller to read.
inline void read_speed(Section& section, std::vector<double>& factors) {
  if (Section(section).get<std::string>("preprocessor_speech", "") == "SpeechPreprocessSpeedPerturb") {
    section.has("preprocessor_speech");
    Section options = section.section("preprocessor_speech_conf");
    options.read("speed_perturb", factors);
    options.finish();
    if (std::ranges::any_of(factors, [](double factor) { return factor < 0.1 || factor > 10; })) {
      options.fail("speed_perturb", "must be a list of factors from 0.1 to 10");
    }
  }
}

inline void read_wave_augment(Section& section, WaveAugmentOptions& options) {
  section.read("rir_list", options.rir_list);
  section.read("rir_prob", options.rir_prob);
  section.read("noise_list", options.noise_list);
  section.read("noise_prob", options.noise_prob);
  section.read("noise_snr", options.noise_snr);
  section.read("gain", options.gain);
  section.read("gain_prob", options.gain_prob);
  section.checked([&] { check(options); });
  const auto require_beside = [&](const std::string& key, const std::string& needed, bool is_lacking) {
    if (section.has(key) && is_lacking) {
      section.fail(key, "has no effect without " + needed + ": add that key, or remove this one");
    }
  };
  require_beside("rir_prob", "rir_list", options.rir_list.empty() && options.rir_prob > 0);
  require_beside("noise_prob", "noise_list", options.noise_list.empty() && options.noise_prob > 0);
  require_beside("noise_snr", "noise_list", options.noise_list.empty() && options.noise_prob > 0);
  require_beside("gain_prob", "gain", !section.has("gain") && options.gain_prob > 0);
}

ETUDE_INLINE void read_options(Section& section, DataOptions& options) {
  read_limits(section, options.limits);
  read_sampler(section, options.sampler);
  read_defaults(section, options);
  read_options(section, options.loader);
  section.read_within("data_split_num", options.data_split_num, 1, 1000000);
  read_speed(section, options.speed_perturb);
  section.read("int_pad_value", options.int_pad_value);
  section.read("float_pad_value", options.float_pad_value);
  section.ignore({"dataloader", "drop_last", "persistent_workers", "length_scale_source", "retry",
                  "batch_size_token_max", "buffer_size", "rank_split", "min_token_length"});
  section.checked([&] {
    check(options.sampler);
    check(options.loader);
  });
}

}  // namespace detail

ETUDE_INLINE void TrainingConfig::read_dataset_conf(bool reads_corpora) {
  detail::read_options(dataset_rest, data);
  if (!reads_corpora) {
    return;
  }
  dataset_rest.read_within("index_above_mb", data.index_above_mb, 0.0, 1e12);
  dataset_rest.read("index_dir", data.corpus.index_dir);
  dataset_rest.read("use_features", data.corpus.use_features);
  data.corpus.text_columns = dataset_rest.get("text_columns", data.corpus.text_columns);
  dataset_rest.read_within("max_left_out_share", data.max_left_out_share, 0.0, 1.0);
  dataset_rest.read("allow_mixed_scales", data.allow_mixed_scales);
  dataset_rest.read("temperature", data.epochs.temperature);
  dataset_rest.read("epoch_hours", data.epochs.epoch_hours);
  dataset_rest.read("epoch_updates", data.epochs.epoch_updates);
  dataset_rest.read("open_shards", data.epochs.open_shards);
  dataset_rest.read("shuffle_buffer", data.epochs.shuffle_buffer);
  dataset_rest.checked([&] { detail::check(data.epochs); });
  detail::read_wave_augment(dataset_rest, data.wave_augment);
}

}  // namespace etude
