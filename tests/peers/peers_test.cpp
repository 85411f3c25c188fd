// Checks against Python's tools. Each hands its inputs and results over in a .pt file.
#include "asr/fbank.hpp"
#include "asr/text.hpp"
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
    {"optim": "sgd", "optim_conf": {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}}])");
  std::vector<std::int64_t> sizes(59);
  std::ranges::generate(sizes, [rng = etude::Rng(1)]() mutable { return rng.integer(1, 30); });
  const std::vector<Batch> batches = make_batches(sizes);
  const TempDir dir;
  etude::save_pt(dir / "data.pt",
                 {{"x", joined(batches).x}, {"y", joined(batches).y}, {"sizes", torch::tensor(sizes)}});
  etude::save_pt(dir / "start.pt", snapshot(make_net()));
  for (std::size_t i = 0; i < recipes.size(); ++i) {
    etude::Section config({recipes[i]});
    const auto net = make_net();
    Rig rig{.optimizer = etude::optimizer_from(config), .scheduler = etude::WarmupLr{{.warmup_steps = 6}}};
    REQUIRE(rig.fit(net, {.max_epoch = 1, .accum_grad = 3, .grad_clip = 0.4}, batches).updates == 20);
    etude::save_pt(dir / ("end" + std::to_string(i) + ".pt"), snapshot(net));
  }
  const nlohmann::json results = run_peer("optimizers.py", "torch", {dir.path(), recipes.dump()});
  REQUIRE(results.size() == recipes.size());
  for (const nlohmann::json& result : results) {
    CAPTURE(result);
    CHECK(result["gap"] < 1e-5);
    CHECK(result["moved"] > 0.05);
    CHECK(result["clipped"] > 0);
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
  const asr::Fbank fbank({.fs = rate, .n_mels = rate / 200});
  etude::save_pt(
      dir / "fbank.pt",
      {{"signal", signal}, {"features", fbank({signal.data_ptr<float>(), signal.data_ptr<float>() + signal.numel()})}});
  CHECK(run_peer("fbank.py", "torch kaldi_native_fbank", {dir / "fbank.pt", std::to_string(rate)})["gap"] < 2e-3);
}

TEST_CASE("error rates match jiwer", "[peer]") {
  etude::Rng rng(1);
  const auto sentence = [&](std::int64_t least) {
    std::string text;
    for (std::int64_t words = rng.integer(least, 6); words > 0; --words) {
      text += std::array{"a ", "ab ", "é語 ", "bab "}[rng.integer(0, 3)];
    }
    return asr::normalised(text);
  };
  nlohmann::json pairs;
  asr::Errors errors;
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
