#include "support/saving.hpp"

namespace testing {
namespace {

using nlohmann::json;

etude::DeepSpeedFile deepspeed_file(const std::string& text) {
  const TempDir dir;
  return etude::read_deepspeed(dir.write("ds.json", text));
}

TEST_CASE("a DeepSpeed file's keys are honoured, or reported as having no effect") {
  etude::DeepSpeedFile file = deepspeed_file(R"({"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 2,
    "gradient_accumulation_steps": "auto", "communication_data_type": "bf16",
    "fp16": {"enabled": true, "loss_scale": 0, "initial_scale_power": 10, "loss_scale_window": 7, "hysteresis": 2},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 2e6, "overlap_comm": false, "stage3_param_persistence_threshold": 1e3,
                          "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu", "pin_memory": true}}})");
  const etude::DeepSpeedOptions& options = file.options;
  CHECK(std::tuple(options.stage, options.bucket_mb, options.overlap, options.persistent_below, options.offload_weights,
                   options.working_dtype,
                   options.reduce_dtype) == std::tuple(3, 8.0, false, 1000, true, torch::kHalf, torch::kBFloat16));
  CHECK_THAT(
      file.notices.at(0).message,
      ContainsSubstring("train_micro_batch_size_per_gpu, fp16.hysteresis, zero_optimization.offload_param.pin_memory"));
  etude::Config config{{{"train_conf", {{"accum_grad", 4}}}}};
  etude::merge_deepspeed(config, file);
  CHECK(config.values["train_conf"] == json::parse(R"({"accum_grad": 4, "grad_clip": 2, "use_fp16": true,
                                                       "loss_scaler": {"init_scale": 1024, "growth_interval": 7}})"));
}

TEST_CASE("a DeepSpeed file's optimizer and scheduler take the config's place, and \"auto\" its values") {
  etude::DeepSpeedFile file = deepspeed_file(R"({"bf16": {"enabled": "auto"},
    "optimizer": {"type": "Adam", "params": {"lr": "auto", "weight_decay": 0.1, "eps": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto", "warmup_max_lr": "auto",
                                                       "warmup_num_steps": "auto", "total_num_steps": 30}}})");
  etude::Config config{
      json::parse(R"({"optim_conf": {"lr": 0.5}, "scheduler": "warmuplr", "scheduler_conf": {"warmup_steps": 10},
                                       "train_conf": {"use_bf16": true}})")};
  etude::merge_deepspeed(config, file);
  CHECK(file.options.working_dtype == torch::kBFloat16);
  CHECK(config.values["optim"] == "adamw");
  CHECK(config.values["optim_conf"] == json{{"lr", 0.5}, {"weight_decay", 0.1}});
  CHECK_THAT(file.notices.back().message, ContainsSubstring("has WarmupDecayLR") && ContainsSubstring("\"warmuplr\""));
  etude::Section section(config);
  const etude::AnyScheduler scheduler = etude::detail::scheduler_from(section);
  CHECK(scheduler.rate(0.5, 2) == 0);
  CHECK(scheduler.rate(0.5, 6) == Approx(0.5 * std::log(5) / std::log(10)));
  CHECK(scheduler.rate(0.5, 22) == Approx(0.25));
}

TEST_CASE("accumulation follows from a DeepSpeed file's batch sizes, and its defaults apply") {
  const std::string text = R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "fp16": {"enabled": true},
    "optimizer": {"type": "AdamW", "params": {"bias_correction": true}},
    "scheduler": {"type": "WarmupLR", "params": {"last_batch_iteration": -1}}})";
  const auto merged = [&](int ranks, const json& train_conf = json::object()) {
    etude::DeepSpeedFile file = deepspeed_file(text);
    etude::Config config{{{"train_conf", train_conf}}};
    etude::merge_deepspeed(config, file, ranks);
    return config.values["train_conf"];
  };
  CHECK(merged(1) == json::parse(R"({"accum_grad": 4, "grad_clip": 1, "use_fp16": true,
                                     "loss_scaler": {"growth_interval": 1000}})"));
  CHECK(merged(2)["accum_grad"] == 2);
  CHECK(merged(1, {{"grad_clip", 5}})["grad_clip"] == 5);
  CHECK_THAT(refusal_of([&] { merged(3); }), ContainsSubstring("4 batches, which 3 ranks cannot share"));

  const TempDir dir;
  const etude::DeepSpeedFile file = deepspeed_file(R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2})");
  SavingRig rig{.saving = {.dir = dir.path()}, .parallel = etude::DeepSpeedLikePolicy{etude::World(torch::kCPU), file}};
  rig.fit(make_net(), {.max_epoch = 1}, noisy_loader(3));
  CHECK_THAT(rig.warnings(),
             ContainsSubstring("updates of 4 batches") && ContainsSubstring("has no gradient_clipping"));
}

