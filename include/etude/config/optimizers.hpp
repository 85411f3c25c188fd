// Optimizers from JSON, by FunASR's names. The builders are templates, so that only their users compile them all.
#pragma once

#include "etude/config/options.hpp"
#include "etude/optim/adam.hpp"
#include "etude/optim/adaptive.hpp"
#include "etude/optim/asgd.hpp"
#include "etude/optim/muon.hpp"
#include "etude/optim/rprop.hpp"
#include "etude/optim/several.hpp"
#include "etude/optim/sgd.hpp"
#include "etude/optim/stock.hpp"

namespace etude {

/// Sets the fields of ParamGroup whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, ParamGroup& options);

namespace detail {

template <class Options>
void read_rates(Section& section, Options& options) {
  section.read("lr", options.lr);
  if constexpr (requires { options.weight_decay; }) {
    section.read("weight_decay", options.weight_decay);
  }
  section.ignore({"foreach", "fused"});
  for (const Section& group : section.sections("groups")) {
    options.groups.push_back(options_from<ParamGroup>(group));
  }
}

template <class Options>
void read_adam(Section& section, Options& options) {
  read_rates(section, options);
  section.read("betas", options.betas);
  section.read("eps", options.eps);
  section.read("amsgrad", options.amsgrad);
}

}  // namespace detail

/// Sets the fields of AdamOptions whose keys are in the section. Throws InputError for a value that it refuses.
inline void read_options(Section& section, AdamOptions& options) { detail::read_adam(section, options); }
/// Sets the fields of AdamWOptions whose keys are in the section. Throws InputError for a value that it refuses.
inline void read_options(Section& section, AdamWOptions& options) { detail::read_adam(section, options); }

/// AdamW's options are in the section `adamw`. Throws InputError for an unknown key or a bad value.
void read_options(Section& section, MuonOptions& options);

/// Sets the fields of SgdOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, SgdOptions& options);

/// Sets the fields of AdadeltaOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, AdadeltaOptions& options);

/// Sets the fields of AdagradOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, AdagradOptions& options);

/// Sets the fields of AdamaxOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, AdamaxOptions& options);

/// Sets the fields of FairseqAdamOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, FairseqAdamOptions& options);

/// Sets the fields of RmspropOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, RmspropOptions& options);

/// Sets the fields of AsgdOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, AsgdOptions& options);

/// Sets the fields of RpropOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, RpropOptions& options);

namespace detail {

template <class Part, class Options>
AnyOptimizer build_optimizer(Section& section) {
  return build_part<Part>(section, Options{});
}

template <class = void>
AnyOptimizer build_lbfgs(Section& section) {
  torch::optim::LBFGSOptions options;
  section.read_within("lr", options.lr(), 0.0, 1e9);
  section.read_within("max_iter", options.max_iter(), 1, 1000000);
  section.read("max_eval", options.max_eval());
  section.read("tolerance_grad", options.tolerance_grad());
  section.read("tolerance_change", options.tolerance_change());
  section.read_within("history_size", options.history_size(), 1, 1000000);
  section.choose("line_search_fn", options.line_search_fn(), {{"strong_wolfe", "strong_wolfe"}});
  section.finish();
  return stock<torch::optim::LBFGS>(options);
}

template <class = void>
AnyOptimizer one_optimizer_from(Section& config) {
  auto* build = build_optimizer<Adam, AdamOptions>;
  config.choose("optim", build,
                {{"adam", build},
                 {"adamw", build_optimizer<AdamW, AdamWOptions>},
                 {"fairseq_adam", build_optimizer<FairseqAdam, FairseqAdamOptions>},
                 {"muon", build_optimizer<Muon, MuonOptions>},
                 {"sgd", build_optimizer<Sgd, SgdOptions>},
                 {"adadelta", build_optimizer<Adadelta, AdadeltaOptions>},
                 {"adagrad", build_optimizer<Adagrad, AdagradOptions>},
                 {"adamax", build_optimizer<Adamax, AdamaxOptions>},
                 {"asgd", build_optimizer<Asgd, AsgdOptions>},
                 {"lbfgs", build_lbfgs<>},
                 {"rmsprop", build_optimizer<Rmsprop, RmspropOptions>},
                 {"rprop", build_optimizer<Rprop, RpropOptions>}});
  Section options = config.section("optim_conf");  // NOLINT(misc-const-correctness): build marks the keys that it reads
  return build(options);
}

}  // namespace detail

/// The optimizer that `optim` names, with `optim_conf`; or one for each item of `optimizers`, which has `match` too.
/// Throws InputError for an unknown key or a bad value.
template <class = void>
AnyOptimizer optimizer_from(Section& config) {
  std::vector<OptimizerFor> parts;
  for (Section& item : config.sections("optimizers")) {
    parts.push_back({item.require<std::vector<std::string>>("match"), detail::one_optimizer_from(item)});
    item.has("scheduler");
    item.has("scheduler_conf");
    item.finish();
  }
  if (parts.empty()) {
    return detail::one_optimizer_from(config);
  }
  for (const char* key : {"optim", "optim_conf", "scheduler", "scheduler_conf"}) {
    if (config.has(key)) {
      config.fail(key, "is beside a list of optimizers: move it into each item of that");
    }
  }
  return Optimizers(std::move(parts));
}

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/optimizers_impl.hpp"
#endif
