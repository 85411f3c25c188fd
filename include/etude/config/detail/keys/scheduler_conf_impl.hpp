// The keys of `scheduler_conf`, for each scheduler.
#pragma once

#include "etude/config/detail/keys/readers.hpp"

namespace etude::detail {

inline void read_cadence(Section& section, Cadence& cadence) {
  section.choose("cadence", cadence, {{"update", Cadence::update}, {"epoch", Cadence::epoch}});
}

ETUDE_INLINE void read_options(Section& section, WarmupLrOptions& options) {
  section.read("warmup_steps", options.warmup_steps);
}

ETUDE_INLINE void read_options(Section& section, LinearLrOptions& options) {
  section.read("warmup_steps", options.warmup_steps);
  section.read("total_steps", options.total_steps);
  section.read("min_lr_ratio", options.min_lr_ratio);
}

ETUDE_INLINE void read_options(Section& section, DeepSpeedLrOptions& options) {
  section.choose("decay", options.decay,
                 {{"none", LrDecay::none}, {"linear", LrDecay::linear}, {"cosine", LrDecay::cosine}});
  section.read("warmup_num_steps", options.warmup_num_steps);
  section.choose("warmup_type", options.log_warmup, {{"log", true}, {"linear", false}});
  section.read("log_warmup", options.log_warmup);
  if (options.decay != LrDecay::none) {
    section.read("total_num_steps", options.total_num_steps);
  }
  if (options.decay == LrDecay::cosine) {
    section.read("warmup_min_ratio", options.warmup_min_ratio);
    section.read("cos_min_ratio", options.cos_min_ratio);
  } else {
    section.read("warmup_min_lr", options.warmup_min_lr);
    section.read("warmup_max_lr", options.warmup_max_lr);
  }
}

ETUDE_INLINE void read_options(Section& section, NoamLrOptions& options) {
  section.read("model_size", options.model_size);
  section.read("warmup_steps", options.warmup_steps);
}

ETUDE_INLINE void read_options(Section& section, TriStageLrOptions& options) {
  options.phase_ratio = section.require<std::array<double, 3>>("phase_ratio");
  section.read("max_update", options.max_update);
  section.read("init_lr_scale", options.init_lr_scale);
  section.read("final_lr_scale", options.final_lr_scale);
}

ETUDE_INLINE void read_options(Section& section, StepLrOptions& options) {
  read_cadence(section, options.cadence);
  options.step_size = section.require<std::int64_t>("step_size");
  section.read("gamma", options.gamma);
}

ETUDE_INLINE void read_options(Section& section, MultiStepLrOptions& options) {
  read_cadence(section, options.cadence);
  options.milestones = section.require<std::vector<std::int64_t>>("milestones");
  section.read("gamma", options.gamma);
}

ETUDE_INLINE void read_options(Section& section, ExponentialLrOptions& options) {
  read_cadence(section, options.cadence);
  options.gamma = section.require<double>("gamma");
}

ETUDE_INLINE void read_options(Section& section, CosineLrOptions& options) {
  read_cadence(section, options.cadence);
  options.t_max = section.require<std::int64_t>("T_max");
  section.read("eta_min", options.eta_min);
}

ETUDE_INLINE void read_options(Section& section, CosineRestartsLrOptions& options) {
  read_cadence(section, options.cadence);
  options.t_0 = section.require<std::int64_t>("T_0");
  section.read("T_mult", options.t_mult);
  section.read("eta_min", options.eta_min);
}

ETUDE_INLINE void read_options(Section& section, CyclicLrOptions& options) {
  options.base_lr = section.require<double>("base_lr");
  options.max_lr = section.require<double>("max_lr");
  section.choose("mode", options.mode,
                 {{"triangular", CycleMode::triangular},
                  {"triangular2", CycleMode::triangular2},
                  {"exp_range", CycleMode::exp_range}});
  section.read("step_size_up", options.step_size_up);
  section.read("step_size_down", options.step_size_down);
  section.read("gamma", options.gamma);
  section.read("cycle_momentum", options.cycle_momentum);
  section.read("base_momentum", options.base_momentum);
  section.read("max_momentum", options.max_momentum);
}

ETUDE_INLINE void read_options(Section& section, OneCycleLrOptions& options) {
  options.max_lr = section.require<double>("max_lr");
  if (section.has("epochs") || section.has("steps_per_epoch")) {
    options.total_steps = std::int64_t{section.require<int>("epochs")} * section.require<int>("steps_per_epoch");
  }
  section.choose("anneal_strategy", options.cosine, {{"cos", true}, {"linear", false}});
  section.read("total_steps", options.total_steps);
  section.read("pct_start", options.pct_start);
  section.read("cycle_momentum", options.cycle_momentum);
  section.read("base_momentum", options.base_momentum);
  section.read("max_momentum", options.max_momentum);
  section.read("div_factor", options.div_factor);
  section.read("final_div_factor", options.final_div_factor);
  section.read("three_phase", options.three_phase);
}

ETUDE_INLINE void read_options(Section& section, PlateauLrOptions& options) {
  section.choose("mode", options.better, {{"min", Better::lower}, {"max", Better::higher}});
  section.choose("threshold_mode", options.relative, {{"rel", true}, {"abs", false}});
  section.read("metric", options.metric);
  section.read("factor", options.factor);
  section.read("patience", options.patience);
  section.read("threshold", options.threshold);
  section.read("cooldown", options.cooldown);
  section.read("min_lr", options.min_lr);
  section.read("eps", options.eps);
}

}  // namespace etude::detail
