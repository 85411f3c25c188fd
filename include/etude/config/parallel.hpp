// The parallel policies from JSON, and from a config with FunASR's keys.
#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "etude/config/deepspeed_merge.hpp"
#include "etude/config/options.hpp"
#include "etude/parallel/ddp_policy.hpp"
#include "etude/parallel/fsdp_policy.hpp"

namespace etude {
namespace detail {

/// What the options of all parallel policies have.
template <class Options>
void read_parallel(Section& section, Options& options) {
  section.read("bucket_mb", options.bucket_mb);
  read_dtype(section, "reduce_dtype", options.reduce_dtype);
  read_dtype(section, "working_dtype", options.working_dtype);
  section.choose("uneven", options.uneven,
                 {{"train_on_all", Uneven::train_on_all}, {"stop_with_shortest", Uneven::stop_with_shortest}});
  section.read("share_buffers_each_update", options.share_buffers_each_update);
}

}  // namespace detail

inline void read_options(Section& section, UnitOptions& options) {
  section.read("names", options.names);
  section.read("types", options.types);
  section.read("max_parameters", options.max_parameters);
}

inline void read_options(Section& section, DdpOptions& options) { detail::read_parallel(section, options); }

inline void read_options(Section& section, FsdpOptions& options) {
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

inline void read_options(Section& section, DeepSpeedOptions& options) {
  detail::read_parallel(section, options);
  section.read("stage", options.stage);
  section.read("offload_optimizer", options.offload_optimizer);
  section.read("offload_weights", options.offload_weights);
  section.read("overlap", options.overlap);
  options.units = options_from(section.section("units"), options.units);
  section.read("persistent_below", options.persistent_below);
  section.read("prefetch", options.prefetch);
}

/// The parallel policy that a config asks for with `use_deepspeed` and `deepspeed_config`, with `use_fsdp`, or with
/// neither. Its further options are in `parallel_conf`.
class ParallelChoice {
 public:
  /// Takes those keys out of the config, at its top or in `train_conf`, and merges a DeepSpeed file into it.
  explicit ParallelChoice(Config& config) {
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
      merge_deepspeed(config, file);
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
      config.values.contains("train_conf") ? erase(config.values["train_conf"], key) : void();
    }
    erase(config.values, "parallel_conf");
  }

  AnyParallelPolicy policy_for(const World& world) const { return make_(world); }

 private:
  static void erase(nlohmann::json& object, const char* key) { object.is_object() ? void(object.erase(key)) : void(); }

  std::function<AnyParallelPolicy(const World&)> make_;
};

}  // namespace etude
