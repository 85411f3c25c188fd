// The keys of `optim_conf`, for each optimizer.
#pragma once

#include "etude/config/detail/keys/readers.hpp"

namespace etude::detail {

template <class Options>
void read_rates(Section& section, Options& options) {
  section.read("lr", options.lr);
  if constexpr (requires { options.weight_decay; }) {
    section.read("weight_decay", options.weight_decay);
  }
  section.ignore({"foreach", "fused"});
  for (const Section& group : section.sections("groups")) {
    read_whole(group, options.groups.emplace_back());
  }
}

template <class Options>
void read_adam(Section& section, Options& options) {
  read_rates(section, options);
  section.read("betas", options.betas);
  section.read("eps", options.eps);
  section.read("amsgrad", options.amsgrad);
}

ETUDE_INLINE void read_options(Section& section, AdamOptions& options) { read_adam(section, options); }
ETUDE_INLINE void read_options(Section& section, AdamWOptions& options) { read_adam(section, options); }

ETUDE_INLINE void read_options(Section& section, ParamGroup& options) {
  options.match = section.require<std::vector<std::string>>("match");
  section.read("lr", options.lr);
  section.read("weight_decay", options.weight_decay);
}

ETUDE_INLINE void read_options(Section& section, MuonOptions& options) {
  read_rates(section, options);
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
  read_whole(section.section("adamw"), options.adamw);
}

ETUDE_INLINE void read_options(Section& section, SgdOptions& options) {
  read_rates(section, options);
  section.read("momentum", options.momentum);
  section.read("dampening", options.dampening);
  section.read("nesterov", options.nesterov);
}

ETUDE_INLINE void read_options(Section& section, AdadeltaOptions& options) {
  read_rates(section, options);
  section.read("rho", options.rho);
  section.read("eps", options.eps);
}

ETUDE_INLINE void read_options(Section& section, AdagradOptions& options) {
  read_rates(section, options);
  section.read("lr_decay", options.lr_decay);
  section.read("initial_accumulator_value", options.initial_accumulator_value);
  section.read("eps", options.eps);
}

ETUDE_INLINE void read_options(Section& section, AdamaxOptions& options) {
  read_rates(section, options);
  section.read("betas", options.betas);
  section.read("eps", options.eps);
}

ETUDE_INLINE void read_options(Section& section, FairseqAdamOptions& options) {
  read_rates(section, options);
  section.read("adam_betas", options.adam_betas);
  section.read("adam_eps", options.adam_eps);
  section.read("amsgrad", options.amsgrad);
}

ETUDE_INLINE void read_options(Section& section, RmspropOptions& options) {
  read_rates(section, options);
  section.read("alpha", options.alpha);
  section.read("eps", options.eps);
  section.read("momentum", options.momentum);
  section.read("centered", options.centered);
}

ETUDE_INLINE void read_options(Section& section, AsgdOptions& options) {
  read_rates(section, options);
  section.read("lambd", options.lambd);
  section.read("alpha", options.alpha);
  section.read("t0", options.t0);
}

ETUDE_INLINE void read_options(Section& section, RpropOptions& options) {
  read_rates(section, options);
  section.read("etas", options.etas);
  section.read("step_sizes", options.step_sizes);
}

}  // namespace etude::detail
