// Long recordings in windows, and the form in which transcripts are written and scored.
#include "etude/speech/char_tokenizer.hpp"
#include "etude/speech/fbank.hpp"
#include "etude/speech/text.hpp"
#include "etude/speech/transcribe.hpp"
#include "etude/speech/unicode.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

/// Words of 0.4 to 1.6 s and pauses of 0.35 s, over faint noise. Each word is one tone.
struct SpokenTones {
  SpokenTones(int rate, double seconds) {
    etude::Rng rng(1);
    while (static_cast<double>(samples.size()) < seconds * rate) {
      const std::vector<float> word = tone(rng.uniform(200, 900), rate, rng.uniform(0.4, 1.6));
      samples.insert(samples.end(), word.begin(), word.end());
      samples.resize(samples.size() + static_cast<std::size_t>(0.35 * rate));
      ++words;
    }
    const Tensor all = torch::from_blob(samples.data(), {std::ssize(samples)});
    all.add_(torch::randn(all.sizes(), rng.generator()), 0.002);
  }

  std::vector<float> samples;
  std::int64_t words = 0;
};

/// Writes "w" for each run of loud frames, so that a word which is cut counts twice.
std::string loud_runs(const Tensor& features) {
  const Tensor loud = torch::constant_pad_nd((features.amax(1) > 19).to(torch::kLong), {1, 0});
  return c10::Join(" ", std::vector<std::string>((loud.diff() > 0).sum().item<std::int64_t>(), "w"));
}

TEST_CASE("a long recording's windows are its samples, at any rate, and end in pauses") {
  const TempDir dir;
  const int rate = GENERATE(4000, 4410);
  const etude::Utterance utterance{.source = write_audio(dir / "a.flac", SpokenTones(rate, 45).samples, rate, 2),
                                   .start = 0.3};
  etude::AudioWindows windows(utterance, 4000, {.whole = 10, .shortest = 3, .longest = 6});
  std::vector<float> joined;
  while (const std::optional<std::vector<float>> window = windows.next()) {
    CHECK(window->size() <= 6 * 4000);
    CHECK(window->size() >= 4000);
    CHECK(std::all_of(window->end() - 200, window->end(), [](float sample) { return std::abs(sample) < 0.02; }));
    joined.insert(joined.end(), window->begin(), window->end());
  }
  CHECK((joined == etude::read_audio(utterance, 4000)));
  CHECK((etude::AudioWindows(utterance, 4000, {.whole = 50}).next() == joined));
}

TEST_CASE("an endless recording is read no further than its next window needs, also without a pause") {
  std::int64_t seconds_read = 0;
  etude::AudioWindows windows([&] { return tone(100 + static_cast<double>(++seconds_read), 1000, 1); }, 1000,
                              {.whole = 4, .shortest = 2, .longest = 4});
  std::int64_t given = 0;
  for (int i = 0; i < 20; ++i) {
    const std::int64_t size = std::ssize(windows.next().value());
    CHECK((size >= 2000 && size <= 4000));
    CHECK(seconds_read * 1000 <= given + 6000);
    given += size;
  }
}

TEST_CASE("no word of a long recording is lost or split, and each transcript comes in its turn") {
  const TempDir dir;
  const SpokenTones speech(8000, 25);
  const auto fbank = std::make_shared<etude::Fbank>(etude::FbankOptions{.fs = 8000, .n_mels = 10});
  std::size_t most_windows = 0;
  const etude::WindowedModel model{
      fbank, {.whole = 5, .shortest = 1, .longest = 4}, [&](const std::vector<etude::SpeechWindow>& windows) {
        most_windows = std::max(most_windows, windows.size());
        std::vector<etude::Transcript> transcripts(windows.size());
        for (std::size_t i = 0; i < windows.size(); ++i) {
          transcripts[i].text = loud_runs(windows[i].features);
        }
        return transcripts;
      }};
  const std::string expected = c10::Join(" ", std::vector<std::string>(speech.words, "w"));
  // The long recording's windows fall into two pools.
  std::vector<etude::Utterance> utterances(255, {.source = write_audio(dir / "b.wav", tone(300, 8000, 0.1), 8000)});
  utterances[250].source = write_audio(dir / "a.wav", speech.samples, 8000);
  utterances[254].source = write_audio(dir / "silence.wav", std::vector<float>(48000), 8000);
  std::vector<std::string> texts;
  etude::transcribe(model, utterances, [&](std::size_t index, const etude::Transcript& transcript) {
    REQUIRE(index == texts.size());
    texts.push_back(transcript.text);
    REQUIRE((transcript.windows == 0) == (index == 254));
  });
  CHECK(texts.at(250) == expected);
  CHECK(std::ranges::count(texts, "w") == 253);
  CHECK(most_windows == 256);
  CHECK(etude::transcribe(model, speech.samples).text == expected);
  CHECK(etude::transcribe(model, std::vector<float>{}).windows == 0);

  etude::Rng rng(0);
  etude::Transcript of_features{.windows = 0};
  for (const Tensor& window : etude::feature_windows(fbank->forward(speech.samples, rng), *fbank, model.windows)) {
    CHECK(window.size(0) <= 400);
    of_features.append({.text = loud_runs(window)});
  }
  CHECK(of_features.text == expected);
  const etude::WindowOptions fitted = etude::WindowOptions{}.fitted(*fbank, /*max_frames=*/500);
  CHECK(fbank->num_frames(std::llround(fitted.whole * 8000)) == 500);
  CHECK(fbank->num_frames(std::llround(fitted.longest * 8000)) == 500);
}

TEST_CASE("the errors of long transcripts are the edit distance") {
  etude::Rng rng(0);
  for (int round = 0; round < 40; ++round) {
    std::array<std::string, 2> texts;
    for (std::string& text : texts) {
      text.resize(rng.integer(0, round % 2 == 0 ? 200 : 66));
      std::ranges::generate(text, [&] { return static_cast<char>('a' + rng.integer(0, 2)); });
    }
    etude::ErrorCounts errors;
    errors.add(texts[0], texts[1]);
    CHECK(errors.character_errors == etude::edit_distance(texts[0], texts[1]));
  }
}

TEST_CASE("case and punctuation are ignored in any script") {
  CHECK(etude::without_case_and_punctuation(" Don’t GO, Mr. Twenty-One!") == "dont go mr twenty one");
  CHECK(etude::without_case_and_punctuation("«Straße» ¿E\u0301L? ΟΔΟΣ") == "strasse él οδοσ");
  CHECK(etude::without_case_and_punctuation("你好，ＡＢ。$5 हिंदी।") == "你好 ab $5 हिंदी");
}

TEST_CASE("a decoder's tokens are written as FunASR's sentence_postprocess writes them") {
  const etude::CharTokenizer tokenizer(
      {.token_list = {"<unk>", "a", "b", "go", "ru@@", "n", "今", "天", "7", "it's", "<s>"}});
  const auto sentence = [&](const etude::TokenIds& ids) { return tokenizer.decode_sentence(ids); };
  CHECK(sentence({3, 1, 2, 0, 1, 9, 2}) == "go ABA it's b");
  CHECK(sentence({10, 6, 7, 8}) == "今天7");
  CHECK(sentence({6, 4, 5, 3, 7, 1, 2, 8, 4}) == "今run go天AB7");
  etude::Transcript joined{.text = "今"};
  for (const char* text : {"天", "", "go", "on"}) {
    joined.append({.text = text});
  }
  CHECK(joined.text == "今天 go on");
}

}  // namespace
}  // namespace testing
