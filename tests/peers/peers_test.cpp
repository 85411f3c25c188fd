// Checks against Python's tools. Each hands its inputs and results over in a .pt file.
#include "etude/speech/fbank.hpp"
#include "etude/speech/text.hpp"
#include "support/python.hpp"
#include "support/saving.hpp"

namespace testing {
namespace {

TEST_CASE("20 updates with accumulation, clipping and warm-up match PyTorch", "[peer]") {
  const nlohmann::json recipes = nlohmann::json::parse(R"([
    {"optim": "adamw", "optim_conf": {"lr": 0.01, "betas": [0.9, 0.98], "weight_decay": 0.1}},
    {"optim": "adamw", "optim_conf": {"lr": 0.01, "amsgrad": true}},
    {"optim": "adam", "optim_conf": {"lr": 0.01, "weight_decay": 0.1}},
    {"optim": "sgd", "optim_conf": {"lr": 0.1}},
    {"optim": "sgd", "optim_conf": {"lr": 0.1, "momentum": 0.9, "nesterov": true, "weight_decay": 0.01}},
    {"optim": "sgd", "optim_conf": {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}},
    {"optim": "fairseq_adam", "optim_conf": {"lr": 0.01, "adam_eps": 1e-3, "weight_decay": 0.1}},
    {"optim": "fairseq_adam", "optim_conf": {"lr": 0.01, "adam_betas": [0.8, 0.9], "amsgrad": true}},
    {"optim": "adadelta", "optim_conf": {"lr": 2, "rho": 0.8, "weight_decay": 0.1}},
    {"optim": "adagrad", "optim_conf": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.2, "weight_decay": 0.1}},
    {"optim": "adamax", "optim_conf": {"lr": 0.02, "weight_decay": 0.1}},
    {"optim": "asgd", "optim_conf": {"lr": 0.1, "lambd": 0.1, "t0": 3, "weight_decay": 0.1}},
    {"optim": "rmsprop", "optim_conf": {"lr": 0.01}},
    {"optim": "rmsprop", "optim_conf": {"lr": 0.003, "centered": true, "momentum": 0.5, "weight_decay": 0.1}},
    {"optim": "rprop", "optim_conf": {"lr": 0.05, "step_sizes": [1e-3, 0.03]}},
    {"optim": "lbfgs", "optim_conf": {"lr": 0.1, "max_iter": 2, "history_size": 3}},
    {"optim": "lbfgs", "updates": 5, "scheduler": "steplr", "scheduler_conf": {"step_size": 9},
     "optim_conf": {"lr": 0.5, "max_iter": 2, "max_eval": 30, "history_size": 2, "line_search_fn": "strong_wolfe"}},
    {"optim": "adam", "scheduler": "onecyclelr", "scheduler_conf": {"max_lr": 0.02, "total_steps": 21}},
    {"optim": "adamax", "scheduler": "onecyclelr", "scheduler_conf": {"max_lr": 0.02, "total_steps": 21}},
    {"optim": "rmsprop", "scheduler": "onecyclelr", "scheduler_conf": {"max_lr": 0.002, "total_steps": 21}},
    {"optim": "sgd", "scheduler": "cycliclr", "scheduler_conf": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 4}}])");
  std::vector<std::int64_t> sizes(59);
  std::ranges::generate(sizes, [rng = etude::Rng(1)]() mutable { return rng.integer(1, 30); });
  const std::vector<Batch> batches = make_batches(sizes);
  const TempDir dir;
  etude::save_pt(dir / "data.pt",
                 {{"x", joined(batches).x}, {"y", joined(batches).y}, {"sizes", torch::tensor(sizes)}});
  etude::save_pt(dir / "start.pt", snapshot(make_net()));
  for (std::size_t i = 0; i < recipes.size(); ++i) {
    etude::Section config({recipes[i]});
    etude::Section warm_up({nlohmann::json{{"scheduler_conf", {{"warmup_steps", 6}}}}});
    const auto net = make_net();
    Rig rig{.optimizer = etude::detail::optimizer_from(config),
            .scheduler = etude::detail::scheduler_from(config.has("scheduler") ? config : warm_up)};
    // A line search magnifies rounding so much that PyTorch soon parts from itself too.
    const std::int64_t updates = recipes[i].value("updates", 20);
    REQUIRE(rig.fit(net, {.max_epoch = 1, .accum_grad = 3, .grad_clip = 0.4, .max_update = updates}, batches).updates ==
            updates);
    etude::save_pt(dir / ("end" + std::to_string(i) + ".pt"), snapshot(net));
  }
  const nlohmann::json results = run_peer("optimizers.py", "torch funasr", {dir.path(), recipes.dump()});
  REQUIRE(results.size() == recipes.size());
  for (const nlohmann::json& result : results) {
    CAPTURE(result);
    CHECK(result["gap"] < (result["optim"] == "lbfgs" ? 1e-4 : 1e-5));  // its curvature estimates magnify rounding
    CHECK(result["moved"] > 0.05);
    CHECK(result["clipped"] > 0);
  }
}

