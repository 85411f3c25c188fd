// Reverberation, noise and gain: against Lhotse, in their statistics, in a data set, and under etude-asr.
#include "etude/speech/wave_augment.hpp"

#include <future>

#include "etude/speech/dataset.hpp"
#include "etude/speech/fbank.hpp"
#include "support/operators.hpp"
#include "support/python.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {
namespace {

/// White noise that falls by the factor e each `decay` samples, after a first sample that is not the peak.
std::vector<float> fading_noise(std::int64_t count, std::uint64_t seed, double decay = kInf) {
  std::vector<float> samples(count);
  etude::Rng rng(seed);
  for (std::int64_t i = 0; i < count; ++i) {
    samples[i] = static_cast<float>(rng.uniform(-0.2, 0.2) * std::exp(static_cast<double>(-i) / decay));
  }
  samples[0] = 0;
  return samples;
}

/// Noises that are shorter and longer than an utterance, and responses. One of each has a silent second channel.
etude::WaveAugmentOptions write_sounds(const TempDir& dir) {
  write_audio(dir / "noise/long.wav", fading_noise(40000, 1, 20000), 16000);
  write_audio(dir / "noise/short.wav", fading_noise(3000, 2), 16000);
  write_audio(dir / "noise/stereo.wav", fading_noise(9000, 3), 16000, 2);
  write_audio(dir / "rooms/hall.wav", fading_noise(20000, 4, 3000), 16000);
  write_audio(dir / "rooms/stereo.wav", fading_noise(2000, 5, 300), 16000, 2);
  return {.rir_list = {dir / "rooms"}, .noise_list = {dir / "noise"}, .noise_snr = {0, 20}, .gain = {0.125, 2}};
}

/// "name@start+seconds" for each recording of a list.
std::string sounds_in(const fs::path& list, etude::SoundKind kind = etude::SoundKind::noise) {
  std::string text;
  for (const etude::Sound& sound : etude::read_sound_list(list, kind)) {
    CHECK(sound.audio.channel == 0);
    text += c10::str(text.empty() ? "" : " ", sound.audio.audio_path().stem().string(), "@", sound.audio.start, "+",
                     etude::seconds_of(sound.audio));
  }
  return text;
}

TEST_CASE("reverberation, noise and gain equal Lhotse's, whose recordings and cuts serve as lists", "[peer]") {
  const TempDir dir;
  etude::WaveAugmentOptions options = write_sounds(dir);
  options.noise_prob = 0.75;
  options.noise_list.push_back(
      dir.write("noise_list", "--noise-id a --noise-type point-source --bg-fg-type foreground noise/long.wav"));
  const etude::WaveAugment augment(options, 16000);
  const std::array speeches{write_audio(dir / "speech.wav", fading_noise(12345, 6, 5000), 16000),
                            write_audio(dir / "silence.wav", tone(0, 16000, 0.5), 16000)};
  nlohmann::json cases;
  etude::Rng rng(1);
  for (int i = 0; i < 30; ++i) {
    const fs::path& speech = speeches[i == 0 ? 1 : 0];
    const etude::WaveDraw draw = i == 0 ? etude::WaveDraw{.rir = 0, .snr = 5} : augment.draw(rng);
    const std::vector<float> result = augment.apply(etude::read_audio(speech, 16000), draw);
    nlohmann::json pieces = nlohmann::json::array();
    for (const etude::NoisePiece& piece : augment.pieces(draw, std::ssize(result))) {
      pieces.push_back({augment.noises()[piece.noise].audio.audio_path(), piece.offset, piece.start, piece.count});
    }
    const std::string bytes(reinterpret_cast<const char*>(result.data()), result.size() * sizeof(float));
    cases.push_back({{"speech", speech},
                     {"rir", draw.rir ? nlohmann::json(augment.rirs()[*draw.rir].audio.source) : nlohmann::json()},
                     {"pieces", pieces},
                     {"snr", draw.snr.value_or(0)},
                     {"gain", draw.gain},
                     {"result", dir.write(c10::str(i, ".f32"), bytes)}});
  }
  dir.write("cases.json", cases.dump());
  const nlohmann::json results = run_peer("wave_augment.py", "lhotse", {dir.path()});
  REQUIRE(results.size() == cases.size());
  for (std::size_t i = 0; i < cases.size(); ++i) {
    CAPTURE(cases[i]);
    CHECK(results[i].at("gap") < 1e-6);
    CHECK(results[i].at("change") > 1e-3);
  }
  for (const char* name : {"recordings.jsonl.gz", "recordings.json", "labelled.jsonl.gz"}) {
    CHECK(sounds_in(dir / name) == "long@0+2.5 short@0+0.1875 stereo@0+0.5625");
  }
  CHECK(sounds_in(dir / "windows.jsonl.gz") == "long@0+1 long@1+1 long@2+0.5 short@0+0.1875 stereo@0+0.5625");
}

TEST_CASE("reverberation is the plain sum of echoes, for short and odd lengths and a peak at any place") {
  const std::int64_t length = GENERATE(2, 3, 8, 9, 31);
  const std::int64_t taps = GENERATE(1, 4, 5, 40);
  const std::vector<float> speech = fading_noise(length, 1);
  const Tensor dry = torch::tensor(speech, at::kDouble);
  for (std::int64_t peak = 0; peak < taps; ++peak) {
    std::vector<float> rir = fading_noise(taps, 2);
    rir[peak] = 1;
    const Tensor echoes = torch::zeros({length + taps}, at::kDouble);
    for (std::int64_t delay = 0; delay < taps; ++delay) {
      echoes.narrow(0, delay, length).add_(dry, rir[delay]);
    }
    const Tensor truth = echoes.narrow(0, peak, length);
    CAPTURE(length, taps, peak);
    CHECK(torch::tensor(etude::reverberate(speech, rir), at::kDouble)
              .allclose(truth * dry.norm() / truth.norm(), 0, 1e-7));
  }
  CHECK(etude::reverberate({}, fading_noise(taps, 2)).empty());
}

TEST_CASE("reverberation has the same bits with any number of threads, and on a new thread") {
  const std::vector<float> speech = fading_noise(GENERATE(10000, 40000), 1);
  const auto heard = [&] { return etude::reverberate(speech, fading_noise(4000, 2, 500)); };
  const std::vector<float> truth = heard();
  for (const int count : {1, 2}) {
    const Threads threads(count);
    CAPTURE(count);
    CHECK(std::ranges::equal(heard(), truth));
    CHECK(std::ranges::equal(std::async(std::launch::async, heard).get(), truth));
  }
}

/// Kolmogorov and Smirnov's test against a uniform distribution, at a level of 0.001.
bool looks_uniform(std::vector<double> values, double low, double high) {
  std::ranges::sort(values);
  const auto count = static_cast<double>(values.size());
  double most = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    most = std::max(most, std::abs(((values[i] - low) / (high - low)) - ((static_cast<double>(i) + 0.5) / count)));
  }
  return values.size() > 500 && values.front() >= low && values.back() <= high &&
         (most + (0.5 / count)) * std::sqrt(count) < 1.95;
}

