// The definitions for etude/config/checkpoints.hpp.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <vector>

#include "etude/config/checkpoints.hpp"
#include "etude/config/detail/choices.hpp"

namespace etude {

namespace detail {

inline bool says_none(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text.empty() || text == "none";
}

/// FunASR's lists may also be one text with commas. "None" in them is given as empty.
inline std::vector<std::string> items_of(Section& section, const std::string& key) {
  std::vector<std::string> items;
  for (const std::string& text : section.get(key, std::vector<std::string>{})) {
    for (const std::string& item : split(text, ',')) {
      items.emplace_back(says_none(std::string(trimmed(item))) ? "" : trimmed(item));
    }
  }
  return items;
}

inline std::vector<std::string> patterns_of(Section& section, const std::string& key) {
  std::vector<std::string> items = items_of(section, key);
  std::erase(items, "");
  return items;
}

inline std::vector<ScopeRule> scope_map_of(Section& section) {
  const std::vector<std::string> items = items_of(section, "scope_map");
  if (items.size() % 2 != 0 && items != std::vector<std::string>{""}) {
    section.fail("scope_map", "must be pairs of a prefix in the file and one in the model; write None for no prefix");
  }
  std::vector<ScopeRule> rules;
  for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
    rules.push_back({items[i], items[i + 1]});
  }
  return rules;
}

/// `avg_keep_nbest_models_type` comes first, then each `[valid, metric, min or max]` of `best_model_criterion`.
inline std::vector<Criterion> criteria_of(Section& train_conf, const Criterion& otherwise) {
  std::vector<Criterion> criteria;
  if (train_conf.has("avg_keep_nbest_models_type")) {
    Criterion& first = criteria.emplace_back();
    train_conf.choose("avg_keep_nbest_models_type", first,
                      {{"acc", {"acc", Better::higher}}, {"loss", {"loss"}}, {"cer", {"cer"}}, {"wer", {"wer"}}});
  }
  for (const auto& [phase, metric, mode] :
       train_conf.get("best_model_criterion", std::vector<std::array<std::string, 3>>{})) {
    if (phase != "valid" || (mode != "min" && mode != "max")) {
      train_conf.fail("best_model_criterion", "must be a list of [valid, <metric>, min or max]");
    }
    criteria.push_back({metric, mode == "min" ? Better::lower : Better::higher});
  }
  return criteria.empty() ? std::vector{otherwise} : criteria;
}

}  // namespace detail

ETUDE_INLINE void read_options(Section& section, Criterion& options) {
  section.read("metric", options.metric);
  detail::read_better(section, options.better);
}

ETUDE_INLINE void read_options(Section& section, MirrorOptions& options) {
  section.read("remote", options.remote);
  section.read("rclone", options.rclone);
  section.read("retry_seconds", options.retry_seconds);
  section.read("wait_seconds", options.wait_seconds);
}

ETUDE_INLINE void read_options(Section& section, CheckpointOptions& options) {
  section.read("dir", options.dir);
  section.read("save_interval", options.save_interval);
  section.read("save_minutes", options.save_minutes);
  section.read("keep_best", options.keep_best);
  if (section.has("criteria")) {
    options.criteria.clear();
    for (const Section& criterion : section.sections("criteria")) {
      options.criteria.push_back(options_from<Criterion>(criterion));
    }
  }
  section.read("average_best", options.average_best);
  section.read("average_interval", options.average_interval);
  section.read("keep_latest", options.keep_latest);
  section.read("export_excludes", options.export_excludes);
  section.read("resume", options.resume);
  section.read("resume_from", options.resume_from);
  section.read("allow_changed_data", options.allow_changed_data);
  section.read("handle_signals", options.handle_signals);
  section.read("write_retries", options.write_retries);
  section.read("retry_seconds", options.retry_seconds);
  options.mirror = options_from(section.section("mirror"), options.mirror);
}

ETUDE_INLINE void read_options(Section& section, PretrainedOptions& options) {
  options.path = section.require<std::filesystem::path>("path");
  options.scope_map = detail::scope_map_of(section);
  section.read("excludes", options.excludes);
  section.read("ignore_init_mismatch", options.ignore_init_mismatch);
  section.read("strict", options.strict);
  section.read("src", options.src);
  section.read("dst", options.dst);
  section.read("file_excludes", options.file_excludes);
}

ETUDE_INLINE void read_options(Section& section, FreezeOptions& options) {
  options.freeze_param = detail::patterns_of(section, "freeze_param");
  section.read("lora_only", options.lora_only);
  section.choose("lora_bias", options.lora_bias,
                 {{"none", LoraBias::none}, {"all", LoraBias::all}, {"lora_only", LoraBias::lora_only}});
}

ETUDE_INLINE CheckpointOptions checkpoint_options_from(Section& train_conf, const std::filesystem::path& output_dir,
                                                       const FitOptions& fit, bool validates,
                                                       const Criterion& ranking) {
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
  CheckpointOptions options{.dir = output_dir, .criteria = detail::criteria_of(train_conf, ranking)};
  options.save_interval = detail::in_updates(train_conf.get<std::int64_t>("save_checkpoint_interval", 5000), fit);
  train_conf.read_within("save_checkpoint_minutes", options.save_minutes, 0.0, 1e9);
  std::vector<std::int64_t> counts = train_conf.get("keep_nbest_models", std::vector<std::int64_t>{500});
  counts.resize(std::max<std::size_t>(counts.size(), 1));
  const std::int64_t keep = std::ranges::max(counts);  // ESPnet's trainer takes a list
  options.keep_best = keep > 0 ? keep : most;
  options.average_best = validates ? std::min<std::int64_t>(10, options.keep_best) : 0;
  train_conf.read_within("avg_nbest_model", options.average_best, 0, most);
  if (options.average_best > options.keep_best) {
    train_conf.fail("avg_nbest_model", detail::concat("is ", options.average_best, ", but only what is kept can be ",
                                                      "averaged: lower it, or raise keep_nbest_models from ", keep));
  }
  train_conf.read_within("nbest_averaging_interval", options.average_interval, 0, most);
  train_conf.read_within("keep_latest_models", options.keep_latest, 1, most);
  options.export_excludes = detail::patterns_of(train_conf, "effective_save_name_excludes");
  train_conf.is_text("resume") ? train_conf.read("resume", options.resume_from)
                               : train_conf.read("resume", options.resume);
  train_conf.read("allow_changed_data", options.allow_changed_data);
  train_conf.read("write_retries", options.write_retries);
  train_conf.read("retry_seconds", options.retry_seconds);
  options.mirror = options_from(train_conf.section("mirror"), options.mirror);
  return train_conf.checked([&] { return detail::check(options); });
}

ETUDE_INLINE std::vector<PretrainedOptions> pretrained_options_from(Section& config) {
  const std::vector<ScopeRule> scope_map = detail::scope_map_of(config);
  const std::vector<std::string> excludes = detail::patterns_of(config, "excludes");
  const bool ignore_mismatch = config.get("ignore_init_mismatch", true);
  std::vector<PretrainedOptions> all;
  for (const std::string& text : config.get("init_param", std::vector<std::string>{})) {
    if (!detail::says_none(text)) {
      PretrainedOptions& options = all.emplace_back(config.checked([&] { return parse_init_param(text); }));
      options.scope_map = scope_map;
      options.excludes = excludes;
      options.ignore_init_mismatch = ignore_mismatch;
    }
  }
  return all;
}

}  // namespace etude
