#include <etude/config/yaml.hpp>

#include "support/testing.hpp"

namespace testing {
namespace {

using nlohmann::json;

TEST_CASE("options load from JSON, strictly") {
  const auto fit = json::parse(R"({"accum_grad": "4", "max_update": 5e8, "grad_clip_type": "inf",
                                   "early_stopping": {"better": "higher"}})")
                       .get<etude::FitOptions>();
  CHECK(fit.accum_grad == 4);
  CHECK(fit.max_update == 500000000);
  CHECK(fit.grad_clip_type == kInf);
  CHECK(fit.early_stopping.better == etude::Better::higher);
  CHECK(fit.max_epoch == 100);
  const auto adam = json::parse(R"({"groups": [{"match": "*.bias", "weight_decay": 0}]})").get<etude::AdamWOptions>();
  CHECK(adam.groups.at(0).match == std::vector<std::string>{"*.bias"});
  CHECK(adam.groups.at(0).weight_decay == 0);
  CHECK(!adam.groups.at(0).lr);

  const auto refusal = [](const char* text) { return refusal_of([&] { json::parse(text).get<etude::FitOptions>(); }); };
  CHECK(refusal(R"({"max_epochs": 1})") == "max_epochs is not a known key: did you mean 'max_epoch'?");
  CHECK(refusal(R"({"max_epoch": 1.5})") == "max_epoch is 1.5, but it must be a whole number");
  CHECK_THAT(refusal(R"({"seed": -1})"), ContainsSubstring("from 0 to"));
  CHECK_THAT(refusal(R"({"early_stopping": {"better": "hihger"}})"), ContainsSubstring("early_stopping.better cannot"));
  CHECK_THAT(refusal("[1]"), ContainsSubstring("keys and values"));
}

TEST_CASE("YAML keeps its types, takes overrides, and reads back as written") {
  const TempDir dir;
  etude::Config config = etude::load_yaml(dir.write(
      "a.yaml",
      "base: &b {lr: 1e-3, eps: .5}\nconf:\n  <<: *b\n  eps: 2\n  name: '5'\n  flag: True\n  none:\nodd: n\n"));
  for (const char* change : {"++conf.betas=[0.9, 0.98]", "conf.lr=2e-3", "+path=/a b/#1: *", "++new.deep.key=null"}) {
    etude::apply_override(config, change);
  }
  CHECK(config.values == json::parse(R"({"base": {"lr": 1e-3, "eps": 0.5}, "odd": "n", "path": "/a b/#1: *",
      "conf": {"lr": 2e-3, "eps": 2, "name": "5", "flag": true, "none": null, "betas": [0.9, 0.98]},
      "new": {"deep": {"key": null}}})"));
  CHECK(etude::load_yaml(dir.write("b.yaml", etude::to_yaml(config.values))).values == config.values);

  for (const char* change : {"conf.lrr=1", "+conf.lr=1", "++conf.lr", "++conf..lr=1", "++odd.x=1", "++a=[1", "+++"}) {
    CHECK_THAT(refusal_of([&] { etude::apply_override(config, change); }), ContainsSubstring(change));
  }
}

TEST_CASE("an override with braces merges into its section, as in Hydra") {
  const TempDir dir;
  etude::Config config = etude::load_yaml(dir.write("a.yaml", "conf: {lr: 1, inner: {a: 1, b: 2}, list: [1, 2]}\n"));
  for (const char* change : {"++conf={inner: {b: 3}, list: [5]}", "+conf={eps: 4}", "conf={eps: 5}"}) {
    etude::apply_override(config, change);
  }
  CHECK(config.values.at("conf") == json::parse(R"({"lr": 1, "inner": {"a": 1, "b": 3}, "list": [5], "eps": 5})"));
  CHECK_THAT(config.origins.at("conf.lr"), ContainsSubstring("a.yaml"));
  CHECK_THAT(refusal_of([&] { etude::apply_override(config, "conf={lrr: 1}"); }), ContainsSubstring("no conf.lrr"));
  etude::apply_override(config, "++conf=null");
  etude::apply_override(config, "++conf={lr: 2}");
  CHECK(config.values.at("conf") == json{{"lr", 2}});
}

TEST_CASE("a fault in a recipe is refused with its file and line") {
  const auto [text, message] = GENERATE(table<std::string, std::string>({
      {"optim: adamm\n", "r.yaml:1: optim cannot be 'adamm': did you mean 'adam'?"},
      {"optim_conf:\n  lr: fast\n", "r.yaml:2: optim_conf.lr is \"fast\", but it must be a number"},
      {"optim_conf:\n  eps: 1\n  lr: -1\n", "r.yaml:3: optim_conf.lr is -1"},
      {"optim_conf:\n  betas: [0.9, 1.5]\n", "r.yaml:1: optim_conf: one of betas is 1.5"},
      {"optim_conf:\n  momentum: 1\n", "r.yaml:2: optim_conf.momentum is not a known key"},
      {"optim_conf: 3\n", "r.yaml:1: optim_conf is 3, but it must be a section"},
      {"train_conf:\n  accum_grad: 0\n", "r.yaml:2: train_conf.accum_grad is 0"},
      {"train_conf:\n  use_bf16: true\n  use_fp16: true\n", "r.yaml:3: train_conf.use_fp16 and use_bf16"},
      {"optim: adam\noptim: sgd\n", "r.yaml:2: optim appears twice"},
      {"optim: adam\n  lr: [\n", "r.yaml:2: not valid YAML"},
      {"a: &a [*a]\n", "check the aliases"},
      {"a: 1\n---\nb: 2\n", "second YAML document"},
      {", a: 1\n", "stray comma"},
      {"# nothing\n", "holds no settings"},
  }));
  const TempDir dir;
  const fs::path path = dir.write("r.yaml", text);
  CHECK_THAT(refusal_of([&] {
               etude::Section config(etude::load_yaml(path));
               etude::detail::optimizer_from(config);
               etude::Section train_conf = config.section("train_conf");
               etude::detail::fit_options_from(train_conf, 0);
               etude::detail::amp_from(train_conf);
             }),
             ContainsSubstring(message));
}

TEST_CASE("a recipe's intervals count batches, and become whole updates") {
  etude::Section train_conf({json{{"accum_grad", 4}, {"log_interval", 50}, {"early_stopping_patience", 3}}});
  const etude::FitOptions options = etude::detail::fit_options_from(train_conf, 9);
  CHECK(options.log_interval == 13);
  CHECK(options.validate_interval == 1250);
  CHECK(options.early_stopping.patience == 3);
  CHECK(options.seed == 9);
}

}  // namespace
}  // namespace testing
