// The definitions for etude/config/optimizers.hpp.
#pragma once

#include "etude/config/optimizers.hpp"

namespace etude {

ETUDE_INLINE void read_options(Section& section, ParamGroup& options) {
  options.match = section.require<std::vector<std::string>>("match");
  section.read("lr", options.lr);
  section.read("weight_decay", options.weight_decay);
}

ETUDE_INLINE void read_options(Section& section, MuonOptions& options) {
  detail::read_rates(section, options);
  section.read("momentum", options.momentum);
  section.read("nesterov", options.nesterov);
  section.read("ns_coefficients", options.ns_coefficients);
  section.read("eps", options.eps);
  section.read("ns_steps", options.ns_steps);
  section.choose("adjust_lr_fn", options.adjust_lr_fn,
                 {{"original", AdjustLr::original},
                  {"match_rms_adamw", AdjustLr::match_rms_adamw},
                  {"spectral_unclamped", AdjustLr::spectral_unclamped}});
  section.choose("ns_dtype", options.ns_dtype, {{"bfloat16", at::kBFloat16}, {"float32", at::kFloat}});
  section.read("exclude", options.exclude);
  options.adamw = options_from(section.section("adamw"), options.adamw);
}

ETUDE_INLINE void read_options(Section& section, SgdOptions& options) {
  detail::read_rates(section, options);
  section.read("momentum", options.momentum);
  section.read("dampening", options.dampening);
  section.read("nesterov", options.nesterov);
}

ETUDE_INLINE void read_options(Section& section, AdadeltaOptions& options) {
  detail::read_rates(section, options);
  section.read("rho", options.rho);
  section.read("eps", options.eps);
}

ETUDE_INLINE void read_options(Section& section, AdagradOptions& options) {
  detail::read_rates(section, options);
  section.read("lr_decay", options.lr_decay);
  section.read("initial_accumulator_value", options.initial_accumulator_value);
  section.read("eps", options.eps);
}

ETUDE_INLINE void read_options(Section& section, AdamaxOptions& options) {
  detail::read_rates(section, options);
  section.read("betas", options.betas);
  section.read("eps", options.eps);
}

ETUDE_INLINE void read_options(Section& section, FairseqAdamOptions& options) {
  detail::read_rates(section, options);
  section.read("adam_betas", options.adam_betas);
  section.read("adam_eps", options.adam_eps);
  section.read("amsgrad", options.amsgrad);
}

ETUDE_INLINE void read_options(Section& section, RmspropOptions& options) {
  detail::read_rates(section, options);
  section.read("alpha", options.alpha);
  section.read("eps", options.eps);
  section.read("momentum", options.momentum);
  section.read("centered", options.centered);
}

ETUDE_INLINE void read_options(Section& section, AsgdOptions& options) {
  detail::read_rates(section, options);
  section.read("lambd", options.lambd);
  section.read("alpha", options.alpha);
  section.read("t0", options.t0);
}

ETUDE_INLINE void read_options(Section& section, RpropOptions& options) {
  detail::read_rates(section, options);
  section.read("etas", options.etas);
  section.read("step_sizes", options.step_sizes);
}

}  // namespace etude
