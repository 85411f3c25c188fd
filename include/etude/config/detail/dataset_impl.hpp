// The definitions for etude/config/dataset.hpp.
#pragma once

#include "etude/config/dataset.hpp"
#include "etude/config/secrets.hpp"

namespace etude {

ETUDE_INLINE SamplerOptions DataOptions::validation_sampler() const {
  SamplerOptions options = sampler;
  options.shuffle = false;
  options.keep_oversized = true;
  options.num_shapes = 0;
  options.length_jitter = 0;
  return options;
}

namespace detail {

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

/// FunASR's reader of chats counts `max_source_length` in 8 frames, and applies no limit but that and the target's.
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

}  // namespace detail

ETUDE_INLINE void read_options(Section& section, DataOptions& options) {
  detail::read_limits(section, options.limits);
  detail::read_sampler(section, options.sampler);
  read_options(section, options.loader);
  section.read_within("data_split_num", options.data_split_num, 1, 1000000);
  detail::read_speed(section, options.speed_perturb);
  section.read("int_pad_value", options.int_pad_value);
  section.read("float_pad_value", options.float_pad_value);
  section.ignore({"dataloader", "drop_last", "persistent_workers", "length_scale_source", "retry",
                  "batch_size_token_max", "buffer_size", "rank_split", "min_token_length"});
  section.checked([&] {
    detail::check(options.sampler);
    detail::check(options.loader);
  });
}

ETUDE_INLINE void read_corpus_options(Section& section, DataOptions& options) {
  section.read_within("index_above_mb", options.index_above_mb, 0.0, 1e12);
  section.read("index_dir", options.corpus.index_dir);
  section.read("use_features", options.corpus.use_features);
  section.read("temperature", options.epochs.temperature);
  section.read("epoch_hours", options.epochs.epoch_hours);
  section.read("epoch_updates", options.epochs.epoch_updates);
  section.read("open_shards", options.epochs.open_shards);
  section.read("shuffle_buffer", options.epochs.shuffle_buffer);
  section.checked([&] { detail::check(options.epochs); });
}

ETUDE_INLINE std::vector<CorpusSpec> corpora_from(Section& section, const std::string& key) {
  if (!section.has(key)) {
    return {};
  }
  if (!section.raw(key).is_array()) {
    return {{section.require<std::filesystem::path>(key)}};
  }
  std::vector<CorpusSpec> corpora;
  for (const nlohmann::json& item : section.raw(key)) {
    try {
      Section own({.values = item.is_object() ? item : nlohmann::json{{"path", item}}});
      corpora.push_back({own.require<std::filesystem::path>("path"), own.get<std::string>("name", ""),
                         own.get<std::optional<double>>("weight", std::nullopt)});
      own.finish();
    } catch (const InputError& error) {
      section.fail(key, detail::concat("has an item, ", without_secrets(item).dump().substr(0, 200), ", in which ",
                                       error.what()));
    }
  }
  if (corpora.empty()) {
    section.fail(key, "is an empty list: name a corpus in it");
  }
  return corpora;
}

}  // namespace etude
