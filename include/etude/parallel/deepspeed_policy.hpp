// ZeRO's stages, as DeepSpeed offers them.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/run.hpp"
#include "etude/parallel/rank_policy.hpp"

namespace etude {

/// The options of DeepSpeedLikePolicy. The last five are those of DdpOptions.
struct DeepSpeedOptions {
  /// 1 shards the optimizer's state, 2 the gradients too, and 3 the weights too. 0 is DdpPolicy.
  int stage = 2;
  /// Keep the optimizer's state and the master weights on the host, and step there.
  bool offload_optimizer = false;
  /// At stage 3, with the optimizer offloaded: keep the sharded weights on the host too.
  bool offload_weights = false;
  /// Go on with backward while gradients are being reduced.
  bool overlap = true;
  /// At stage 3: the units; the size below which a parameter is never freed; and whether to gather a unit ahead.
  UnitOptions units{};
  std::int64_t persistent_below = 0;
  bool prefetch = true;
  double bucket_mb = 25;
  at::ScalarType reduce_dtype = at::kFloat;
  Uneven uneven = Uneven::train_on_all;
  bool share_buffers_each_update = false;
  at::ScalarType working_dtype = at::kFloat;
};

/// A DeepSpeed JSON file, as `read_deepspeed` gives it.
struct DeepSpeedFile {
  /// Something that the file says about the rest of the trainer.
  struct Setting {
    /// Its key in the file, and the key of the same thing in a FunASR config.
    std::string key{};
    std::string config_key{};
    nlohmann::json value{};
  };

  std::string path{};
  DeepSpeedOptions options{.stage = 0};
  std::vector<Setting> settings{};
  /// The file's `optimizer` and `scheduler`, until `merge_deepspeed` has taken them.
  nlohmann::json sections = nlohmann::json::object();
  /// Whether the precision is "auto".
  bool auto_precision = false;
  /// What to tell the user when the run starts, such as the keys that have no effect here.
  std::vector<Notice> notices{};
};

/// Trains as DdpPolicy does, with the state sharded over the ranks up to the chosen stage.
class DeepSpeedLikePolicy : public AnyParallelPolicy {
 public:
  explicit DeepSpeedLikePolicy(World world, const DeepSpeedOptions& options = {})
      : AnyParallelPolicy(std::move(world), sharding_of(options)) {}

  /// `fit` is then refused if its options are at odds with the file's. (A template, so that braces mean the options.)
  template <std::same_as<DeepSpeedFile> File>
  DeepSpeedLikePolicy(World world, const File& file) : DeepSpeedLikePolicy(std::move(world), file.options) {
    set_start([file](Run& run) { check(file, run); });
  }

 private:
  static detail::Sharding sharding_of(const DeepSpeedOptions& options) {
    detail::require_option(options.stage >= 0 && options.stage <= 3, "stage", options.stage, "0, 1, 2 or 3");
    detail::require_option(!options.offload_weights || (options.stage == 3 && options.offload_optimizer),
                           "offload_weights", "on", "off, unless the stage is 3 and the optimizer is offloaded too");
    detail::Sharding sharding = detail::common_sharding(options, options.stage);
    sharding.offload_optimizer = options.offload_optimizer;
    sharding.offload_weights = options.offload_weights;
    sharding.overlap = options.overlap;
    sharding.units = options.units;
    sharding.persistent_below = options.persistent_below;
    sharding.prefetch = options.prefetch;
    return sharding;
  }

  static void check(const DeepSpeedFile& file, Run& run) {
    using detail::concat;
    const nlohmann::json own{{"train_conf.accum_grad", run.options().accum_grad},
                             {"train_conf.grad_clip", run.options().grad_clip}};
    std::vector<std::string> unused;
    for (const auto& [key, config_key, value] : file.settings) {
      if (own.contains(config_key) && own.at(config_key) != value) {
        throw InputError(concat(file.path, " sets ", key, " to ", value.dump(), ", but FitOptions has ",
                                config_key.substr(config_key.find('.') + 1), " at ", own.at(config_key).dump(),
                                ": make them agree, or write \"auto\" in the file"));
      }
      if (config_key.starts_with("train_conf.loss_scaler")) {
        unused.push_back(key);
      }
    }
    for (const auto& section : file.sections.items()) {
      unused.push_back(section.key());
    }
    for (const Notice& notice : file.notices) {
      run.tell(notice);
    }
    if (!unused.empty()) {
      run.tell({.kind = NoticeKind::warning,
                .message = concat("the trainer was built with parts of its own, so these in ", file.path,
                                  " have no effect: ", detail::list_of(unused), "; merge_deepspeed puts them to use")});
    }
  }
};

}  // namespace etude
