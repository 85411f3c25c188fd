// A run that has gone wrong must not look like one that went well.
#include "etude/config/training_config.hpp"
#include "support/ctc.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

TEST_CASE("a diverged model's validation loss is not 0, and an utterance that is too short adds no loss") {
  const auto model = make_ctc();
  model->eval();
  const torch::NoGradGuard no_grad;
  etude::Rng rng(1);
  const etude::SpeechBatch whole = speech_of({0}, rng);
  const Tensor frames = whole.speech.values[0];
  const Tensor text = whole.text.values[0];
  const etude::SpeechBatch with_short{.speech = etude::pad({frames, frames.narrow(0, 0, 1)}),
                                      .text = etude::pad({text, text})};
  const auto loss_of = [&](const etude::SpeechBatch& batch) {
    return model->validation_step(batch).loss.item<double>();
  };
  CHECK(2 * loss_of(with_short) == Approx(loss_of(whole)).epsilon(1e-4));
  model->named_parameters()["head.bias"][0].fill_(1e30);
  CHECK(loss_of(with_short) > 1e6);
}

TEST_CASE("a run that fails after its last update leaves no summary") {
  struct FailsLate {
    static void on_fit_end(const etude::Run& /*run*/) { throw etude::Error("the upload has failed"); }
  };
  const TempDir dir;
  etude::Trainer trainer{std::make_shared<Dial>(),
                         etude::Sgd{},
                         etude::ConstantLr{},
                         on_cpu(),
                         etude::JsonReporter{{.dir = dir / "exp"}},
                         FailsLate{}};
  CHECK_THROWS_AS(trainer.fit(std::vector<Reading>(2), {.max_epoch = 1}), etude::Error);
  CHECK(read_rows(dir / "exp/metrics.jsonl").back().at("kind") == "failed");
  CHECK(!fs::exists(dir / "exp/summary.json"));
}

TEST_CASE("a trial of two updates that is resumed as a long run keeps a useful rate") {
  etude::TrainingConfig config({.values = {{"dataset_conf", {{"batch_size", 1}}}}});
  config.scheduler.fit_to_run(2);
  CHECK(config.scheduler.rate(1, 1) == Approx(1));
  CHECK(config.scheduler.rate(1, 19) == Approx(1 / std::sqrt(19)));
  CHECK(config.scheduler.rate(1, 100000) == Approx(1 / std::sqrt(20)));
  CHECK(config.scheduler.rate(1, 2500000) == Approx(0.1));  // as without fitting
}

TEST_CASE("a dry run refuses a freeze_param that names nothing") {
  const TempDir dir;
  CHECK_THAT(output_of(tone_training(dir, {"++freeze_param=encoder", "--dry-run"}), 2),
             ContainsSubstring("freeze_param has 'encoder'"));
}

TEST_CASE("a report is written for a folder whose config.yaml is another program's") {
  const TempDir dir;
  dir.write("exp/metrics.jsonl", "");
  dir.write("exp/config.yaml", "- a list\n");
  output_of({(ETUDE_PROGRAM_DIR "/etude-asr"), "report", dir / "exp", "-o", dir / "page.html"});
  CHECK_THAT(read_file(dir / "page.html"), ContainsSubstring("config.yaml holds no settings"));
}

}  // namespace
}  // namespace testing
