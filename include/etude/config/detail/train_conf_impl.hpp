// The definitions for etude/config/train_conf.hpp.
#pragma once

#include <algorithm>

#include "etude/config/train_conf.hpp"

namespace etude {

namespace detail {

ETUDE_INLINE std::int64_t in_updates(std::int64_t batches, const FitOptions& options) {
  return batches <= 0 ? 0 : ((batches - 1) / options.accum_grad) + 1;
}

ETUDE_INLINE std::vector<std::string> criterion_at(Section& section, const std::string& key, std::size_t items) {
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

}  // namespace detail

ETUDE_INLINE FitOptions fit_options_from(Section& train_conf, std::uint64_t seed) {
  FitOptions options{.seed = seed, .validate_interval = 5000};
  read_options(train_conf, options);
  detail::read_patience(train_conf, options.early_stopping);
  options.grad_clip = std::max(options.grad_clip, 0.0);
  if (options.validate_interval < 0) {
    options.validate_interval =
        std::max<std::int64_t>(train_conf.get<std::int64_t>("save_checkpoint_interval", 5000), 0);
  }
  train_conf.checked([&] { detail::check(options); });
  for (std::int64_t* interval : {&options.validate_interval, &options.log_interval, &options.grad_noise.interval}) {
    *interval = detail::in_updates(*interval, options);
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

ETUDE_INLINE WandbOptions wandb_options_from(Section& train_conf, const std::filesystem::path& output_dir) {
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

}  // namespace etude
