// Recordings in memory give what the same recordings in files give.
#include "etude/speech/fbank.hpp"
#include "support/clips.hpp"

namespace testing {
namespace {

/// libsndfile writes the file, from the tensor's own numbers.
void write_sample(const fs::path& path, const etude::SpeechSample& sample) {
  const Tensor frames = torch::atleast_2d(sample.pcm).t().contiguous();
  SF_INFO info{};
  info.samplerate = sample.sample_rate;
  info.channels = static_cast<int>(frames.size(1));
  const int integers = frames.scalar_type() == torch::kShort ? SF_FORMAT_PCM_16 : SF_FORMAT_PCM_32;
  info.format = SF_FORMAT_WAV | (frames.is_floating_point() ? SF_FORMAT_FLOAT : integers);
  SNDFILE* file = sf_open(path.c_str(), SFM_WRITE, &info);
  REQUIRE(file != nullptr);
  if (frames.is_floating_point()) {
    sf_writef_float(file, frames.to(torch::kFloat).data_ptr<float>(), frames.size(0));
  } else if (frames.scalar_type() == torch::kShort) {
    sf_writef_short(file, frames.data_ptr<std::int16_t>(), frames.size(0));
  } else {
    sf_writef_int(file, frames.data_ptr<int>(), frames.size(0));
  }
  sf_close(file);
}

fs::path write_samples(const TempDir& dir, const std::vector<etude::SpeechSample>& samples) {
  std::string rows;
  for (const etude::SpeechSample& sample : samples) {
    write_sample(dir / (sample.key + ".wav"), sample);
    nlohmann::json row = sample.fields;
    row.update({{"key", sample.key}, {"source", dir / (sample.key + ".wav")}, {"target", sample.target}});
    rows += row.dump() + "\n";
  }
  return dir.write("samples.jsonl", rows);
}

std::vector<etude::SpeechSample> varied_samples() {
  const at::Generator generator = etude::Rng(1).generator();
  const auto noise = [&](at::IntArrayRef shape) { return torch::rand(shape, generator) - 0.5; };
  std::vector<etude::SpeechSample> samples{{noise({4000}), 16000, "ab", "floats", {{"language", "de"}}},
                                           {noise({2500}).mul(30000).to(torch::kShort), 8000, "abc", "shorts"},
                                           {noise({1, 5000}).mul(1e9).to(torch::kInt), 16000, "a", "ints"},
                                           {noise({2, 9000}).to(torch::kDouble), 44100, "", "stereo"},
                                           {noise({7000, 2}).t(), 16000, "abcd", "interleaved"},
                                           {noise({900}), 16000, "a", "short"}};
  for (int i = 0; i < 6; ++i) {
    samples.push_back({noise({3000 + (300 * i)}), 16000, "ba", c10::str("plain", i)});
  }
  return samples;
}

void check_same_batches(const auto& memory, const auto& files) {
  CHECK(reasons_in(memory) == reasons_in(files));
  std::vector<etude::SpeechBatch> expected;
  for (const etude::SpeechBatch& batch : files) {
    expected.push_back(batch);
  }
  REQUIRE(expected.size() > 1);
  std::size_t count = 0;
  for (const etude::SpeechBatch& batch : memory) {
    const etude::SpeechBatch& other = expected.at(count++);
    CHECK(batch.keys == other.keys);
    CHECK(batch.speech.values.equal(other.speech.values));
    CHECK(batch.speech.sizes == other.speech.sizes);
    CHECK(batch.text.values.equal(other.text.values));
  }
  CHECK(count == expected.size());
}

TEST_CASE("samples in memory give the batches of the same recordings in files, bit for bit") {
  const TempDir dir;
  const std::vector<etude::SpeechSample> samples = varied_samples();
  etude::SpeechDatasetOptions options{.data = {.sampler = {.batch_size = 3}, .speed_perturb = {0.9, 1, 1.1}}};
  options.data.limits.min_source_length = 10;
  options.data.epochs.epoch_updates = GENERATE(0, 5);  // batched whole, and in windows
  const auto frontend = std::make_shared<etude::Fbank>();
  const etude::SpeechDataset files(write_samples(dir, samples), frontend, options);
  const etude::SpeechDataset memory(samples, frontend, options);
  samples[0].pcm.zero_();
  const auto encode = [](const etude::Utterance& utterance) {
    return etude::TokenIds(utterance.target.size(), utterance.extras().value("language", "") == "de" ? 2 : 1);
  };
  const etude::SpeechPipeline pipeline{.encode = encode, .augment = {.time_stretch = 0.1, .num_time_mask = 2}};
  CHECK(reasons_in(memory.for_training(pipeline)).contains("short"));
  check_same_batches(memory.for_training(pipeline), files.for_training(pipeline));
  check_same_batches(memory.for_validation(pipeline), files.for_validation(pipeline));
}

TEST_CASE("samples in memory mix with a corpus in files, and their keys are never taken for paths") {
  const TempDir dir;
  const fs::path decoy = write_clip(dir, {"decoy", 3});
  const std::vector<etude::SpeechSample> samples{{torch::ones(500), 1000, "a", decoy}, {torch::ones(700), 1000, "a"}};
  const auto manifest = std::make_shared<const etude::Manifest>(etude::make_manifest(samples));
  CHECK(etude::read_audio((*manifest)[0], 1000) == std::vector<float>(500, 1));
  const Tensor loud = torch::linspace(-1.5, 1.5, 1000);
  CHECK(torch::tensor(etude::read_audio(etude::make_manifest({{loud, 1000}})[0], 1000)).equal(loud));
  const etude::SpeechDataset mixture({{.path = write_clips(dir, {}, 1)}, {.path = "uploads", .manifest = manifest}},
                                     std::make_shared<SlowFrames>());
  fs::remove(decoy);
  CHECK(keys_from(mixture.for_validation({.encode = letter_ids})) ==
        std::multiset<std::string>{decoy, "2", "ordinary0"});
}

TEST_CASE("a bad sample in memory is refused by its number") {
  const Tensor wave = torch::linspace(-1, 1, 1000);
  const std::vector<std::pair<etude::SpeechSample, std::string>> cases{
      {{{}, 1000}, "no dense tensor"},
      {{wave}, "sample_rate is 0"},
      {{wave, 16}, "a rate of 16 Hz"},
      {{wave.view({500, 2}), 1000}, "[channels, samples]"},
      {{wave.to(torch::kLong), 1000}, "int16 or int32"},
      {{wave * 3000, 1000}, "divide them by 32768"},
      {{wave.log(), 1000}, "not finite"},
      {{torch::stack({wave, -wave}), 1000}, "cancel each other"},
      {{wave, 1000, "\xff"}, "not UTF-8"},
      {{wave, 1000, "a", "b", {{"language", "\xff"}}}, "not UTF-8"},
      {{wave, 1000, "a", "b", {"language", "de"}}, "no JSON object"},
      {{wave, 1000, "a", "first"}, "the key 'first' is also"}};
  for (const auto& bad : cases) {
    const std::vector<etude::SpeechSample> samples{{wave, 1000, "a", "first"}, bad.first};
    CHECK_THAT(refusal_of([&] { etude::SpeechDataset(samples, std::make_shared<SlowFrames>()); }),
               ContainsSubstring("the samples:2: ") && ContainsSubstring(bad.second));
  }
  CHECK_THAT(refusal_of([] { etude::make_manifest({}); }), ContainsSubstring("at least one"));
}

}  // namespace
}  // namespace testing
