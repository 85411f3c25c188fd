// Trained weights go into TorchScript files. The truth is what LibTorch computes with the written file.
#include <torch/script.h>

#include "etude/serving/convert.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

fs::path served_script(const std::string& kind) {
  return fs::path(ETUDE_SOURCE_DIR) / "tests/serving/fixtures" / (kind + ".torchscript");
}

/// The fixtures' model before training, and with every weight and statistic changed.
struct ScriptPair {
  ScriptPair() {
    const torch::NoGradGuard no_grad;
    torch::manual_seed(1);
    for (const auto& [name, tensor] : etude::ModuleView(tuned).state_dict()) {
      if (tensor.is_floating_point()) {
        tensor.mul_(torch::rand_like(tensor) + 1).add_(torch::rand_like(tensor));
      }
    }
  }

  etude::TunedWeights weights() const { return etude::tuned_weights(start, tuned); }

  torch::jit::Module start = torch::jit::load(served_script("scripted"));
  torch::jit::Module tuned = torch::jit::load(served_script("scripted"));
};

/// A TorchScript file that only holds these tensors.
fs::path save_holder(const fs::path& path, const etude::NamedTensors& tensors) {
  torch::jit::Module holder("Holder");
  for (const auto& [name, tensor] : tensors) {
    holder.register_parameter(name, tensor, /*is_buffer=*/false);
  }
  fs::create_directories(path.parent_path());
  holder.save(path);
  return path;
}

etude::TunedWeight weight_for(const std::string& name, std::int64_t rows, std::set<std::string> branches) {
  const Tensor before = torch::randn({rows, 7});
  return {.name = name, .before = before, .after = before + 1, .changed = true, .branches = std::move(branches)};
}

TEST_CASE("a converted TorchScript file computes what the trained module does") {
  const std::string kind = GENERATE("scripted", "traced", "frozen", "quantized");
  CAPTURE(kind);
  const TempDir dir;
  ScriptPair pair;
  const etude::ConversionReport report = etude::convert_into(pair.weights(), {served_script(kind)}, dir / "new/out");
  CHECK(report.files.at(0).replaced.size() >= 4);
  CHECK(report.left_out.empty());
  torch::jit::ExtraFilesMap extra{{"units.txt", ""}};
  torch::jit::Module written = torch::jit::load(dir / "new/out", std::nullopt, extra);
  CHECK(extra["units.txt"].size() == 400);
  const Tensor x = torch::rand({16, 4}) * 0.3;
  const Tensor truth = pair.tuned.forward({x}).toTensor();
  const auto error = [&](torch::jit::Module& module) {
    return (module.forward({x}).toTensor() - truth).abs().max().item<double>();
  };
  CHECK(error(written) < (kind == "quantized" ? 0.1 : 1e-5));
  CHECK(error(pair.start) > 0.5);

  // A second adaptation goes into the first one's output, whose CRCs are checked then.
  etude::convert_into(etude::tuned_weights(pair.tuned, pair.start), {dir / "new/out"}, dir / "back");
  CHECK(torch::jit::load(dir / "back").forward({x}).toTensor().allclose(pair.start.forward({x}).toTensor(), 0, 0.1));
  CHECK_THAT(refusal_of([&] { etude::convert_into(pair.weights(), {dir / "new/out"}, dir / "twice"); }),
             ContainsSubstring("new/out"));
  CHECK(!fs::exists(dir / "twice"));
}

TEST_CASE("a TorchScript file whose quantization cannot be repeated is refused") {
  const TempDir dir;
  etude::TunedWeights weights = ScriptPair().weights();
  const auto refusal = [&](const std::string& kind) {
    return refusal_of([&] { etude::convert_into(weights, {served_script(kind)}, dir / "out"); });
  };
  CHECK_THAT(refusal("static"), ContainsSubstring("static quantization"));
  etude::TunedWeight& head = *std::ranges::find(weights, "head.weight", &etude::TunedWeight::name);
  head.before = head.before * 0.99999;
  CHECK_THAT(refusal("quantized"), ContainsSubstring("head.weight, but quantize_dynamic's default"));
}

