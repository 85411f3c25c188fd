#include "support/saving.hpp"

namespace testing {
namespace {

using Names = std::vector<std::string>;

/// Another Net's weights, under the names that `rename` gives.
fs::path write_renamed(const TempDir& dir, const std::function<std::string(const std::string&)>& rename) {
  etude::NamedTensors tensors = snapshot(make_net({.seed = 1}));
  for (auto& [name, tensor] : tensors) {
    name = rename(name);
  }
  etude::save_pt(dir / "weights.pt", tensors);
  return dir / "weights.pt";
}

TEST_CASE("pretrained weights load under a wrapper's prefix, a scope map or the older form") {
  const TempDir dir;
  const auto check_whole = [](const etude::PretrainedOptions& options) {
    const auto net = make_net();
    const etude::LoadReport report = etude::load_pretrained(net, options);
    CHECK(report.notice().kind == etude::NoticeKind::info);
    CHECK(gap(snapshot(net), snapshot(make_net({.seed = 1}))) == 0);
  };
  check_whole({write_renamed(dir, [](auto& name) { return "module._orig_mod." + name; })});
  const fs::path path = write_renamed(dir, [](auto& name) { return "module.net." + name; });
  check_whole({path, {{"elsewhere.", ""}, {"net.", ""}, {"nowhere.", "first."}}});
  check_whole(etude::parse_init_param(path.string() + ":net"));

  const auto net = make_net();
  const etude::LoadReport part =
      etude::load_pretrained(net, etude::parse_init_param(path.string() + ":net.first:first:net.first.bias"));
  CHECK(part.loaded == Names{"first.weight"});
  CHECK(part.missing == Names{"first.bias"});
  CHECK(part.unexpected.empty());
  CHECK(net->second->weight.equal(make_net()->second->weight));
}

TEST_CASE("of two scope rules that apply, the last wins") {
  const TempDir dir;
  etude::save_safetensors(dir / "w",
                          {{"w", torch::ones({1})}, {"a.w", torch::full({1}, 2)}, {"b.w", torch::full({1}, 3)}});
  const auto dial = std::make_shared<Dial>();
  CHECK(etude::load_pretrained(dial, {dir / "w", {{"b.", ""}, {"a.", ""}}}).unexpected == Names{"b.w", "w"});
  CHECK(dial->value() == 2);
}

TEST_CASE("loading reports what is missing, unexpected, mis-shaped and excluded, by name") {
  const TempDir dir;
  etude::save_pt(dir / "w.pt", {{"first.weight", torch::ones({8, 4}, torch::kHalf)},
                                {"first.bias", torch::ones({9})},
                                {"second.bias", torch::ones({1})},
                                {"third.bias", torch::ones({1})}});
  const auto net = make_net();
  CHECK_THAT(refusal_of([&] { etude::load_pretrained(net, {dir / "w.pt"}); }),
             ContainsSubstring("first.bias is [9] in the file and [8] in the model"));
  CHECK(gap(snapshot(net), snapshot(make_net())) == 0);
  etude::PretrainedOptions options{.path = dir / "w.pt", .excludes = {"second.bias"}, .ignore_init_mismatch = true};
  CHECK_THAT(etude::load_pretrained(net, options).notice().message,
             ContainsSubstring("loaded 1 tensors") && ContainsSubstring("1 excluded: second.bias") &&
                 ContainsSubstring("1 missing: second.weight") && ContainsSubstring("1 unexpected: third.bias") &&
                 ContainsSubstring("1 mis-shaped: first.bias"));
  CHECK(net->first->weight.equal(torch::ones({8, 4})));
  CHECK(net->second->bias.equal(make_net()->second->bias));
  options.strict = true;
  CHECK_THAT(refusal_of([&] { etude::load_pretrained(net, options); }), ContainsSubstring("lacks second.weight"));
}

TEST_CASE("a wrong path, a file that matches nothing and a pattern that names nothing are errors") {
  const TempDir dir;
  const auto refusal = [](const etude::PretrainedOptions& options) {
    return refusal_of([&] { etude::load_pretrained(make_net(), options); });
  };
  const fs::path path = write_renamed(dir, [](auto& name) { return "encoder." + name; });
  CHECK_THAT(refusal({dir / "absent.pt"}), ContainsSubstring("absent.pt: No such file"));
  CHECK_THAT(refusal({dir.path()}), ContainsSubstring("is a folder"));
  CHECK_THAT(refusal({path}), ContainsSubstring("nothing in") && ContainsSubstring("scope_map"));
  CHECK_THAT(refusal({.path = path, .excludes = {"firs"}}), ContainsSubstring("excludes has 'firs'"));
  CHECK_THAT(refusal_of([] { etude::freeze(make_net(), {{"encoder"}}); }),
             ContainsSubstring("freeze_param has 'encoder'"));
  CHECK_THAT(refusal_of([] { etude::freeze(make_net(), {.lora_only = true}); }), ContainsSubstring("add LoRA layers"));
}

TEST_CASE("what was excluded from the pretrained weights keeps its training on a resume") {
  const TempDir dir;
  const fs::path path = write_renamed(dir, [](auto& name) { return name; });
  const auto train = [&](const std::string& run, std::int64_t updates) {
    const auto net = make_net();
    etude::load_pretrained(net, {.path = path, .excludes = {"second"}});
    etude::freeze(net, {{"first.weight"}});
    SavingRig{.saving = {.dir = dir / run}}.fit(net, {.max_update = updates}, noisy_loader(30));
    CHECK(net->first->weight.equal(make_net({.seed = 1})->first->weight));
    return snapshot(net);
  };
  train("broken", 2);
  CHECK(gap(train("broken", 5), train("unbroken", 5)) == 0);
}

TEST_CASE("lora_only trains LoRA's parameters and the chosen biases, and the summary counts them") {
  const auto trained = [](const char* bias) {
    const auto net = make_net();
    net->first->register_parameter("lora_A", torch::ones({2, 4}));
    etude::freeze(net, nlohmann::json{{"lora_only", true}, {"lora_bias", bias}}.get<etude::FreezeOptions>());
    return to_string(etude::summarize(net));
  };
  CHECK_THAT(trained("none"), ContainsSubstring("57 parameters, 8 trainable (14.04%)"));
  CHECK_THAT(trained("lora_only"), ContainsSubstring(" 16 trainable"));
  CHECK_THAT(trained("all"), ContainsSubstring(" 17 trainable"));
}

TEST_CASE("FunASR's fine-tuning keys are read") {
  etude::Section config({nlohmann::json::parse(
      R"({"init_param": ["a.pt", "b.pt::decoder"], "scope_map": "module.,None,enc.,encoder.", "excludes": "ctc,llm."})")});
  const std::vector<etude::PretrainedOptions> all = etude::detail::pretrained_options_from(config);
  CHECK(!all.at(0).ignore_init_mismatch);
  CHECK(all.at(0).scope_map.at(0).model.empty());
  CHECK(all.at(0).scope_map.at(1).model == "encoder.");
  CHECK(all.at(1).dst == "decoder");
  CHECK(all.at(1).excludes == Names{"ctc", "llm."});
}

}  // namespace
}  // namespace testing