/// Whether a count is within four deviations of a binomial's mean.
bool looks_binomial(double count, double trials, double probability) {
  return std::abs(count - (trials * probability)) <= 4 * std::sqrt(trials * probability * (1 - probability));
}

TEST_CASE("the choices of a room, a noise, its place and ratio, and a gain have their distributions") {
  const TempDir dir;
  etude::WaveAugmentOptions options = write_sounds(dir);
  options.rir_prob = 0.3;
  options.noise_prob = 0.6;
  options.gain_prob = 0.8;
  options.noise_list = {dir.write("noise_list",
                                  "--noise-id a --noise-type point-source --probability 0.5 noise/long.wav\n"
                                  "--noise-id b --noise-type isotropic --room-linkage r noise/short.wav\n"
                                  "--noise-id c --noise-type point-source --bg-fg-type foreground noise/stereo.wav\n")};
  const etude::WaveAugment augment(options, 16000);
  constexpr int kTrials = 10000;
  constexpr std::int64_t kSamples = 8000;
  std::array<double, 8> combinations{};
  std::array<double, 2> rooms{};
  std::array<double, 3> noises{};
  std::map<std::string, std::vector<double>> values;
  etude::Rng rng(1);
  for (int i = 0; i < kTrials; ++i) {
    const etude::WaveDraw draw = augment.draw(rng);
    ++combinations[(draw.rir ? 1 : 0) + (draw.snr ? 2 : 0) + (draw.gain != 1 ? 4 : 0)];
    rooms[draw.rir.value_or(0)] += draw.rir ? 1 : 0;
    values[draw.gain != 1 ? "gain" : "none"].push_back(draw.gain);
    if (const std::vector<etude::NoisePiece> pieces = augment.pieces(draw, kSamples); !pieces.empty()) {
      const etude::NoisePiece& first = pieces.front();
      const bool is_event = augment.noises()[pieces.back().noise].foreground;
      ++noises[first.noise];
      values["snr"].push_back(draw.snr.value());
      values[c10::str("place ", first.noise)].push_back(static_cast<double>(first.offset + first.start));
      values[is_event ? "none" : "end"].push_back(static_cast<double>(pieces.back().start + pieces.back().count));
    }
  }
  for (unsigned i = 0; i < combinations.size(); ++i) {
    const auto chance = [i](unsigned bit, double share) { return (i & bit) != 0 ? share : 1 - share; };
    CHECK(looks_binomial(combinations[i], kTrials, chance(1, 0.3) * chance(2, 0.6) * chance(4, 0.8)));
  }
  CHECK(looks_binomial(rooms[0], rooms[0] + rooms[1], 0.5));
  CHECK(looks_binomial(noises[0], std::ssize(values["snr"]), 0.5));
  CHECK(looks_binomial(noises[1], std::ssize(values["snr"]), 0.25));
  CHECK(looks_uniform(values["snr"], 0, 20));
  CHECK(looks_uniform(values["gain"], 0.125, 2));
  CHECK(looks_uniform(values["place 0"], 0, 40000 - kSamples));
  CHECK(std::ranges::max(values["place 1"]) == 0);
  CHECK(looks_uniform(values["place 2"], 0, kSamples));
  CHECK(std::ranges::count(values["end"], kSamples) == std::ssize(values["end"]));

  etude::Rng untouched(1);
  CHECK(etude::WaveAugment({}, 16000).draw(untouched).changes_nothing());
  CHECK(untouched.bits() == etude::Rng(1).bits());
}

