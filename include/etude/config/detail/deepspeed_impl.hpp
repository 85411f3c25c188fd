// The definitions for etude/config/deepspeed.hpp.
#pragma once

#include <cmath>
#include <initializer_list>
#include <optional>
#include <utility>

#include "etude/config/deepspeed.hpp"
#include "etude/config/detail/keys/values.hpp"

namespace etude {

namespace detail {

class DeepSpeedReader {
 public:
  explicit DeepSpeedReader(const std::filesystem::path& path) : file_{.path = path.string()} {
    Section top(load_json(path));
    offer<std::int64_t>(top, "gradient_accumulation_steps", "train_conf.accum_grad");
    offer<double>(top, "gradient_clipping", "train_conf.grad_clip");
    fall_back(top, "gradient_clipping", "train_conf.grad_clip", 1.0);
    read_batch_sizes(top);
    read_precision(top);
    read_zero(top);
    for (const char* name : {"optimizer", "scheduler"}) {
      if (top.has(name)) {
        file_.sections[name] = top.raw(name);
      }
    }
    // Reports come from the reporters.
    ignore(top, {"steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state",
                 "zero_force_ds_cpu_optimizer", "zero_allow_untested_optimizer", "prescale_gradients",
                 "gradient_predivide_factor", "sparse_gradients", "activation_checkpointing", "flops_profiler",
                 "comms_logger", "tensorboard", "wandb", "csv_monitor", "checkpoint", "data_types", "aio"});
    for (const char* name :
         {"amp", "autotuning", "elasticity", "curriculum_learning", "data_efficiency", "hybrid_engine",
          "compression_training", "progressive_layer_drop", "sparse_attention", "pipeline"}) {
      refuse_if_on(top, name);
    }
    top.finish();
    if (!ignored_.empty()) {
      file_.notices.push_back(
          {.message = concat("these keys of ", file_.path, " have no effect here: ", list_of(ignored_, 99))});
    }
  }

  const DeepSpeedFile& file() const { return file_; }

 private:
  /// Nothing for "auto", which leaves the choice to the trainer's own options.
  template <class T>
  static std::optional<T> stated(Section& section, const std::string& key) {
    return section.has(key) && section.raw(key) != "auto" ? std::optional(section.get(key, T{})) : std::nullopt;
  }

  template <class T>
  void offer(Section& section, const std::string& key, const std::string& config_key) {
    if (const std::optional<T> value = stated<T>(section, key)) {
      file_.settings.push_back({section.path_of(key), config_key, *value});
    }
  }

  void fall_back(Section& section, const std::string& key, const std::string& config_key, const nlohmann::json& value) {
    if (!section.has(key)) {
      file_.defaults.push_back({section.path_of(key), config_key, value});
    }
  }

  /// Batches come from the data source, so only the ratio of the two sizes counts.
  void read_batch_sizes(Section& top) {
    const auto whole = stated<std::int64_t>(top, "train_batch_size");
    const auto micro = stated<std::int64_t>(top, "train_micro_batch_size_per_gpu");
    if (!whole || !micro || stated<std::int64_t>(top, "gradient_accumulation_steps")) {
      ignore(top, {"train_batch_size", "train_micro_batch_size_per_gpu"});
    } else if (*micro < 1 || *whole < *micro || *whole % *micro != 0) {
      top.fail("train_batch_size", "must be a multiple of train_micro_batch_size_per_gpu, and both positive");
    } else {
      file_.batches_per_update = *whole / *micro;
    }
  }

  void ignore(Section& section, std::initializer_list<const char*> keys) {
    for (const char* key : keys) {
      if (section.has(key)) {
        ignored_.push_back(section.path_of(key));
      }
    }
  }

  void refuse_if_on(Section& section, const char* key) {
    if (section.has(key)) {
      const nlohmann::json& value = section.raw(key);
      if (value != false && !(value.is_object() && value.contains("enabled") && value.at("enabled") == false)) {
        section.fail(key, "asks for a feature of DeepSpeed that etude does not have: remove it");
      }
      ignored_.push_back(section.path_of(key));
    }
  }

  void read_precision(Section& top) {
    Section fp16 = top.section("fp16");
    Section bf16 = top.section(top.has("bfloat16") ? "bfloat16" : "bf16");
    offer<bool>(fp16, "enabled", "train_conf.use_fp16");
    offer<bool>(bf16, "enabled", "train_conf.use_bf16");
    const bool half = stated<bool>(fp16, "enabled") == true;
    if (stated<bool>(bf16, "enabled") == true) {
      if (half) {
        fp16.fail("enabled", "and bf16.enabled are both on: turn one off");
      }
      file_.options.working_dtype = at::kBFloat16;
    } else if (half) {
      file_.options.working_dtype = at::kHalf;
    }
    file_.auto_precision = fp16.is_text("enabled") || bf16.is_text("enabled");
    if (half || fp16.is_text("enabled")) {
      read_loss_scale(fp16);
    } else {
      ignore(fp16, {"loss_scale", "initial_scale_power", "loss_scale_window", "min_loss_scale"});
    }
    ignore(fp16, {"auto_cast", "hysteresis", "consecutive_hysteresis", "fp16_master_weights_and_grads"});
    ignore(bf16, {"immediate_grad_update", "check_grad_overflow"});
    fp16.finish();
    bf16.finish();
    read_dtype(top, "communication_data_type", file_.options.reduce_dtype);
  }

