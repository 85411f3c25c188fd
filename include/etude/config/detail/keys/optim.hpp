// The optimizers that `optim` can name. The builders are templates, so that only their users compile every optimizer.
#pragma once

#include "etude/config/detail/keys/readers.hpp"
#include "etude/optim/several.hpp"
#include "etude/optim/stock.hpp"

namespace etude::detail {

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

/// The optimizer that `optim` names, with `optim_conf`; or an optimizer for each item of `optimizers`, which has
/// `match` too.
template <class = void>
AnyOptimizer optimizer_from(Section& config) {
  std::vector<OptimizerFor> parts;
  for (Section& item : config.sections("optimizers")) {
    parts.push_back({item.require<std::vector<std::string>>("match"), one_optimizer_from(item)});
    item.has("scheduler");
    item.has("scheduler_conf");
    item.finish();
  }
  if (parts.empty()) {
    return one_optimizer_from(config);
  }
  for (const char* key : {"optim", "optim_conf", "scheduler", "scheduler_conf"}) {
    if (config.has(key)) {
      config.fail(key, "is beside a list of optimizers: move it into each item of that");
    }
  }
  return Optimizers(std::move(parts));
}

}  // namespace etude::detail
