// The definitions for etude/config/optimizers.hpp.
#pragma once

#include "etude/config/optimizers.hpp"

namespace etude {

ETUDE_INLINE void read_options(Section& section, ParamGroup& options) {
  options.match = section.require<std::vector<std::string>>("match");
  section.read("lr", options.lr);
  section.read("weight_decay", options.weight_decay);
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