TEST_CASE("a noise and a response at another rate keep their pitch and their delay") {
  const TempDir dir;
  const int rate = GENERATE(8000, 44100);
  std::vector<float> echo(rate / 10);
  echo[rate / 100] = 0.8F;
  echo[rate / 20] = 0.4F;
  const etude::WaveAugment augment({.rir_list = {write_audio(dir / "echo.flac", echo, rate)},
                                    .noise_list = {write_audio(dir / "hum.flac", tone(500, rate, 2), rate)}},
                                   16000);
  const std::vector<float> speech = tone(1000, 16000, 1);
  const Tensor added = torch::tensor(augment.apply(speech, {.snr = 20})) - torch::tensor(speech);
  CHECK(at::fft_rfft(added).abs().argmax().item<std::int64_t>() == 500);
  CHECK(added.square().mean().item<double>() == Approx(0.08 / 100).epsilon(1e-3));

  std::vector<float> click(2000);
  click[100] = 1;
  const std::vector<float> heard = augment.apply(click, {.rir = 0});
  CHECK(std::ranges::max_element(heard) - heard.begin() == 100);
  CHECK(heard[100 + 640] == Approx(heard[100] / 2).epsilon(1e-3));
}

TEST_CASE("noises and responses are found by Kaldi's lists, by other lists and by folders") {
  const TempDir dir;
  const fs::path top = dir / "RIRS_NOISES";
  for (const char* name : {"real/a noise.wav", "real/room.wav", "simulated/small/1/small.wav", "points/bang.wav"}) {
    write_audio(top / name, fading_noise(4000, 1), 8000);
  }
  dir.write("RIRS_NOISES/real/noise_list",
            "--noise-id 1 --noise-type isotropic --room-linkage a 'RIRS_NOISES/real/a noise.wav'\r\n\r\n");
  dir.write("RIRS_NOISES/real/rir_list", "--rir-id 1 --room-id a RIRS_NOISES/real/room.wav\n");
  dir.write("RIRS_NOISES/simulated/small/rir_list", "1/small.wav --rir-id=1\t--room-id b --drr -3.5\n");
  dir.write("RIRS_NOISES/points/noise_list", "--noise-id 1 --noise-type point-source RIRS_NOISES/points/bang.wav\n");
  CHECK(sounds_in(top) == "bang@0+0.5 a noise@0+0.5");
  CHECK(sounds_in(top, etude::SoundKind::rir) == "room@0+0.5 small@0+0.5");

  write_audio(dir / "musan/noise/b.FLAC", fading_noise(4000, 1), 8000);
  write_audio(dir / "musan/music/a.wav", fading_noise(8000, 1), 8000);
  dir.write("musan/music/ANNOTATIONS", "a pop Y someone\n");
  dir.write("musan/music/._a.wav", "not audio");
  fs::create_directory_symlink(dir / "musan", dir / "musan/noise/back");
  const std::string table = c10::str("a ", (dir / "musan/music/a.wav").string(), "\nb ../musan/noise/b.FLAC\n");
  for (const fs::path& list :
       {dir / "musan", dir.write("data/wav.scp", table), dir / "data", dir.write("data/noise.SCP", table),
        dir.write("paths.txt", "musan/music/a.wav\nmusan/noise/b.FLAC\n"),
        dir.write("nemo.json",
                  "{\"audio_filepath\": \"musan/music/a.wav\", \"duration\": 1}\n"
                  "{\"audio_filepath\": \"musan/noise/b.FLAC\", \"text\": \"_\"}\n")}) {
    CAPTURE(list);
    CHECK(sounds_in(list) == "a@0+1 b@0+0.5");
  }
  dir.write("data/segments", "first a 0.25 0.75\n");
  CHECK(sounds_in(dir / "data") == "a@0.25+0.5");
}

