// Recordings and transcripts are read whole and in one form, or else reported.
#include <regex>

#include "etude/speech/audio.hpp"
#include "etude/speech/unicode.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

using nlohmann::json;

/// 10 s, of which the first or the last two are noise, so that an encoder's bit rate varies.
fs::path write_in_format(const fs::path& path, int format, bool noise_first = true) {
  std::vector<float> samples = tone(300, 16000, 10);
  etude::Rng rng(1);
  std::generate_n(noise_first ? samples.begin() : samples.end() - 32000, 32000, [&] { return rng.uniform(-0.4, 0.4); });
  SF_INFO info{};
  info.samplerate = 16000;
  info.channels = 1;
  info.format = format;
  SNDFILE* file = sf_open(path.c_str(), SFM_WRITE, &info);
  REQUIRE(file != nullptr);
  sf_writef_float(file, samples.data(), std::ssize(samples));
  sf_close(file);
  return path;
}

TEST_CASE("a recording of any format is read whole, and refused when it is cut short") {
  const int format =
      GENERATE(SF_FORMAT_WAV | SF_FORMAT_PCM_16, SF_FORMAT_WAVEX | SF_FORMAT_FLOAT, SF_FORMAT_RF64 | SF_FORMAT_PCM_16,
               SF_FORMAT_W64 | SF_FORMAT_PCM_16, SF_FORMAT_AIFF | SF_FORMAT_PCM_16, SF_FORMAT_AU | SF_FORMAT_ULAW,
               SF_FORMAT_CAF | SF_FORMAT_PCM_16, SF_FORMAT_NIST | SF_FORMAT_PCM_16, SF_FORMAT_NIST | SF_FORMAT_ULAW,
               SF_FORMAT_FLAC | SF_FORMAT_PCM_16, SF_FORMAT_OGG | SF_FORMAT_VORBIS, SF_FORMAT_OGG | SF_FORMAT_OPUS,
               SF_FORMAT_MPEG | SF_FORMAT_MPEG_LAYER_III);
  CAPTURE(format);
  const TempDir dir;
  const fs::path path = write_in_format(dir / "sound", format);
  CHECK(etude::read_audio(path, 16000).size() == 160000);
  CHECK(etude::read_audio({.source = path, .start = 8.5, .duration = 1}, 16000).size() == 16000);
  fs::resize_file(path, fs::file_size(path) * 2 / 3);
  CHECK_THAT(refusal_of([&] { etude::read_audio(path, 16000); }), ContainsSubstring(path.string()));
}

TEST_CASE("audio that libsndfile would read only a part of is refused") {
  const TempDir dir;
  const std::string mp3 = read_file(write_in_format(dir / "a.mp3", SF_FORMAT_MPEG | SF_FORMAT_MPEG_LAYER_III));
  const fs::path without_xing = dir.write("b.mp3", mp3.substr(mp3.find(mp3.substr(0, 2), mp3.find("LAME") + 36)));
  CHECK_THAT(refusal_of([&] { etude::read_audio(without_xing, 16000); }),
             ContainsSubstring("Xing frame: convert it to FLAC"));
  CHECK(etude::read_audio(dir.write("tagged.mp3", mp3 + "TAG" + std::string(125, ' ')), 16000).size() == 160000);
  const std::string ogg = read_file(write_in_format(dir / "a.ogg", SF_FORMAT_OGG | SF_FORMAT_VORBIS));
  CHECK_THAT(refusal_of([&] { etude::read_audio(dir.write("b.ogg", ogg + ogg), 16000); }),
             ContainsSubstring("several streams"));
}

