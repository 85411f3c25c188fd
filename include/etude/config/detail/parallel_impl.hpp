// The definitions for etude/config/parallel.hpp.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/config/parallel.hpp"

namespace etude {

ETUDE_INLINE void read_options(Section& section, UnitOptions& options) {
  section.read("names", options.names);
  section.read("types", options.types);
  section.read("max_parameters", options.max_parameters);
}

ETUDE_INLINE void read_options(Section& section, FsdpOptions& options) {
  detail::read_parallel(section, options);
  section.choose("strategy", options.strategy,
                 {{"full_shard", FsdpStrategy::full_shard},
                  {"shard_grad_op", FsdpStrategy::shard_grad_op},
                  {"hybrid_shard", FsdpStrategy::hybrid_shard}});
  section.read("group_size", options.group_size);
  options.units = options_from(section.section("units"), options.units);
  section.read("prefetch", options.prefetch);
  section.read("offload", options.offload);
}

ETUDE_INLINE void read_options(Section& section, DeepSpeedOptions& options) {
  detail::read_parallel(section, options);
  section.read("stage", options.stage);
  section.read("offload_optimizer", options.offload_optimizer);
  section.read("offload_weights", options.offload_weights);
  section.read("overlap", options.overlap);
  options.units = options_from(section.section("units"), options.units);
  section.read("persistent_below", options.persistent_below);
  section.read("prefetch", options.prefetch);
}

ETUDE_INLINE ParallelChoice::ParallelChoice(Config& config, int ranks) {
  Section top(config);
  Section train_conf = top.section("train_conf");
  const bool fsdp = top.get("use_fsdp", train_conf.get("use_fsdp", false));
  const bool deepspeed = top.get("use_deepspeed", train_conf.get("use_deepspeed", false));
  const auto path = top.get("deepspeed_config", train_conf.get<std::string>("deepspeed_config", ""));
  if (fsdp && deepspeed) {
    top.fail("use_fsdp", "and use_deepspeed are both on: turn one off");
  }
  const Section options = top.section("parallel_conf");
  if (deepspeed) {
    DeepSpeedFile file = path.empty() ? DeepSpeedFile{.options = {}} : read_deepspeed(path);
    merge_deepspeed(config, file, ranks);
    file.options = options_from(options, file.options);
    make_ = [file](const World& world) -> AnyParallelPolicy { return DeepSpeedLikePolicy(world, file); };
  } else if (fsdp) {
    make_ = [chosen = options_from<FsdpOptions>(options)](const World& world) -> AnyParallelPolicy {
      return FsdpPolicy(world, chosen);
    };
  } else {
    make_ = [chosen = options_from<DdpOptions>(options)](const World& world) -> AnyParallelPolicy {
      return DdpPolicy(world, chosen);
    };
  }
  options.checked([&] { make_(World(at::kCPU)); });
  for (const char* key : {"use_fsdp", "use_deepspeed", "deepspeed_config"}) {
    erase(config.values, key);
    if (config.values.contains("train_conf")) {
      erase(config.values["train_conf"], key);
    }
  }
  erase(config.values, "parallel_conf");
}

}  // namespace etude