TEST_CASE("each scheduler's rates match FunASR's, PyTorch's or DeepSpeed's own", "[peer]") {
  nlohmann::json recipes = nlohmann::json::parse(R"([
    ["warmuplr", {"warmup_steps": 7}], ["noamlr", {"warmup_steps": 7, "model_size": 16}],
    ["custom_lambdalr", {"warmup_steps": 5, "total_steps": 30}],
    ["tri_stage", {"phase_ratio": [0.25, 0.25, 0.5], "max_update": 30, "init_lr_scale": 0.1}],
    ["steplr", {"step_size": 3, "gamma": 0.5}], ["multisteplr", {"milestones": [2, 5, 5]}],
    ["exponentiallr", {"gamma": 0.9}], ["lambdalr", {}], ["CosineAnnealingLR", {"T_max": 6, "eta_min": 0.01}],
    ["CosineAnnealingWarmRestarts", {"T_0": 4}], ["CosineAnnealingWarmRestarts", {"T_0": 3, "T_mult": 2, "eta_min": 0.01}],
    ["cycliclr", {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 4}],
    ["cycliclr", {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 3, "step_size_down": 5, "mode": "triangular2"}],
    ["cycliclr", {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 4, "mode": "exp_range", "gamma": 0.95}],
    ["onecyclelr", {"max_lr": 0.2, "total_steps": 40}],
    ["onecyclelr", {"max_lr": 0.2, "epochs": 10, "steps_per_epoch": 4, "three_phase": true, "anneal_strategy": "linear"}],
    ["ReduceLROnPlateau", {"patience": 0, "factor": 0.5, "cooldown": 1, "min_lr": 0.02}],
    ["ReduceLROnPlateau", {"patience": 1, "mode": "max", "threshold": 0.3, "threshold_mode": "abs"}],
    ["WarmupLR", {"warmup_num_steps": 7, "warmup_min_lr": 0.01}],
    ["WarmupDecayLR", {"warmup_num_steps": 7, "total_num_steps": 30, "warmup_max_lr": 0.2, "warmup_type": "linear"}],
    ["WarmupCosineLR", {"warmup_num_steps": 7, "total_num_steps": 30, "warmup_min_ratio": 0.1}]])");
  const std::vector<double> losses{3, 2, 2.5, 2.4, 1, 1.5, 1.5, 1.2, 3.1, 0.5};
  for (nlohmann::json& recipe : recipes) {
    etude::Section config({nlohmann::json{{"scheduler", recipe[0]}, {"scheduler_conf", recipe[1]}}});
    std::vector<Reading> valid(1);
    const auto note = [&](etude::Run& run) {
      recipe[2].push_back(run.last_update().rate);
      valid[0].loss = losses[run.epoch() - 1];
    };
    const etude::LambdaLr harmonic([](std::int64_t k) { return 1 / static_cast<double>(k + 1); });
    Rig{.scheduler = recipe[0] == "lambdalr" ? etude::AnyScheduler(harmonic) : etude::detail::scheduler_from(config),
        .after = {note}}
        .fit(std::make_shared<Dial>(), {.max_epoch = 10}, std::vector<Reading>(4), valid);
  }
  const nlohmann::json gaps =
      run_peer("schedulers.py", "torch funasr deepspeed", {recipes.dump(), nlohmann::json(losses).dump()});
  REQUIRE(gaps.size() == recipes.size());
  for (std::size_t i = 0; i < gaps.size(); ++i) {
    CAPTURE(recipes[i]);
    CHECK(gaps[i] < 1e-12);
  }
}