TEST_CASE("a header that only leads to a wrong guess of the length is no obstacle") {
  const TempDir dir;
  const std::string mp3 = read_file(write_in_format(dir / "a.mp3", SF_FORMAT_MPEG | SF_FORMAT_MPEG_LAYER_III));
  const std::string id3 = std::string("ID3\3\0\0\0\4\0\0", 10) + std::string(1U << 16U, '\0');
  const fs::path guessed = dir.write("b.mp3", id3 + mp3.substr(mp3.find(mp3.substr(0, 2), mp3.find("LAME") + 36)));
  CHECK(etude::count_samples({.source = guessed}, 16000) == Approx(160000).margin(2000));
  CHECK(etude::read_audio(guessed, 16000).size() == Approx(160000).margin(2000));
  CHECK_THAT(refusal_of([&] { etude::read_audio({.source = guessed, .start = 9, .duration = 2}, 16000); }),
             ContainsSubstring("before the utterance does"));
  const std::string wav = read_file(write_audio(dir / "a.wav", tone(300, 16000, 1), 16000)).replace(28, 4, 4, '\0');
  CHECK(etude::read_audio(dir.write("no byte rate.wav", wav), 16000).size() == 16000);
}

TEST_CASE("a WAV file that was written to a pipe is read to its end") {
  const TempDir dir;
  const fs::path whole = write_audio(dir / "a.wav", tone(300, 16000, 1.5), 16000);
  const std::string size = GENERATE(std::string(4, '\0'), std::string(4, '\xff'));
  std::string bytes = read_file(whole).replace(40, 4, size);
  const fs::path streamed = dir.write("b.wav", GENERATE(true, false) ? bytes.replace(4, 4, size) : bytes);
  CHECK(etude::audio_seconds(streamed) == 1.5);
  CHECK(etude::count_samples({.source = streamed}, 16000) == 24000);
  CHECK(etude::read_audio(streamed, 16000) == etude::read_audio(whole, 16000));
}

TEST_CASE("NeMo's duration says how much is read, unless it is the recording's, rounded") {
  const TempDir dir;
  write_audio(dir / "long.wav", tone(300, 16000, 15.04), 16000);
  const auto [duration, samples] = GENERATE(table<double, std::size_t>({{2, 32000}, {15, 240640}, {16, 240640}}));
  const fs::path manifest =
      dir.write("m.json", json{{"audio_filepath", "long.wav"}, {"duration", duration}, {"text", "ab"}}.dump());
  CHECK(etude::read_audio(etude::read_manifest(manifest)[0], 16000).size() == samples);
}

TEST_CASE("a transcript has one form of each letter and of white space, and no control character") {
  // The forms are those of Unicode's annex 15.
  CHECK(etude::normalize_text("e\u0301 \u212b \u1112\u1161\u11ab q\u0307\u0323").text ==
        "\u00e9 \u00c5 \ud55c q\u0323\u0307");
  CHECK(etude::normalize_text("\u00a0a\t\u3000b\u2028c \r\n").text == "a b c");
  const etude::NormalizedText cleaned = etude::normalize_text(std::string("a\0", 2) + "\x1b b\ufeff\u200c\uff21");
  CHECK(cleaned.text == "a b\u200c\uff21");
  CHECK((cleaned.removed == std::vector<char32_t>{0, 0x1b, 0xfeff}));
  CHECK_THAT(refusal_of([] { etude::normalize_text("caf\xe9"); }), ContainsSubstring("not UTF-8"));
}

/// Writes a copy of a manifest in which `change` has seen each row, and gives the override that names it.
std::string changed_copy(const TempDir& dir, const std::string& from, const std::string& key,
                         const std::function<void(json&, std::size_t)>& change) {
  std::string text;
  std::size_t number = 0;
  for (json row : read_rows(dir / (from + ".jsonl"))) {
    change(row, number++);
    text += row.dump() + "\n";
  }
  return "++" + key + "_data_set_list=" + dir.write("other " + from + ".jsonl", text).string();
}

void decompose_every_other(json& row, std::size_t number) {
  if (number % 2 == 0) {
    row["target"] = std::regex_replace(row["target"].get<std::string>(), std::regex("\u00e9"), "e\u0301");
  }
}