TEST_CASE("a bad list of noises is refused with its line, and a command in it is not run") {
  const TempDir dir;
  write_audio(dir / "a.wav", fading_noise(4000, 1), 8000);
  write_audio(dir / "silent.wav", tone(0, 8000, 1), 8000);
  write_audio(dir / "click.wav", fading_noise(80, 1), 8000);
  for (const char* name : {"cut.wav", "cut.flac"}) {
    fs::resize_file(write_audio(dir / name, fading_noise(40000, 1), 8000), 30000);
  }
  const std::string command = "touch " + (dir / "ran").string() + " |";
  const std::string line = "--noise-id 1 --noise-type point-source ";
  const std::vector<std::array<std::string, 3>> cases{
      {"list", line + "a.wav\n" + line + "\"" + command + "\"", "list:2: the audio's path is a command"},
      {"list", line + command, "list:1: the audio's path is a command"},
      {"wav.scp", "a " + command, "wav.scp:1: the audio's path is a command"},
      {"list", R"({"id": "a", "sources": [{"type": "command", "channels": [0], "source": "true"}]})", "is a command"},
      {"list", "--rir-id 1 --room-id 1 a.wav", "list:1: the line has no --noise-id"},
      {"list", line + "--probabilty 1 a.wav", "did you mean '--probability'"},
      {"list", line + "--probability 0,5 a.wav", "list:1: --probability is '0,5'"},
      {"list", line + "--probability 0 a.wav", "every --probability is 0"},
      {"list", line + "--bg-fg-type front a.wav", "write background or foreground"},
      {"list", line + "a.wav --probability", "--probability has no value"},
      {"list", line + "my a.wav", "several paths"},
      {"list", line + "'a.wav", "quotation mark"},
      {"list", line, "the audio's path is empty"},
      {"list", "a.wav\nabsent.wav", "list:2: cannot read the audio absent.wav"},
      {"list", "cut.wav", "ends before its header says"},
      {"list", "cut.flac", "list:1: cannot read the audio"},
      {"list", "silent.wav\nclick.wav", "are silent or under 0.1 s"},
      {"list", "\n", "is empty"},
      {"feats.scp", "a a.ark:12", "stored features"},
      {"list", R"({"id": "a", "supervisions": [], "features": {}})", "stored features"}};
  for (const auto& [name, text, message] : cases) {
    const fs::path list = dir.write(name, text);
    CHECK_THAT(refusal_of([&] { etude::WaveAugment({.noise_list = {list}}, 16000); }), ContainsSubstring(message));
  }
  CHECK(!fs::exists(dir / "ran"));

  const auto refusal = [](const etude::WaveAugmentOptions& options) {
    return refusal_of([&] { etude::WaveAugment(options, 16000); });
  };
  CHECK_THAT(refusal({.noise_list = {dir.write("texts/a.txt", "a").parent_path()}}),
             ContainsSubstring("no recordings"));
  CHECK_THAT(refusal({.noise_list = {dir / "absent"}}), ContainsSubstring("absent"));
  CHECK_THAT(refusal({.rir_list = {write_audio(dir / "long.wav", fading_noise(30000, 1), 1000)}}),
             ContainsSubstring("lasts 30 s"));
  CHECK_THAT(refusal({.rir_prob = 50}), ContainsSubstring("rir_prob"));
  CHECK_THAT(refusal({.noise_snr = {20, 10}}), ContainsSubstring("the lower first"));
  CHECK_THAT(refusal({.gain = {-6, 6}}), ContainsSubstring("not dB"));

  const etude::WaveAugment partly({.noise_list = {dir.write("list", "silent.wav\na.wav\nclick.wav")}}, 16000);
  CHECK(partly.noises().size() == 1);
  CHECK_THAT(partly.notices().at(0).message, ContainsSubstring("silent.wav, click.wav"));
  write_audio(dir / "a.wav", fading_noise(2000, 1), 8000);
  CHECK_THAT(refusal_of([&] { partly.apply(fading_noise(8000, 1), {.snr = 0}); }),
             ContainsSubstring("changed during the run"));
}

