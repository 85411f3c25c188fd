#include "support/losses.hpp"
#include "support/python.hpp"

namespace testing {
namespace {

TEST_CASE("the transducer loss and its gradient agree with torchaudio's", "[peer]") {
  // Only PyPI's torchaudio has this loss, and it needs PyPI's torch, which takes gigabytes.
  const char* python = std::getenv("ETUDE_TORCHAUDIO_PYTHON");
  if (python == nullptr) {
    SKIP("this peer check needs a Python with PyPI's torchaudio: name one in ETUDE_TORCHAUDIO_PYTHON");
  }
  const TempDir dir;
  std::vector<std::string> files;
  const auto add = [&](const LossCase& c, const Tensor& logits) {
    const Tensor losses =
        etude::rnnt_loss(logits, c.targets, c.frames, c.tokens, {.blank = c.blank, .per_utterance = true});
    files.push_back(dir / (std::to_string(files.size()) + ".pt"));
    etude::save_pt(files.back(), {{"logits", logits},
                                  {"targets", c.targets},
                                  {"frames", torch::tensor(c.frames)},
                                  {"tokens", torch::tensor(c.tokens)},
                                  {"blank", torch::tensor(c.blank)},
                                  {"losses", losses},
                                  {"gradient", torch::autograd::grad({losses.sum()}, {logits})[0]}});
  };
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    const LossCase c = LossCase::random(seed);
    add(c, c.values(c.real_nodes(), c.classes));
  }
  // torchaudio sums logarithms in fp32, so over 3,000 frames it is this accurate only for a small loss. These logits
  // favour the blank, as a trained model's do.
  const LossCase c(1, {3000, 1700}, {4, 2}, 4);
  add(c, c.values(c.real_nodes(), 4) + (12 * torch::arange(4).eq(c.blank)));

  const nlohmann::json results = run_script(python, "rnnt.py", files);
  REQUIRE(results.size() == files.size());
  for (const nlohmann::json& result : results) {
    CHECK(result["loss"] < 1e-4);
    CHECK(result["gradient"] < 1e-4);
  }
}

}  // namespace
}  // namespace testing