TEST_CASE("a conflict with a DeepSpeed file names both sides") {
  etude::DeepSpeedFile file = deepspeed_file(R"({"gradient_clipping": 5, "zero_optimization": {"stage": 1}})");
  const TempDir dir;
  SavingRig rig{.saving = {.dir = dir.path()}, .parallel = etude::DeepSpeedLikePolicy{etude::World(torch::kCPU), file}};
  CHECK_THAT(refusal_of([&] { rig.fit(make_net(), {.grad_clip = 1}, noisy_loader(3)); }),
             ContainsSubstring("ds.json sets gradient_clipping to 5.0, but FitOptions has grad_clip at 1.0"));
  CHECK(rig.fit(make_net(), {.max_epoch = 1, .grad_clip = 5}, noisy_loader(3)).updates == 1);
  etude::Config config{{{"train_conf", {{"grad_clip", 1}}}}, {{"train_conf.grad_clip", "my.yaml:7"}}};
  CHECK_THAT(refusal_of([&] { etude::merge_deepspeed(config, file); }),
             ContainsSubstring("ds.json sets gradient_clipping") && ContainsSubstring("my.yaml:7 sets that to 1"));
}

TEST_CASE("what etude cannot do, or cannot read, in a DeepSpeed file is refused") {
  const auto refusal = [](const std::string& text) {
    return refusal_of([&] {
      etude::Config config;
      etude::DeepSpeedFile file = deepspeed_file(text);
      etude::merge_deepspeed(config, file);
    });
  };
  CHECK_THAT(refusal(R"({"zero_optimisation": {}})"), ContainsSubstring("did you mean 'zero_optimization'?"));
  CHECK_THAT(refusal(R"({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}})"),
             ContainsSubstring("cpu only"));
  CHECK_THAT(refusal(R"({"optimizer": {"type": "Lamb"}})"), ContainsSubstring("optimizer.type cannot be 'Lamb'"));
  CHECK_THAT(refusal(R"({"amp": {"enabled": true}})"), ContainsSubstring("amp asks for a feature"));
  CHECK_THAT(refusal(R"({"fp16": {"enabled": true}, "bf16": {"enabled": true}})"), ContainsSubstring("both on"));
  CHECK_THAT(refusal(R"({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}})"),
             ContainsSubstring("no scheduler_conf.warmup_steps"));
  CHECK_THAT(refusal(R"({"bf16": {}, "bf16": {}})"), ContainsSubstring("appears twice"));
  CHECK_THAT(refusal("{\n\"bf16\": {},\n}"), ContainsSubstring("ds.json is not JSON") && ContainsSubstring("line 3"));
}

TEST_CASE("normalising a config a second time changes nothing") {
  const etude::DeepSpeedFile file = deepspeed_file(R"({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2,
    "fp16": {"enabled": "auto"}, "optimizer": {"type": "Adam", "params": {"lr": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}})");
  const etude::Config config{json::parse(R"({"rate": 0.5, "max_epoch": 7, "use_deepspeed": true, "hf_token": "hush",
      "optim_conf": {"lr": "${rate}"}, "scheduler_conf": {"warmup_steps": 10}, "train_conf": {"use_fp16": true}})"),
                             {{"max_epoch", "my.yaml:2"}},
                             std::make_shared<std::map<std::string, std::string>>()};
  const auto deepspeed = GENERATE(false, true) ? std::optional(file) : std::nullopt;
  const etude::detail::NormalConfig once = etude::detail::normalize(config, deepspeed, 2);
  CHECK(once.config.values.at("optim_conf").at("lr") == 0.5);
  CHECK(once.config.origins.at("train_conf.max_epoch") == "my.yaml:2");
  CHECK(once.config.values.at("train_conf").value("accum_grad", 1) == (deepspeed ? 2 : 1));
  CHECK(once.resolved.at("train_conf") == json{{"max_epoch", 7}, {"use_fp16", true}});
  CHECK(!once.resolved.contains("hf_token"));
  CHECK(config.asked_keys->empty());

  const etude::detail::NormalConfig twice = etude::detail::normalize(once.config, once.deepspeed, 2);
  CHECK(twice.config.values == once.config.values);
  CHECK(twice.config.origins == once.config.origins);
  if (deepspeed) {
    CHECK(twice.deepspeed->options.working_dtype == torch::kHalf);
    CHECK(twice.deepspeed->notices.size() == once.deepspeed->notices.size());
  }
}

TEST_CASE("the top of a config chooses the parallel policy before train_conf does") {
  const auto weights_of_four_ranks = [](const char* text) {
    etude::Config config{json::parse(text)};
    config.values["dataset_conf"]["batch_size"] = 1;
    const etude::AnyParallelPolicy policy =
        etude::TrainingConfig(config).parallel.policy_for(etude::World(torch::kCPU));
    return policy.estimate_memory(torch::nn::Linear(torch::nn::LinearOptions(16, 16).bias(false)), 4).steady() / 256;
  };
  CHECK(weights_of_four_ranks("{}") == 16);
  CHECK(weights_of_four_ranks(R"({"train_conf": {"use_deepspeed": true}})") == 7);
  CHECK(weights_of_four_ranks(R"({"use_deepspeed": false, "train_conf": {"use_deepspeed": true, "use_fsdp": true}})") ==
        4);
  CHECK_THAT(refusal_of([&] { weights_of_four_ranks(R"({"use_deepspeed": true, "use_fsdp": true})"); }),
             ContainsSubstring("both on"));
}

}  // namespace
}  // namespace testing