TEST_CASE("a served file keeps no trained adapter, and no stale weight that another file has taken") {
  const TempDir dir;
  torch::manual_seed(0);
  const etude::TunedWeights weights{
      weight_for("matrix", 5, {"model"}),
      {.name = "shift", .before = torch::zeros(5), .after = torch::ones(5), .changed = true, .branches = {"model"}}};
  const auto file = [&](const std::string& name, const std::string& shift, const Tensor& adapter) {
    return save_holder(dir / name, {{"matrix", weights[0].before}, {shift, weights[1].before}, {"lora_B", adapter}});
  };
  const auto refusal = [&](const std::vector<fs::path>& served) {
    return refusal_of([&] { etude::convert_into(weights, served, dir / "refused"); });
  };
  const fs::path whole = file("whole", "shift", torch::zeros({5, 2}));
  CHECK(etude::convert_into(weights, {whole}, dir / "out").files.at(0).replaced.size() == 2);
  CHECK_THAT(refusal({file("adapted", "shift", torch::randn({5, 2}))}), ContainsSubstring("not merged, in lora_B"));
  CHECK_THAT(refusal({whole, file("nameless", "c0", torch::zeros({5, 2}))}),
             ContainsSubstring("trained shift, which inference uses, in " + (dir / "nameless").string()));
}

TEST_CASE("a served model may lack a whole branch, but no part of a branch") {
  const TempDir dir;
  torch::manual_seed(0);
  etude::TunedWeights weights{weight_for("body", 5, {"CTC", "decoder"}), weight_for("ctc", 6, {"CTC"}),
                              weight_for("first", 8, {"decoder"}), weight_for("second", 9, {"decoder"}),
                              weight_for("sampler", 10, {})};
  const auto file = [&](const std::string& name, const std::vector<std::size_t>& places) {
    etude::NamedTensors tensors;
    for (const std::size_t place : places) {
      tensors.emplace_back(c10::str("w", place), weights[place].before);
    }
    return save_holder(dir / name, tensors);
  };
  const auto refusal = [&](const std::vector<fs::path>& served) {
    return refusal_of([&] { etude::convert_into(weights, served, dir / "refused/out"); });
  };
  using Names = std::vector<std::string>;
  CHECK(etude::convert_into(weights, {file("ctc", {0, 1})}, dir / "a").left_out == Names{"first", "second", "sampler"});
  CHECK(etude::convert_into(weights, {file("encoder", {0}), file("decoder", {2, 3})}, dir / "b").left_out ==
        Names{"ctc", "sampler"});
  CHECK(torch::jit::load(dir / "b/decoder").attr("w3").toTensor().equal(weights[3].after));
  CHECK_THAT(refusal({dir / "ctc", file("half", {2})}), ContainsSubstring("cannot place the trained second,"));
  CHECK_THAT(refusal({dir / "encoder"}), ContainsSubstring("cannot place the trained ctc, first, second,"));
  CHECK_THAT(refusal({dir / "ctc", file("other/ctc", {0})}), ContainsSubstring("two files would both be written"));
  CHECK_THAT(refusal({save_holder(dir / "stranger", {{"w", torch::randn({5, 7})}})}),
             ContainsSubstring("holds none of"));

  // Another model may differ only where this training has changed nothing.
  weights[1] = weight_for("ctc", 6, {"CTC"});
  weights[1].after = weights[1].before;
  weights[1].changed = false;
  CHECK_THAT(refusal({dir / "ctc"}), ContainsSubstring("'ctc'") && ContainsSubstring("'w1' in"));

  weights[3] = weights[2];
  weights[3].name = "second";
  weights[3].after = weights[3].before * 2;
  CHECK_THAT(refusal({file("equal", {0, 2, 3})}), ContainsSubstring("ambiguous"));
  CHECK_THAT(refusal({save_holder(dir / "tied", {{"first", weights[2].before}, {"second", weights[2].before}})}),
             ContainsSubstring("training has made the two differ"));
  CHECK(!fs::exists(dir / "refused"));
}

