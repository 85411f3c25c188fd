// The keys of `train_conf`, with FunASR's defaults.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "etude/checkpoint/detail/checked_options.hpp"
#include "etude/config/detail/keys/values.hpp"
#include "etude/config/training_config.hpp"
#include "etude/core/detail/check_fit_options.hpp"

namespace etude {
namespace detail {

ETUDE_INLINE void read_options(Section& section, FitOptions& options) {
  section.read("max_epoch", options.max_epoch);
  section.read("accum_grad", options.accum_grad);
  section.read("grad_clip", options.grad_clip);
  section.read("max_update", options.max_update);
  section.read("grad_clip_type", options.grad_clip_type);
  section.read("seed", options.seed);
  section.read("validate_interval", options.validate_interval);
  section.read("log_interval", options.log_interval);
  read_whole(section.section("early_stopping"), options.early_stopping);
  section.read("max_skipped_in_a_row", options.max_skipped_in_a_row);
  section.read("deterministic", options.deterministic);
  section.read("reset_gpu_cache", options.reset_gpu_cache);
  section.read("gpu_cache_limit", options.gpu_cache_limit);
  read_whole(section.section("running_average"), options.running_average);
  read_whole(section.section("graphs"), options.graphs);
  if (section.has("grad_noise") && section.raw("grad_noise").is_boolean()) {
    options.grad_noise.scale = section.get("grad_noise", false) ? 1 : 0;
  } else {
    read_whole(section.section("grad_noise"), options.grad_noise);
  }
  section.read("max_unreadable", options.max_unreadable);
  if (section.has("pretrained")) {
    options.pretrained = section.get("pretrained", false);
  }
  section.read("max_skipped_share", options.max_skipped_share);
  section.read("max_loss_growth", options.max_loss_growth);
  section.read("freeze_batch_norm", options.freeze_batch_norm);
  section.read("restore_best_weights", options.restore_best_weights);
  if (section.has("ranking")) {
    read_whole(section.section("ranking"), options.ranking.emplace());
  }
  read_whole(section.section("guard"), options.guard);
  section.read("own_generator", options.own_generator);
}

ETUDE_INLINE void read_options(Section& section, RegressionGuard& options) {
  section.read("metric", options.metric);
  read_better(section, options.better);
  section.read("margin", options.margin);
}

ETUDE_INLINE void read_options(Section& section, EarlyStopping& options) {
  section.read("patience", options.patience);
  section.read("metric", options.metric);
  read_better(section, options.better);
  section.read("min_delta", options.min_delta);
}

ETUDE_INLINE void read_options(Section& section, RunningAverage& options) {
  section.read("ema_decay", options.ema_decay);
  section.read("interval", options.interval);
  section.read("buffers", options.buffers);
}

ETUDE_INLINE void read_options(Section& section, GraphOptions& options) {
  section.read("max_graphs", options.max_graphs);
  section.read("check_interval", options.check_interval);
  section.read("check_tolerance", options.check_tolerance);
  section.read("eager_calls", options.eager_calls);
  section.read("required", options.required);
}

ETUDE_INLINE void read_options(Section& section, GradNoise& options) {
  section.read("scale", options.scale);
  section.read("interval", options.interval);
  section.read("decay", options.decay);
}

ETUDE_INLINE void read_options(Section& section, LossScalerOptions& options) {
  section.read("init_scale", options.init_scale);
  section.read("growth_interval", options.growth_interval);
  section.read("min_scale", options.min_scale);
  section.read("growth_factor", options.growth_factor);
  section.read("backoff_factor", options.backoff_factor);
}

ETUDE_INLINE void read_options(Section& section, MirrorOptions& options) {
  section.read("remote", options.remote);
  section.read("rclone", options.rclone);
  section.read("retry_seconds", options.retry_seconds);
  section.read("wait_seconds", options.wait_seconds);
}

/// An interval that FunASR counts in batches, rounded up to whole updates. Zero or less turns the interval off.
inline std::int64_t in_updates(std::int64_t batches, const FitOptions& options) {
  return batches <= 0 ? 0 : ((batches - 1) / options.accum_grad) + 1;
}

/// ESPnet's `[valid, <metric>, min or max]`. With two `items`, the last may be left out.
inline std::vector<std::string> criterion_at(Section& section, const std::string& key, std::size_t items) {
  const auto given = section.get(key, std::vector<std::string>{"valid", "loss", "min"});
  if (given.size() < items || given.size() > 3 || given[0] != "valid" ||
      (items == 3 && given[2] != "min" && given[2] != "max")) {
    section.fail(key, items == 3 ? "must be [valid, <metric>, min or max]" : "must be [valid, <metric>]");
  }
  return given;
}

inline void read_patience(Section& train_conf, EarlyStopping& rule) {
  train_conf.read("early_stopping_patience", rule.patience);
  if (train_conf.has("patience")) {
    train_conf.read_within("patience", rule.patience, 0, 1000000000);
    ++rule.patience;  // ESPnet's trainer stops one validation later
  }
  if (train_conf.has("early_stopping_criterion")) {
    const std::vector<std::string> criterion = criterion_at(train_conf, "early_stopping_criterion", 3);
    rule.metric = criterion[1];
    rule.better = criterion[2] == "min" ? Better::lower : Better::higher;
  }
}

ETUDE_INLINE FitOptions fit_options_from(Section& train_conf, std::uint64_t seed) {
  FitOptions options{.seed = seed, .validate_interval = 5000};
  read_options(train_conf, options);
  read_patience(train_conf, options.early_stopping);
  options.grad_clip = std::max(options.grad_clip, 0.0);
  if (options.validate_interval < 0) {
    options.validate_interval =
        std::max<std::int64_t>(train_conf.get<std::int64_t>("save_checkpoint_interval", 5000), 0);
  }
  train_conf.checked([&] { check(options); });
  for (std::int64_t* interval : {&options.validate_interval, &options.log_interval, &options.grad_noise.interval}) {
    *interval = in_updates(*interval, options);
  }
  return options;
}

ETUDE_INLINE AmpPolicy amp_from(Section& train_conf) {
  const bool bf16 = train_conf.get("use_bf16", false);
  const bool fp16 = train_conf.get("use_fp16", train_conf.get("use_amp", false));
  if (train_conf.get<std::string>("train_dtype", "float32") != "float32") {
    train_conf.fail("train_dtype", "must be float32: for 16 bits, set use_bf16 or use_fp16");
  }
  if (bf16 && fp16) {
    train_conf.fail("use_fp16", "and use_bf16 are both on: turn one off");
  }
  AmpOptions options{.dtype = bf16 ? at::kBFloat16 : at::kFloat};
  if (fp16) {
    options.dtype = at::kHalf;
  }
  Section scaler = train_conf.section("loss_scaler");
  read_options(scaler, options.scaler);
  scaler.finish();
  return scaler.checked([&] { return AmpPolicy(options); });
}

inline WandbOptions wandb_options_from(Section& train_conf, const std::filesystem::path& output_dir) {
  WandbOptions options{.dir = output_dir, .enabled = train_conf.get("use_wandb", false)};
  train_conf.read("wandb_project", options.project);
  train_conf.read("wandb_team", options.team);
  train_conf.read("wandb_exp_name", options.name);
  train_conf.read("wandb_log_model", options.log_model);
  train_conf.read("wandb_python", options.python);
  train_conf.read("wandb_follower", options.follower);
  if (train_conf.has("wandb_token") && !train_conf.is_text("wandb_token")) {
    train_conf.fail("wandb_token", "must be text: put it in quotes");
  }
  train_conf.read("wandb_token", options.token);
  return options;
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

ETUDE_INLINE CheckpointOptions checkpoint_options_from(Section& train_conf, const std::filesystem::path& output_dir,
                                                       const FitOptions& fit, bool validates,
                                                       const Criterion& ranking) {
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
  CheckpointOptions options{.dir = output_dir, .criteria = criteria_of(train_conf, ranking)};
  options.save_interval = in_updates(train_conf.get<std::int64_t>("save_checkpoint_interval", 5000), fit);
  train_conf.read_within("save_checkpoint_minutes", options.save_minutes, 0.0, 1e9);
  std::vector<std::int64_t> counts = train_conf.get("keep_nbest_models", std::vector<std::int64_t>{500});
  counts.resize(std::max<std::size_t>(counts.size(), 1));
  const std::int64_t keep = std::ranges::max(counts);  // ESPnet's trainer takes a list
  options.keep_best = keep > 0 ? keep : most;
  options.average_best = validates ? std::min<std::int64_t>(10, options.keep_best) : 0;
  train_conf.read_within("avg_nbest_model", options.average_best, 0, most);
  if (options.average_best > options.keep_best) {
    train_conf.fail("avg_nbest_model", concat("is ", options.average_best, ", but only what is kept can be ",
                                              "averaged: lower it, or raise keep_nbest_models from ", keep));
  }
  train_conf.read_within("nbest_averaging_interval", options.average_interval, 0, most);
  train_conf.read_within("keep_latest_models", options.keep_latest, 1, most);
  options.export_excludes = patterns_of(train_conf, "effective_save_name_excludes");
  if (train_conf.is_text("resume")) {
    train_conf.read("resume", options.resume_from);
  } else {
    train_conf.read("resume", options.resume);
  }
  train_conf.read("allow_changed_data", options.allow_changed_data);
  train_conf.read("write_retries", options.write_retries);
  train_conf.read("retry_seconds", options.retry_seconds);
  read_whole(train_conf.section("mirror"), options.mirror);
  return train_conf.checked([&] { return check(options); });
}

/// With a guard's data set, the guard watches that set: by default, in the metric that ranks the checkpoints.
inline void complete_guard(Section& train_conf, bool has_set, const Criterion& ranking, RegressionGuard& guard) {
  Section section = train_conf.section("guard");
  if (!has_set) {
    if (section.has("margin") && guard.metric.empty()) {
      train_conf.fail("guard", "has no set to watch: name one in guard_data_set_list");
    }
    return;
  }
  if (!section.has("better")) {
    const bool ranks = guard.metric.empty() || guard.metric == ranking.metric;
    const Better by_name = guard.metric.ends_with("acc") ? Better::higher : Better::lower;
    guard.better = ranks ? ranking.better : by_name;
  }
  const std::string metric = guard.metric.empty() ? ranking.metric : guard.metric;
  guard.metric = "guard/" + metric.substr(metric.find('/') + 1);
}

}  // namespace detail

ETUDE_INLINE detail::ScheduleContext TrainingConfig::read_fit(Section& train_conf) {
  train_conf.read("output_dir", output_dir);
  fit = detail::fit_options_from(train_conf, rest.get<std::uint64_t>("seed", 0));
  return {fit.max_update, detail::criterion_at(train_conf, "val_scheduler_criterion", 2)[1]};
}

ETUDE_INLINE void TrainingConfig::read_train_conf(Section& train_conf, const Criterion& ranking) {
  amp = detail::amp_from(train_conf);
  kernels = KernelPolicy({.enabled = train_conf.get("kernels", true)});
  checkpoints = detail::checkpoint_options_from(train_conf, output_dir, fit, valid_data_set_list.has_value(),
                                                fit.ranking.value_or(ranking));
  detail::complete_guard(train_conf, guard_data_set_list.has_value(), checkpoints.criteria.front(), fit.guard);
  tensorboard = {output_dir, train_conf.get("use_tensorboard", true)};
  wandb = detail::wandb_options_from(train_conf, output_dir);
  train_conf.read("log_phase_times", console.phase_times);
  train_conf.read("no_forward_run", no_forward_run);
  read_profile();
  train_conf.ignore({"find_unused_parameters", "avg_checkpoint_interval", "lr", "warmup_steps"});
  for (const char* key : {"use_fsdp", "use_deepspeed", "deepspeed_config"}) {
    train_conf.has(key);  // parallel_keys_from reads these keys
  }
  train_conf.finish();
}

}  // namespace etude
