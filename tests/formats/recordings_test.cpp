// A recording is read whole, and as the toolkits read it, or else refused.
#include <numbers>

#include "support/corpora.hpp"

namespace testing {
namespace {

std::vector<float> hiss(std::size_t count, std::uint64_t seed = 1) {
  std::vector<float> samples(count);
  etude::Rng rng(seed);
  std::ranges::generate(samples, [&] { return rng.uniform(-0.4, 0.4); });
  return samples;
}

/// The channels' samples are interleaved.
fs::path write_coded(const fs::path& path, int format, const std::vector<float>& samples, int rate = 16000,
                     int channels = 1) {
  SF_INFO info{};
  info.samplerate = rate;
  info.channels = channels;
  info.format = format;
  SNDFILE* file = sf_open(path.c_str(), SFM_WRITE, &info);
  REQUIRE(file != nullptr);
  sf_write_float(file, samples.data(), std::ssize(samples));
  sf_close(file);
  return path;
}

constexpr int kFloatWav = SF_FORMAT_WAV | SF_FORMAT_FLOAT;
constexpr int kMp3 = SF_FORMAT_MPEG | SF_FORMAT_MPEG_LAYER_III;

TEST_CASE("a WAV file's length does not rest on its byte rate") {
  const TempDir dir;
  const int coding = GENERATE(as<int>{}, SF_FORMAT_IMA_ADPCM, SF_FORMAT_MS_ADPCM, SF_FORMAT_GSM610, SF_FORMAT_PCM_24,
                              SF_FORMAT_G721_32);
  CAPTURE(coding);
  std::string bytes = read_file(write_coded(dir / "a.wav", SF_FORMAT_WAV | coding, hiss(32000)));
  const fs::path path =
      dir.write("a.wav", bytes.replace(28, 4, etude::detail::little_endian(16000)));  // as ffmpeg does
  const etude::Corpus corpus(dir.write("m.jsonl", R"({"source": "a.wav", "target": "A"})"), all_readers());
  CHECK(corpus[0].source_len == Approx(etude::read_audio(path, 16000).size() / 160).margin(2));
}

TEST_CASE("recordings that were joined with cat are refused, and tags after a recording are not") {
  const TempDir dir;
  const int format = GENERATE(as<int>{}, kMp3, SF_FORMAT_WAV | SF_FORMAT_PCM_16, SF_FORMAT_FLAC | SF_FORMAT_PCM_16);
  const int rate = GENERATE(8000, 16000, 44100);
  CAPTURE(format, rate);
  const std::string id3 = format == kMp3 ? std::string("ID3\3\0\0\0\0\0\x20", 10) + std::string(32, '\0') : "";
  const std::string one = id3 + read_file(write_coded(dir / "a", format, hiss(rate), rate));
  CHECK(etude::read_audio(dir.write("one", one), rate).size() == static_cast<std::size_t>(rate));
  const std::string tag = "LIST" + etude::detail::little_endian(2000) + std::string(2000, 'x');
  CHECK(etude::read_audio(dir.write("tagged", one + tag), rate).size() == static_cast<std::size_t>(rate));
  CHECK_THAT(refusal_of([&] { etude::read_audio(dir.write("two", one + one), rate); }),
             ContainsSubstring("convert it"));
}

TEST_CASE("an MP3 file of varying bit rate without a Xing frame is read whole or refused") {
  const TempDir dir;
  std::vector<float> samples = hiss(GENERATE(4000, 16000));
  samples.resize(GENERATE(24000, 48000));
  const std::string mp3 = read_file(write_coded(dir / "a.mp3", kMp3, samples));
  const fs::path path = dir.write("b.mp3", mp3.substr(mp3.find(mp3.substr(0, 2), mp3.find("LAME") + 36)));
  try {
    const std::size_t count = etude::read_audio(path, 16000).size();
    CHECK(count + 1152 >= samples.size());
  } catch (const etude::InputError& error) {
    CHECK_THAT(error.what(), ContainsSubstring("Xing"));
  }
}

TEST_CASE("channels that cancel are refused, and WeNet's and Kaldi's forms take the first") {
  const TempDir dir;
  const std::vector<float> left = hiss(1600);
  const auto write_stereo = [&](const std::string& name, float left_gain, float right_gain) {
    std::vector<float> both;
    for (const float sample : left) {
      both.insert(both.end(), {left_gain * sample, right_gain * sample});
    }
    return write_coded(dir / name, kFloatWav, both, 16000, 2);
  };
  const fs::path path = write_stereo("a.wav", 1, -0.98F);
  CHECK_THAT(refusal_of([&] { etude::read_audio(path, 16000); }), ContainsSubstring("channels cancel"));
  CHECK(etude::read_audio(write_stereo("silent.wav", 0, 0), 16000).size() == 1600);
  CHECK((etude::read_audio(write_stereo("right.wav", 0, 2), 16000) == left));

  dir.write("text", "a A\n");
  for (const fs::path& form :
       {dir.write("wav.scp", "a a.wav\n"), dir.write("data.list", R"({"wav": "a.wav", "txt": "A"})"),
        write_tar(dir / "a.tar", {{"a.txt", "A"}, {"a.wav", read_file(path)}})}) {
    CHECK((etude::read_audio(etude::Corpus(form, all_readers())[0], 16000) == left));
  }
  const etude::Corpus right(dir.write("wav.scp", "a right.wav\n"));
  CHECK_THAT(refusal_of([&] { etude::read_audio(right[0], 16000); }), ContainsSubstring("is silent"));
}

TEST_CASE("audio at another rate is resampled with torchaudio's default filter") {
  const TempDir dir;
  const int rate = GENERATE(8000, 22050, 48000);
  const std::vector<float> samples = hiss(601);
  const Tensor read = torch::tensor(etude::read_audio(write_coded(dir / "a.wav", kFloatWav, samples, rate), 16000));
  // The definition: a sinc at 0.99 of the lower rate, under a Hann window of 6 zero crossings on each side.
  const double base = 0.99 * std::min(rate, 16000);
  const Tensor times = torch::arange(std::ceil(601.0 * 16000 / rate), torch::kDouble).unsqueeze(1) / 16000;
  const Tensor crossings = ((torch::arange(601, torch::kDouble) / rate - times) * base).clamp(-6, 6);
  const Tensor weights = crossings.sinc() * (crossings * std::numbers::pi / 12).cos().square() * base / rate;
  const Tensor truth = weights.mv(torch::tensor(samples).to(torch::kDouble));
  REQUIRE(read.sizes() == truth.sizes());
  CHECK((read - truth).abs().max().item<double>() < 1e-6);
}

TEST_CASE("a format that libsndfile does not read is named, with a conversion") {
  const TempDir dir;
  const auto refusal = [&](const std::string& bytes) {
    return refusal_of([&] { etude::read_audio(dir.write("a", bytes), 16000); });
  };
  CHECK_THAT(refusal("\x1a\x45\xdf\xa3" + std::string(99, 'x')),
             ContainsSubstring("WebM") && ContainsSubstring("ffmpeg"));
  const std::string mp3 = read_file(write_coded(dir / "a.mp3", kMp3, hiss(16000)));
  std::string wav =
      wav_bytes(1).substr(0, 40) + etude::detail::little_endian(static_cast<std::uint32_t>(mp3.size())) + mp3;
  wav[20] = 0x55;
  wav.replace(28, 4, 4, '\0');  // ffmpeg gives no byte rate
  CHECK_THAT(refusal(wav), ContainsSubstring("MP3 inside a WAV") && ContainsSubstring("ffmpeg"));
}

}  // namespace
}  // namespace testing
