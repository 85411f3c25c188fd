// The definitions for etude/config/training_config.hpp.
#pragma once

#include "etude/config/training_config.hpp"

namespace etude {

ETUDE_INLINE void BackendOptions::apply(at::Device device) const {
  torch::set_num_threads(ncpu);
  if (at::Context& context = at::globalContext(); device.is_cuda()) {
    context.setUserEnabledCuDNN(cudnn_enabled.value_or(context.userEnabledCuDNN()));
    context.setBenchmarkCuDNN(cudnn_benchmark.value_or(context.benchmarkCuDNN()));
    context.setDeterministicCuDNN(cudnn_deterministic);
    context.setAllowTF32CuBLAS(enable_tf32);
    context.setSDPUseCuDNN(cudnn_attention);
  }
}

namespace detail {

ETUDE_INLINE Config with_train_conf(Config config) {
  Section(config).section("train_conf");  // refuses one that is not a section
  for (const std::string key :
       {"max_epoch", "max_update", "patience", "resume", "accum_grad", "grad_clip", "grad_clip_type", "grad_noise",
        "use_amp", "train_dtype", "use_tensorboard", "log_interval", "keep_nbest_models", "nbest_averaging_interval",
        "best_model_criterion", "early_stopping_criterion", "val_scheduler_criterion", "no_forward_run", "use_wandb"}) {
    if (!config.values.contains(key)) {
      continue;
    }
    if (const nlohmann::json inner = value_at(config, "train_conf." + key);
        !inner.is_null() && inner != config.values[key]) {
      Section(config).fail(key, "differs from train_conf." + key + ": keep one");
    }
    config.values["train_conf"][key] = nlohmann::json(config.values[key]);
    config.origins["train_conf." + key] = origin_of(config, key);
    config.values.erase(key);
  }
  return config;
}

ETUDE_INLINE Config interpolated(Config config) {
  interpolate(config);
  return config;
}

inline void refuse_unsupported(Section& top) {
  const std::string mirror = "is not supported: to keep a run in object storage, set train_conf.mirror.remote";
  const std::string narrow =
      "would round the weights themselves: set train_conf.use_bf16 or use_fp16, and parallel_conf.working_dtype";
  for (const auto& [key, why] : {std::pair{"oss_bucket", mirror},
                                 {"use_pai", mirror},
                                 {"fp16", narrow},
                                 {"bf16", narrow},
                                 {"init", "is not supported: initialise the weights in the model's constructor"}}) {
    if (top.has(key) && top.raw(key) != false) {
      top.fail(key, why);
    }
  }
}

inline JoinOptions join_options_from(Section& top) {
  JoinOptions options;
  if (const auto name = top.get<std::string>("device", ""); top.has("device")) {
    try {
      World(options.device.emplace(name));
    } catch (const c10::Error&) {
      top.fail("device", "cannot be '" + name + "': choose from cpu, cuda and cuda:N");
    } catch (const InputError& error) {
      top.fail("device", std::string("cannot be used: ") + error.what());
    }
  }
  if (top.has("dist_timeout")) {
    top.read_within("dist_timeout", options.timeout_seconds.emplace(), 0.1, 1e6);
  }
  return options;
}

}  // namespace detail

ETUDE_INLINE std::vector<Notice> TrainingConfig::notices() const {
  std::vector<Notice> all;
  if (!rest.ignored_keys().empty()) {
    all.push_back({.message = "these keys have no effect here: " + detail::list_of(rest.ignored_keys(), 99)});
  }
  const nlohmann::json model = detail::value_at(config_, "model");
  if (model.is_string() && !config_.values.contains("model_conf") && pretrained.empty()) {
    all.push_back({.kind = NoticeKind::warning,
                   .message = "FunASR would download or load " + model.dump() +
                              ", which etude does not: to start from its weights, set init_param"});
  }
  return all;
}

ETUDE_INLINE void TrainingConfig::read_top(bool reads_corpora) {
  detail::refuse_unsupported(rest);
  if (reads_corpora) {
    train_corpora = corpora_from(rest, "train_data_set_list");
    train_data_set_list = train_corpora.size() == 1 ? std::optional(train_corpora[0].path) : std::nullopt;
  } else {
    rest.read("train_data_set_list", train_data_set_list);
  }
  rest.read("valid_data_set_list", valid_data_set_list);
  rest.read("output_dir", output_dir);
  join = detail::join_options_from(rest);
  rest.read_within("ncpu", backend.ncpu, 1, 4096);
  rest.read("cudnn_enabled", backend.cudnn_enabled);
  rest.read("cudnn_benchmark", backend.cudnn_benchmark);
  rest.read("cudnn_deterministic", backend.cudnn_deterministic);
  rest.read("enable_tf32", backend.enable_tf32);
  rest.read("cudnn_attention", backend.cudnn_attention);
  pretrained = pretrained_options_from(rest);
  read_options(rest, freeze);
  rest.ignore({"hub", "model_revision", "trust_remote_code", "backend", "log_level", "debug", "ngpu",
               "unused_parameters", "dist_backend", "dist_init_method", "dist_launcher"});
  // ParallelChoice and with_train_conf have taken these out, and a slip of one needs its suggestion.
  for (const char* key : {"use_fsdp", "use_deepspeed", "deepspeed_config", "parallel_conf", "max_epoch", "max_update",
                          "accum_grad", "grad_clip"}) {
    rest.has(key);
  }
}

ETUDE_INLINE void TrainingConfig::read_train_conf(Section& train_conf, const Criterion& ranking) {
  amp = amp_from(train_conf);
  kernels = KernelPolicy({.enabled = train_conf.get("kernels", true)});
  checkpoints = checkpoint_options_from(train_conf, output_dir, fit, valid_data_set_list.has_value(), ranking);
  tensorboard = {output_dir, train_conf.get("use_tensorboard", true)};
  wandb = wandb_options_from(train_conf, output_dir);
  train_conf.read("log_phase_times", console.phase_times);
  train_conf.read("no_forward_run", no_forward_run);
  const Section profile = rest.section("profile");
  profiler =
      options_from(profile, ProfilerOptions{.path = output_dir / "trace.json", .updates = rest.has("profile") ? 3 : 0});
  profile.checked([&] { return Profiler(profiler); });
  train_conf.ignore({"find_unused_parameters", "avg_checkpoint_interval", "lr", "warmup_steps"});
  for (const char* key : {"use_fsdp", "use_deepspeed", "deepspeed_config"}) {
    train_conf.has(key);
  }
  train_conf.finish();
}

}  // namespace etude
