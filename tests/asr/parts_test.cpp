// Audio, augmentation, tokens and the model.
#include "etude/speech/audio.hpp"
#include "support/ctc.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

TEST_CASE("a tone read at any rate and channel count is the same tone") {
  const TempDir dir;
  const int rate = GENERATE(8000, 16000, 22050, 44100, 48001);
  const fs::path path = write_audio(dir / GENERATE("a.wav", "a.flac"), tone(1234, rate, 0.5), rate, GENERATE(1, 2));
  // torchaudio's filter, which new runs read with, has more ripple than the filter of a stored run.
  const auto [version, ripple] = GENERATE(table<std::uint8_t, double>({{1, 5e-4}, {etude::kReaderVersion, 1e-3}}));
  const Tensor samples = torch::tensor(etude::read_audio({.source = path, .reader_version = version}, 16000));
  REQUIRE(samples.size(0) == 8000);
  CHECK((samples - torch::tensor(tone(1234, 16000, 0.5))).slice(0, 200, -200).abs().max().item<double>() < ripple);
}

TEST_CASE("resampling removes what the new rate cannot hold") {
  const Tensor samples = torch::tensor(etude::resample(tone(10000, 48000, 0.5), 48000, 16000));
  CHECK(samples.slice(0, 200, -200).abs().max().item<double>() < 1e-3);
}

TEST_CASE("damaged audio is refused by name") {
  const TempDir dir;
  for (const std::string name : {"cut.wav", "cut.flac"}) {
    fs::resize_file(write_audio(dir / name, tone(300, 16000, 2), 16000), 5000);
  }
  dir.write("text.wav", "this is no recording");
  for (const std::string name : {"cut.wav", "cut.flac", "text.wav", "missing.wav"}) {
    CHECK_THAT(refusal_of([&] { etude::read_audio(dir / name, 16000); }), ContainsSubstring(name));
  }
}

TEST_CASE("augmentation keeps to its limits, and leaves its input alone") {
  const Tensor features = torch::ones({100, 20});
  etude::Rng rng(1);
  CHECK(etude::augment(features, 1, 1, {}, rng).equal(features));
  std::set<std::int64_t> lengths;
  for (int i = 0; i < 100; ++i) {
    const Tensor changed =
        etude::augment(features, etude::draw_stretch({0.2}, rng), 90, {0.2, 0.1, 0, 1, 5, 1, 8}, rng);
    lengths.insert(changed.size(0));
    CHECK(changed.eq(0).all(0).sum().item<int>() <= 5);
    CHECK(changed.eq(0).all(1).sum().item<int>() <= 8);
    CHECK(changed.max().item<double>() == Approx(1));
  }
  CHECK(*lengths.begin() == 90);
  CHECK(*lengths.rbegin() == Approx(119).margin(1));
  CHECK(features.eq(1).all().item<bool>());
}

TEST_CASE("tokens are UTF-8 characters, and CTC paths collapse") {
  const etude::AlphabetTokenizer tokens = etude::AlphabetTokenizer::from({"é", " ", "語", "a"});
  CHECK(etude::split_characters("é  語\ta") == std::vector<std::string>{"é", " ", "語", " ", "a"});
  CHECK(tokens.symbols() == std::vector<std::string>{"<blank>", "\uFFFD", " ", "a", "é", "語"});
  CHECK(tokens.encode(" 語x ") == std::vector<std::int64_t>{5, 1});
  CHECK(tokens.decode_ctc(std::vector<std::int64_t>{2, 3, 3, 0, 3, 2, 0, 2, 5, 5}) == "aa 語");
  etude::ErrorCounts errors;
  errors.add("the cat", "the bat sat");
  CHECK(errors.cer() == Approx(500.0 / 7));
  CHECK(errors.wer() == Approx(100));
}

TEST_CASE("an utterance's validation loss does not depend on its batch") {
  const auto model = make_ctc();
  model->eval();
  etude::Rng rng(1);
  const etude::SpeechBatch together = speech_of({0, 3, 5}, rng);
  double sum = 0;
  for (std::int64_t i = 0; i < 3; ++i) {
    const etude::SpeechBatch alone{
        .speech = etude::pad({together.speech.values[i].narrow(0, 0, together.speech.sizes[i])}),
        .text = etude::pad({together.text.values[i]})};
    sum += model->validation_step(alone).loss.item<double>();
  }
  CHECK(model->validation_step(together).loss.item<double>() == Approx(sum / 3).epsilon(1e-5));
}

TEST_CASE("min_frames is exactly where the CTC loss becomes finite") {
  const std::vector<std::int64_t> ids{3, 3, 4, 5, 5};
  const auto loss = [&](std::int64_t frames) {
    const etude::SpeechBatch batch{.speech = etude::pad({torch::randn({frames, 12})}),
                                   .text = etude::pad({torch::tensor(ids)})};
    return make_ctc()->forward(batch).loss.item<double>();
  };
  CHECK(std::isfinite(loss(asr::AsrModelImpl::min_frames(ids))));
  CHECK(!std::isfinite(loss(asr::AsrModelImpl::min_frames(ids) - 1)));
}

TEST_CASE("lengths that a manifest lacks come from the recordings' headers") {
  const TempDir dir;
  write_audio(dir / "a.wav", tone(300, 22050, 1.5), 22050, 2);
  write_audio(dir / "b.flac", tone(300, 8000, 0.29), 8000);
  dir.write("c.wav", "not a recording");
  dir.write("text", "a X\nb Y\nc Z\n");
  dir.write("wav.scp", "a a.wav\nb b.flac\nc c.wav\n");
  CHECK_THAT(refusal_of([&] { etude::read_manifest(dir.path()); }),
             ContainsSubstring("wav.scp:3: ") && ContainsSubstring("neither WAV nor FLAC"));
  const etude::Manifest manifest = etude::read_manifest(dir.path(), {.max_unreadable = 1});
  REQUIRE(manifest.size() == 2);
  CHECK(manifest[0].source_len == 150);
  CHECK(manifest[1].source_len == 29);
  CHECK(manifest.rejects.at(0).key == "c");
}

TEST_CASE("a change of speed shortens a tone and raises it") {
  const Tensor faster = torch::tensor(etude::change_speed(tone(1000, 16000, 1.1), 1.1));
  REQUIRE(faster.size(0) == 16000);
  CHECK((faster - torch::tensor(tone(1100, 16000, 1))).slice(0, 100, -100).abs().max().item<double>() < 1e-3);
}

}  // namespace
}  // namespace testing