  void read_loss_scale(Section& fp16) {
    const std::string scaler = "train_conf.loss_scaler.";
    if (const double fixed = stated<double>(fp16, "loss_scale").value_or(0); fixed != 0) {
      for (const auto& [key, value] : {std::pair{"init_scale", fixed}, {"min_scale", fixed}, {"growth_factor", 1}}) {
        file_.settings.push_back({"fp16.loss_scale", scaler + key, value});
      }
      ignore(fp16, {"initial_scale_power", "loss_scale_window", "min_loss_scale"});
      return;
    }
    if (const auto power = stated<double>(fp16, "initial_scale_power")) {
      file_.settings.push_back({"fp16.initial_scale_power", scaler + "init_scale", std::exp2(*power)});
    }
    offer<std::int64_t>(fp16, "loss_scale_window", scaler + "growth_interval");
    fall_back(fp16, "loss_scale_window", scaler + "growth_interval", 1000);
    offer<double>(fp16, "min_loss_scale", scaler + "min_scale");
  }

  void read_zero(Section& top) {
    DeepSpeedOptions& options = file_.options;
    Section zero = top.section("zero_optimization");
    zero.read_within("stage", options.stage, 0, 3);
    options.offload_optimizer = offloads(zero, "offload_optimizer") || zero.get("cpu_offload", false);
    options.offload_weights = offloads(zero, "offload_param");
    if (options.offload_weights && (options.stage != 3 || !options.offload_optimizer)) {
      zero.fail("offload_param", "needs stage 3, with offload_optimizer on the cpu too: set those, or remove it");
    }
    options.overlap = stated<bool>(zero, "overlap_comm").value_or(true);
    // DeepSpeed counts elements.
    options.bucket_mb = stated<double>(zero, "reduce_bucket_size").value_or(options.bucket_mb * 1e6 / 4) * 4 / 1e6;
    if (!(options.bucket_mb > 0)) {
      zero.fail("reduce_bucket_size", "must be positive");
    }
    if (options.stage == 3) {
      options.persistent_below = stated<std::int64_t>(zero, "stage3_param_persistence_threshold").value_or(0);
      options.prefetch = stated<double>(zero, "stage3_prefetch_bucket_size") != 0;
    } else {
      ignore(zero, {"stage3_param_persistence_threshold", "stage3_prefetch_bucket_size"});
    }
    ignore(zero, {"allgather_partitions", "allgather_bucket_size", "reduce_scatter", "contiguous_gradients",
                  "round_robin_gradients", "sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance",
                  "stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save",
                  "ignore_unused_parameters", "memory_efficient_linear", "zero_hpz_partition_size"});
    refuse_if_on(zero, "zero_quantized_weights");
    refuse_if_on(zero, "zero_quantized_gradients");
    zero.finish();
  }

  bool offloads(Section& zero, const std::string& key) {
    Section offload = zero.section(key);
    const auto device = offload.get<std::string>("device", "none");
    if (device != "none" && device != "cpu") {
      offload.fail("device", "cannot be '" + device + "': etude offloads to the cpu only");
    }
    ignore(offload, {"pin_memory", "nvme_path", "buffer_count", "buffer_size", "max_in_cpu", "fast_init", "ratio",
                     "pipeline_read", "pipeline_write"});
    offload.finish();
    return device == "cpu";
  }

  DeepSpeedFile file_;
  std::vector<std::string> ignored_;
};

}  // namespace detail

ETUDE_INLINE DeepSpeedFile read_deepspeed(const std::filesystem::path& path) {
  return detail::DeepSpeedReader(path).file();
}

ETUDE_INLINE void DeepSpeedFile::check(Run& run) const {
  using detail::concat;
  const nlohmann::json own{{"train_conf.accum_grad", run.options().accum_grad},
                           {"train_conf.grad_clip", run.options().grad_clip}};
  std::vector<std::string> unused;
  for (const auto& [key, config_key, value] : settings) {
    if (own.contains(config_key) && own.at(config_key) != value) {
      throw InputError(concat(path, " sets ", key, " to ", value.dump(), ", but FitOptions has ",
                              config_key.substr(config_key.find('.') + 1), " at ", own.at(config_key).dump(),
                              ": make them agree, or write \"auto\" in the file"));
    }
    if (config_key.starts_with("train_conf.loss_scaler")) {
      unused.push_back(key);
    }
  }
  const auto warn = [&](const std::string& message) { run.tell({.kind = NoticeKind::warning, .message = message}); };
  if (const std::int64_t batches = run.options().accum_grad * run.world().size();
      batches_per_update > 0 && batches != batches_per_update) {
    warn(concat(path, " asks for updates of ", batches_per_update, " batches through train_batch_size, but accum_grad ",
                "and the number of ranks make them ", batches));
  }
  for (const auto& [key, config_key, value] : defaults) {
    if (own.contains(config_key) && own.at(config_key) != value) {
      warn(concat(path, " has no ", key, ", which DeepSpeed would take as ", value.dump(), ", but this run has ",
                  own.at(config_key).dump(), ": state it in the file"));
    }
  }
  for (const auto& section : sections.items()) {
    unused.push_back(section.key());
  }
  for (const Notice& notice : notices) {
    run.tell(notice);
  }
  if (!unused.empty()) {
    warn(concat("the trainer was built with parts of its own, so these in ", path,
                " have no effect: ", detail::list_of(unused), "; merge_deepspeed puts them to use"));
  }
}

}  // namespace etude
