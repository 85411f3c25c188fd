// The definitions for etude/config/options.hpp.
#pragma once

#include <string>
#include <vector>

#include "etude/config/detail/choices.hpp"
#include "etude/config/options.hpp"

namespace etude {

ETUDE_INLINE void read_options(Section& section, EarlyStopping& options) {
  section.read("patience", options.patience);
  section.read("metric", options.metric);
  detail::read_better(section, options.better);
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
}

ETUDE_INLINE void read_options(Section& section, GradNoise& options) {
  section.read("scale", options.scale);
  section.read("interval", options.interval);
  section.read("decay", options.decay);
}

ETUDE_INLINE void read_options(Section& section, FitOptions& options) {
  section.read("max_epoch", options.max_epoch);
  section.read("accum_grad", options.accum_grad);
  section.read("grad_clip", options.grad_clip);
  section.read("max_update", options.max_update);
  section.read("grad_clip_type", options.grad_clip_type);
  section.read("seed", options.seed);
  section.read("validate_interval", options.validate_interval);
  section.read("log_interval", options.log_interval);
  options.early_stopping = options_from(section.section("early_stopping"), options.early_stopping);
  section.read("max_skipped_in_a_row", options.max_skipped_in_a_row);
  section.read("deterministic", options.deterministic);
  section.read("reset_gpu_cache", options.reset_gpu_cache);
  section.read("gpu_cache_limit", options.gpu_cache_limit);
  options.running_average = options_from(section.section("running_average"), options.running_average);
  options.graphs = options_from(section.section("graphs"), options.graphs);
  if (section.has("grad_noise") && section.raw("grad_noise").is_boolean()) {
    options.grad_noise.scale = section.get("grad_noise", false) ? 1 : 0;
  } else {
    options.grad_noise = options_from(section.section("grad_noise"), options.grad_noise);
  }
  section.read("max_unreadable", options.max_unreadable);
}

ETUDE_INLINE void read_options(Section& section, LossScalerOptions& options) {
  section.read("init_scale", options.init_scale);
  section.read("growth_interval", options.growth_interval);
  section.read("min_scale", options.min_scale);
  section.read("growth_factor", options.growth_factor);
  section.read("backoff_factor", options.backoff_factor);
}

ETUDE_INLINE void read_options(Section& section, AmpOptions& options) {
  detail::read_dtype(section, "dtype", options.dtype);
  options.scaler = options_from(section.section("scaler"), options.scaler);
}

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

ETUDE_INLINE void read_options(Section& section, ProfilerOptions& options) {
  section.read("path", options.path);
  section.read("first_update", options.first_update);
  section.read("updates", options.updates);
  section.read("record_shapes", options.record_shapes);
}

ETUDE_INLINE void read_options(Section& section, TensorBoardOptions& options) {
  section.read("dir", options.dir);
  section.read("enabled", options.enabled);
}

}  // namespace etude
