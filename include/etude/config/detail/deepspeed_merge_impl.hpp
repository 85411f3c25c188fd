// Writes a DeepSpeed file's settings into a config with FunASR's keys.
#pragma once

#include <string>
#include <utility>

#include "etude/config/deepspeed.hpp"
#include "etude/config/detail/dotted_keys.hpp"
#include "etude/parallel/detail/comm/environment.hpp"

namespace etude {

namespace detail {

/// Puts a DeepSpeed `optimizer` or `scheduler` in the place of the config's. "auto" keeps the config's value.
class SectionMerger {
 public:
  SectionMerger(Config& config, DeepSpeedFile& file)
      : config_(config), file_(file), sections_({file.sections, {{"", file.path}}}) {}

  void merge_optimizer() {
    Section section = sections_.section("optimizer");
    std::string name;
    section.require<std::string>("type");
    section.choose("type", name,
                   {{"Adam", "adam"}, {"AdamW", "adamw"}, {"SGD", "sgd"}, {"adam", "adam"}, {"adamw", "adamw"}});
    Section params = section.section("params");
    nlohmann::json options{{"weight_decay", 0}};
    for (const std::string key : {"lr", "betas", "eps", "weight_decay", "momentum", "nesterov", "amsgrad"}) {
      take(params, key, options, value_at(config_, "optim_conf." + key));
    }
    params.has("torch_adam");
    if (!params.get("bias_correction", true)) {
      params.fail("bias_correction", "cannot be off, since etude's Adam always corrects its moments: remove it");
    }
    // DeepSpeed's Adam decouples the decay unless `adam_w_mode` is off.
    if (params.get("adam_w_mode", true) && name == "adam" && options["weight_decay"] != 0) {
      name = "adamw";
    }
    params.finish();
    section.finish();
    replace("optim", name, options);
  }

  void merge_scheduler() {
    Section section = sections_.section("scheduler");
    std::string name;
    section.require<std::string>("type");
    section.choose(
        "type", name,
        {{"WarmupLR", "WarmupLR"}, {"WarmupDecayLR", "WarmupDecayLR"}, {"WarmupCosineLR", "WarmupCosineLR"}});
    Section params = section.section("params");
    nlohmann::json options = nlohmann::json::object();
    if (name == "WarmupDecayLR" && !params.has("warmup_max_lr")) {
      options["warmup_max_lr"] = 1e-3;  // DeepSpeed's default, whatever the optimizer's rate is
    }
    for (const std::string key :
         {"warmup_min_lr", "warmup_max_lr", "warmup_type", "warmup_min_ratio", "cos_min_ratio"}) {
      take(params, key, options, nullptr);
    }
    if (params.get<std::int64_t>("last_batch_iteration", -1) != -1) {
      params.fail("last_batch_iteration", "must be -1: a run takes its place in the schedule from its checkpoint");
    }
    const nlohmann::json total = value_at(config_, "scheduler_conf.total_steps");
    take(params, "total_num_steps", options, total.is_null() ? value_at(config_, "train_conf.max_update") : total);
    take(params, "warmup_num_steps", options, value_at(config_, "scheduler_conf.warmup_steps"));
    for (const auto& [key, source] :
         {std::pair{"total_num_steps", "total_steps"}, {"warmup_num_steps", "warmup_steps"}}) {
      if (params.has(key) && !options.contains(key)) {
        params.fail(key,
                    concat("is \"auto\", but the config has no scheduler_conf.", source, " to take: set one of them"));
      }
    }
    params.finish();
    section.finish();
    replace("scheduler", name, options);
  }

 private:
  static void take(Section& params, const std::string& key, nlohmann::json& options, const nlohmann::json& automatic) {
    if (params.has(key) && (params.raw(key) != "auto" || !automatic.is_null())) {
      options[key] = params.raw(key) != "auto" ? params.raw(key) : automatic;
    }
  }

  void replace(const std::string& key, const std::string& name, const nlohmann::json& options) {
    const nlohmann::json own_name = value_at(config_, key);
    const nlohmann::json own = value_at(config_, key + "_conf");
    if ((!own_name.is_null() && own_name != name) || (!own.is_null() && own != options)) {
      file_.notices.push_back(
          {.kind = NoticeKind::warning,
           .message = concat(file_.path, " has ", name, " with ", options.dump(), ", which takes the place of ", key,
                             " in ", origin_of(config_, key), ": ", own_name.dump(), " with ", own.dump())});
    }
    std::erase_if(config_.origins, [&](const auto& origin) { return origin.first.starts_with(key + "_conf"); });
    config_.origins[key] = config_.origins[key + "_conf"] = file_.path;
    config_.values[key] = name;
    config_.values[key + "_conf"] = options;
  }

  Config& config_;
  DeepSpeedFile& file_;
  Section sections_;
};

/// Derives the accumulation from the batch sizes, as DeepSpeed does. An `accum_grad` in the config stays, and
/// DeepSpeedFile::check warns if the updates then have another size.
inline void settle_accumulation(const Config& config, DeepSpeedFile& file, int ranks) {
  if (file.batches_per_update == 0 || !value_at(config, "train_conf.accum_grad").is_null()) {
    return;
  }
  if (file.batches_per_update % ranks != 0) {
    throw InputError(concat(file.path, ": train_batch_size makes an update of ", file.batches_per_update,
                            " batches, which ", ranks, " ranks cannot share: change it, or set accum_grad"));
  }
  file.settings.push_back({"train_batch_size", "train_conf.accum_grad", file.batches_per_update / ranks});
}

ETUDE_INLINE int count_ranks(const DeepSpeedFile& file, int ranks) {
  return ranks > 0 || file.batches_per_update == 0 ? ranks : Environment().placement().size;
}

ETUDE_INLINE void move_settings(DeepSpeedFile& file, Config& config, int ranks) {
  // Refuses either value if it is not a section.
  Section({config.values, config.origins}).section("train_conf").section("loss_scaler");
  settle_accumulation(config, file, ranks);
  for (DeepSpeedFile::Setting& setting : std::exchange(file.defaults, {})) {
    if (value_at(config, setting.config_key).is_null()) {
      file.settings.push_back(std::move(setting));
    }
  }
  for (const auto& [key, config_key, value] : std::exchange(file.settings, {})) {
    if (const nlohmann::json own = value_at(config, config_key); own.is_null()) {
      config.values[pointer_to(config_key)] = value;
      config.origins[config_key] = concat(file.path, " (", key, ")");
    } else if (own != value) {
      throw InputError(concat(file.path, " sets ", key, ", and so ", config_key, ", to ", value.dump(), ", but ",
                              origin_of(config, config_key), " sets that to ", own.dump(),
                              ": make them agree, or write \"auto\" in the first"));
    }
  }
  for (const auto& [key, dtype] :
       {std::pair{"train_conf.use_bf16", at::kBFloat16}, {"train_conf.use_fp16", at::kHalf}}) {
    if (file.auto_precision && value_at(config, key) == true) {
      file.options.working_dtype = dtype;
    }
  }
  SectionMerger merger(config, file);
  if (file.sections.contains("optimizer")) {
    merger.merge_optimizer();
  }
  if (file.sections.contains("scheduler")) {
    merger.merge_scheduler();
  }
  file.sections.clear();
}

}  // namespace detail

ETUDE_INLINE void merge_deepspeed(Config& config, DeepSpeedFile& file, int ranks) {
  detail::move_settings(file, config, detail::count_ranks(file, ranks));
}

}  // namespace etude