template <class Source>
std::vector<Tensor> speech_from(const Source& loader, std::int64_t first = 0, std::int64_t stride = 1) {
  std::vector<Tensor> all;
  for (auto stream = loader.stream(first, stride); const auto batch = stream.next();) {
    all.push_back(batch->speech.values);
  }
  return all;
}

TEST_CASE("a data set's noise follows from the batch's seed alone, and validation has none") {
  const TempDir dir;
  const fs::path manifest = write_tones(dir, "train", 12);
  const etude::WaveAugmentOptions noisy = write_sounds(dir);
  const etude::SpeechPipeline pipeline{.encode = [](const etude::Utterance&) { return etude::TokenIds{1}; }};
  // With dither, the cache keeps the samples and not the features.
  const auto frontend = std::make_shared<etude::Fbank>(etude::FbankOptions{.n_mels = 20, .dither = GENERATE(0.0, 1.0)});
  const auto open = [&](const etude::WaveAugmentOptions& options, std::int64_t workers, double cache_gb) {
    return etude::SpeechDataset(manifest, frontend,
                                {.data = {.sampler = {.batch_size = 3, .shuffle = false},
                                          .loader = {.num_workers = workers},
                                          .wave_augment = options},
                                 .feature_cache_gb = cache_gb});
  };
  const auto same = [](const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
    return std::ranges::equal(a, b, [](const Tensor& x, const Tensor& y) { return x.equal(y); });
  };
  const etude::SpeechDataset clean = open({}, 0, 0);
  const etude::SpeechDataset cached = open(noisy, 3, 1);
  const std::vector<Tensor> truth = speech_from(open(noisy, 0, 0).for_training(pipeline));
  REQUIRE(truth.size() == 4);
  CHECK(!same(truth, speech_from(clean.for_training(pipeline))));
  const auto loader = cached.for_training(pipeline);
  CHECK(same(truth, speech_from(loader)));
  CHECK(same(speech_from(cached.for_validation(pipeline)), speech_from(clean.for_validation(pipeline))));
  CHECK(same(truth, speech_from(loader)));
  CHECK(same({truth[1], truth[3]}, speech_from(loader, 1, 2)));
  loader.set_epoch(1);
  CHECK(!same(truth, speech_from(loader)));

  // Twice the amplitude is four times the power in each filter.
  const auto louder = speech_from(open({.gain = {2, 2}}, 0, 0).for_training(pipeline));
  const Tensor rise = louder[0] - speech_from(clean.for_training(pipeline))[0];
  CHECK(rise.median().item<double>() == Approx(std::log(4)).epsilon(1e-2));

  CHECK(loader.fingerprint().contains("noise"));
  CHECK(cached.for_validation(pipeline).fingerprint() == clean.for_validation(pipeline).fingerprint());
  fs::rename(dir / "noise", dir / "moved");
  etude::WaveAugmentOptions moved = noisy;
  moved.noise_list = {dir / "moved"};
  CHECK(open(moved, 0, 0).for_training(pipeline).fingerprint() == loader.fingerprint());
}