TEST_CASE("Python and FunASR open a run's files, and etude opens FunASR's checkpoint", "[peer]") {
  const TempDir dir;
  const auto net = make_net({.batch_norm = true});
  SavingRig{.saving = {.dir = dir.path(), .average_best = 1}}.fit(net, {.max_epoch = 1}, noisy_loader(9),
                                                                  noisy_loader(3));
  net->eval();
  const Tensor x = make_batches({5})[0].x;
  etude::save_safetensors(dir / "probe.safetensors", {{"x", x}, {"y", net->predict(x)}});
  const std::string dtypes = ETUDE_SOURCE_DIR "/tests/formats/fixtures/dtypes.pt";
  etude::save_pt(dir / "dtypes.pt", weights_in(dtypes));

  nlohmann::json gaps = run_peer("weights.py", "torch funasr safetensors", {dir.path(), dtypes});
  CHECK(gaps["output"] < 1e-6);
  gaps.erase("output");
  CHECK(gaps == nlohmann::json{{"funasr", 0}, {"best", 0}, {"safetensors", 0}, {"dtypes", 0}, {"steps", 3}});
  CHECK(gap(weights_in(dir / "funasr/model.pt"), by_name(snapshot(net))) == 0);
}

TEST_CASE("the features match kaldi-native-fbank", "[peer]") {
  const TempDir dir;
  const int rate = GENERATE(8000, 16000);
  const Tensor time = torch::arange(rate + 123, torch::kDouble) / rate;
  const Tensor noise = torch::randn({rate + 123}, etude::Rng(1).generator());
  const Tensor signal = (0.3 * (9000 * time.square()).sin() + 0.01 * noise + 0.05).to(torch::kFloat) * time.gt(0.1);
  const etude::Fbank fbank({.fs = rate, .n_mels = rate / 200});
  etude::Rng rng(1);
  const Tensor features = fbank.forward({signal.data_ptr<float>(), signal.data_ptr<float>() + signal.numel()}, rng);
  etude::save_pt(dir / "fbank.pt", {{"signal", signal}, {"features", features}});
  const auto found = run_peer("fbank.py", "torch kaldi_native_fbank", {dir / "fbank.pt", std::to_string(rate)});
  CHECK(found.at("gap") < 2e-3);
}

TEST_CASE("error rates match jiwer", "[peer]") {
  etude::Rng rng(1);
  const auto sentence = [&](std::int64_t least) {
    std::string text;
    for (std::int64_t words = rng.integer(least, 6); words > 0; --words) {
      text += std::array{"a ", "ab ", "é한 ", "bab "}[rng.integer(0, 3)];
    }
    return etude::collapse_spaces(text);
  };
  nlohmann::json pairs;
  etude::ErrorCounts errors;
  for (int i = 0; i < 50; ++i) {
    pairs.push_back(std::vector{sentence(1), sentence(0)});
    errors.add(pairs.back()[0], pairs.back()[1]);
  }
  const nlohmann::json truth = run_peer("error_rates.py", "jiwer", {pairs.dump()});
  CHECK(errors.cer() == Approx(truth["cer"].get<double>()));
  CHECK(errors.wer() == Approx(truth["wer"].get<double>()));
}

}  // namespace
}  // namespace testing