TEST_CASE("etude-asr trains alike on any form of its letters, and reports control characters") {
  const TempDir dir;
  output_of(tone_training(dir, {"++train_conf.max_epoch=1"}));
  const std::string other = changed_copy(dir, "train", "train", [](json& row, std::size_t number) {
    decompose_every_other(row, number);
    row["target"] =
        std::regex_replace(row["target"].get<std::string>(), std::regex(" "), number == 2 ? "\x1b\u00a0" : "\u3000");
  });
  CHECK_THAT(
      output_of(tone_training(dir, {other, "++train_conf.max_epoch=1", "++output_dir=" + (dir / "other").string()})),
      ContainsSubstring("left out of 1 of the transcripts: U+001B at ") && ContainsSubstring("train.jsonl:3"));
  CHECK(read_file(dir / "other/tokens.json") == read_file(dir / "exp/tokens.json"));
  CHECK(gap(weights_in(dir / "other/model.pt"), weights_in(dir / "exp/model.pt")) == 0);
}

TEST_CASE("weights that were trained on transcripts as they were written keep their tokens") {
  const TempDir dir;
  tone_training(dir);
  // Weights with a token each for "e" and for the accent, as commit 5ecd975 gives the decomposed letter.
  output_of(tone_training(dir, {changed_copy(dir, "train", "train",
                                             [](json& row, std::size_t number) {
                                               row["target"] = number == 0 ? json("e~") : row["target"];
                                             }),
                                "++train_conf.max_epoch=1", "++output_dir=" + (dir / "old").string()}));
  const json tokens{"<blank>", "\ufffd", " ", "a", "e", "\u00e9", "\u0301", "\u8a9e"};
  dir.write("old/tokens.json", tokens.dump());
  const std::string mixed = changed_copy(dir, "train", "train", decompose_every_other);
  CHECK_THAT(output_of(tone_training(
                 dir, {mixed, "++train_conf.max_epoch=1", "++init_param=" + (dir / "old/model.pt").string()})),
             ContainsSubstring("warning: the transcripts are not normalised") && !ContainsSubstring("mis-shaped"));
  CHECK_THAT(output_of(tone_training(dir, {mixed, "++train_conf.max_epoch=2", "--nproc", "2"})),
             ContainsSubstring("resuming from"));
  CHECK(json::parse(read_file(dir / "exp/tokens.json")) == tokens);

  const std::string rclone = fs::path(ETUDE_RCLONE);
  for (const std::string& folder :
       rclone.ends_with("NOTFOUND") ? std::vector<std::string>{} : std::vector<std::string>{"exp", "new"}) {
    CHECK_THAT(
        output_of(tone_training(
            dir, {mixed, "++train_conf.max_epoch=2", "++output_dir=" + (dir / folder).string(),
                  "++train_conf.mirror.remote=" + (dir / "mirror").string(), "++train_conf.mirror.rclone=" + rclone})),
        ContainsSubstring("resuming from") && !ContainsSubstring("unknown"));
  }
}

TEST_CASE("etude-asr warns of letters that training lacks, and of recordings that are shorter than the manifest says") {
  const TempDir dir;
  // A dry run does not ask the mirror, which alone may have the checkpoint.
  CHECK_THAT(output_of(tone_training(dir, {"--dry-run", "++train_conf.resume=000002-update-6",
                                           "++train_conf.mirror.remote=" + (dir / "mirror").string()})),
             !ContainsSubstring("unknown") && !ContainsSubstring("shorter"));
  const std::string valid = changed_copy(dir, "dev", "valid", [](json& row, std::size_t number) {
    row["target"] = number == 0 ? "AAB" : "a";
    row["source_len"] = number == 3 ? 120 : 64;
  });
  CHECK_THAT(output_of(tone_training(dir, {valid, "++train_conf.max_epoch=1"})),
             ContainsSubstring("dev.jsonl: 3 of the transcripts' 9 tokens are unknown") &&
                 ContainsSubstring("'A' (2), 'B' (1)") &&
                 ContainsSubstring("1 of the recordings are shorter than the manifest says") &&
                 ContainsSubstring("(800 ms of 1200, at "));
}

}  // namespace
}  // namespace testing