TEST_CASE("stored features get no noise, and are refused") {
  const TempDir dir;
  using etude::detail::little_endian;
  dir.write("a.ark", std::string("a \0BFM \4", 8) + little_endian(10) + "\4" + little_endian(20) + std::string(800, 0));
  dir.write("text", "a A\n");
  const etude::SpeechDataset features(dir.write("feats.scp", "a a.ark:2\n"),
                                      std::make_shared<etude::Fbank>(etude::FbankOptions{.n_mels = 20}),
                                      {.data = {.wave_augment = {.gain = {0.5, 2}}}});
  const etude::SpeechPipeline pipeline{.encode = [](const etude::Utterance&) { return etude::TokenIds{1}; }};
  CHECK(speech_from(features.for_validation(pipeline)).size() == 1);
  CHECK_THAT(refusal_of([&] { features.for_training(pipeline); }), ContainsSubstring("need the audio"));
}

TEST_CASE("etude-asr resumes a run with noise bit for bit, and not with other noise") {
  const TempDir dir;
  write_sounds(dir);
  const auto train = [&](const std::string& run, int updates, int status = 0) {
    return output_of(
        tone_training(dir, {"++dataset_conf.noise_list=" + (dir / "noise").string(),
                            "++dataset_conf.rir_list=" + (dir / "rooms").string(), "++dataset_conf.gain=[0.5, 2]",
                            "++output_dir=" + (dir / run).string(), c10::str("++train_conf.max_update=", updates)}),
        status);
  };
  CHECK_THAT(train("whole", 4), ContainsSubstring("noise on 50% of the utterances, at 10 to 20 dB, from 3 noises"));
  train("parts", 2);
  train("parts", 4);
  CHECK(gap(weights_in(dir / "whole/model.pt"), weights_in(dir / "parts/model.pt")) == 0);
  fs::remove(dir / "noise/short.wav");
  CHECK_THAT(train("parts", 6, 2), ContainsSubstring("from 2 noises") && ContainsSubstring("allow_changed_data"));
  CHECK_THAT(output_of(tone_training(dir, {"++dataset_conf.noise_snr=[0, 5]"}), 2),
             ContainsSubstring("noise_snr has no effect without noise_list"));
}

}  // namespace
}  // namespace testing