TEST_CASE("a weight times a constant is rewritten, and a weight over its own norm is refused") {
  const TempDir dir;
  torch::manual_seed(2);
  etude::TunedWeights weights{weight_for("first", 5, {"model"}), weight_for("second", 6, {"model"})};
  const Tensor weight = weights[1].before.mul_(4);
  const auto convert = [&](const Tensor& divisor) {
    const fs::path served = save_holder(dir / "served", {{"a", weights[0].before}, {"b", weight / divisor}});
    etude::convert_into(weights, {served}, dir / "out");
  };
  convert(torch::tensor(8.0));
  CHECK(torch::jit::load(dir / "out").attr("b").toTensor().allclose(weights[1].after / 8));
  for (const Tensor& size : {weight.norm(), weight.abs().max(), weight.std(), weight.square().mean().sqrt()}) {
    CHECK_THAT(refusal_of([&] { convert(size); }), ContainsSubstring("is near to the starting values of second"));
  }
}

TEST_CASE("convert_into never writes over an input") {
  const TempDir dir;
  const std::string bytes = read_file(served_script("scripted"));
  const fs::path served = dir.write("in/served.pt", bytes);
  const fs::path weights = dir.write("weights.pt", "kept");
  fs::create_symlink(served, dir / "soft");
  fs::create_hard_link(served, dir / "hard");
  fs::create_directory_symlink(dir / "in", dir / "folder");
  const ScriptPair pair;
  for (const char* output :
       {"in/served.pt", "in", "soft", "hard", "folder/served.pt", "new/../in/served.pt", "weights.pt"}) {
    CAPTURE(output);
    CHECK_THAT(refusal_of([&] { etude::convert_into(pair.weights(), {served}, dir / output, {.inputs = {weights}}); }),
               ContainsSubstring("never written over"));
  }
  CHECK(read_file(served) == bytes);
  CHECK(read_file(weights) == "kept");
  CHECK(std::distance(fs::directory_iterator(dir.path()), {}) == 5);
}

TEST_CASE("outputs that cannot all be put in place leave the earlier files") {
  const TempDir dir;
  dir.write("a", "old");
  {
    etude::detail::OutputFiles files;
    for (const char* name : {"a", "b", "c"}) {
      files.write(dir / name, [](const etude::detail::File& file) { file.write("new"); });
    }
    dir.write("c/in-the-way", "");
    CHECK_THAT(error_of([&] { files.commit(); }), ContainsSubstring("cannot rename"));
  }
  CHECK(read_file(dir / "a") == "old");
  CHECK(std::distance(fs::directory_iterator(dir.path()), {}) == 2);
}

TEST_CASE("a damaged TorchScript file, or another kind of file, is refused") {
  const TempDir dir;
  const etude::TunedWeights weights = ScriptPair().weights();
  const auto refusal = [&](const std::string& content) {
    return refusal_of([&] { etude::convert_into(weights, {dir.write("served.onnx", content)}, dir / "out"); });
  };
  const std::string bytes = read_file(served_script("scripted"));
  CHECK_THAT(refusal(bytes.substr(0, bytes.size() / 2)), ContainsSubstring("damaged"));
  for (const std::string& member : std::vector<std::string>{"data/0", "data.pkl", "code/__torch__.py"}) {
    std::string changed = bytes;
    changed.at(bytes.find(member) + member.size() + 9) ^= 1;
    CHECK_THAT(refusal(changed), ContainsSubstring("'" + member + "' is damaged"));
  }
  CHECK_THAT(refusal(read_file(fs::path(ETUDE_SOURCE_DIR) / "tests/formats/fixtures/bare.pt")),
             ContainsSubstring("no TorchScript module"));
  CHECK_THAT(refusal("lmgg and more"), ContainsSubstring("--to ggml"));
  CHECK_THAT(refusal(""), ContainsSubstring("neither"));
  CHECK(!fs::exists(dir / "out"));
}

}  // namespace
}  // namespace testing
