// The front ends, the augmentation, the tokenizers and the data set: against Python's, and on bad input.
#include "asr/exported/inputs/hotwords.hpp"
#include "etude/speech/char_tokenizer.hpp"
#include "etude/speech/dataset.hpp"
#include "etude/speech/feature_extractors.hpp"
#include "etude/speech/hf_tokenizer.hpp"
#include "etude/speech/wav2vec2_tokenizer.hpp"
#include "etude/speech/wav_frontend.hpp"
#include "support/python.hpp"
#include "support/tones.hpp"
#if __has_include(<sentencepiece_processor.h>)
#include "etude/speech/sentencepiece.hpp"
#endif

namespace testing {
namespace {

/// What tests/peers/speech.py has written into a folder.
class SpeechPeer {
 public:
  explicit SpeechPeer(const fs::path& dir) : dir_(dir), tensors_(dir / "tensors.safetensors") {}

  etude::ModelFile file(const nlohmann::json& name) const {
    return etude::read_model_file(dir_ / name.get<std::string>());
  }
  Tensor tensor(const nlohmann::json& name) const { return tensors_.read(name); }

  Tensor features(const nlohmann::json& test) const {
    const Tensor signal = tensor(test["signal"]);
    const std::shared_ptr<const etude::Frontend> made = frontend(test);
    etude::Rng rng(1);
    Tensor result = made->forward({signal.data_ptr<float>(), signal.data_ptr<float>() + signal.numel()}, rng);
    CHECK(result.sizes().vec() == std::vector{made->num_frames(signal.numel()), made->output_size()});
    return result;
  }

  /// Null for SentencePiece in a build without it.
  std::unique_ptr<etude::Tokenizer> tokenizer(const nlohmann::json& test) const {
    if (test.contains("tokenizer.json")) {
      return std::make_unique<etude::HfTokenizer>(file(test["tokenizer.json"]));
    }
    if (test.contains("vocab.json")) {
      return std::make_unique<etude::Wav2Vec2CtcTokenizer>(file(test["vocab.json"]), file(test["config"]));
    }
    if (test.contains("bpemodel")) {
#if __has_include(<sentencepiece_processor.h>)
      return std::make_unique<etude::SentencePieceTokenizer>(file(test["bpemodel"]));
#else
      return nullptr;
#endif
    }
    return std::make_unique<etude::CharTokenizer>(etude::CharTokenizerOptions{
        .token_list = etude::parse_token_list(file(test["token_list"])),
        .non_linguistic_symbols = test.value("non_linguistic_symbols", std::vector<std::string>{}),
        .remove_non_linguistic_symbols = test.value("remove_non_linguistic_symbols", false),
        .seg_dict = test.contains("seg_dict") ? std::optional(parse_seg_dict(file(test["seg_dict"]))) : std::nullopt});
  }

 private:
  std::shared_ptr<const etude::Frontend> frontend(const nlohmann::json& test) const {
    if (test.contains("preprocessor")) {
      return etude::parse_feature_extractor(file(test["preprocessor"]));
    }
    auto options = etude::options_from<etude::WavFrontendOptions>(etude::Section({test["conf"]}));
    if (test.contains("cmvn_file")) {
      options.cmvn = etude::parse_cmvn(file(test["cmvn_file"]));
    }
    return std::make_shared<etude::WavFrontend>(options);
  }

  fs::path dir_;
  etude::WeightsFile tensors_;
};

/// How often each outcome of tests/peers/hotwords.py comes up in a batch of transcripts that have `length` tokens.
std::map<etude::TokenIds, double> count_hotwords(std::int64_t rows, std::int64_t length) {
  constexpr std::int64_t kIdsPerRow = 32;  // so that a hotword tells its row
  const Tensor text = (torch::arange(rows) * kIdsPerRow).unsqueeze(1) + torch::arange(10, 10 + length);
  etude::Rng rng(length);
  const std::vector<Tensor> drawn =
      asr::Hotwords{.no_bias_id = 5}({.values = text, .sizes = std::vector(rows, length)}, rng);
  const Tensor labels = drawn[2].remainder(kIdsPerRow);
  std::vector<etude::TokenIds> outcomes;
  for (const std::int64_t* row = labels.data_ptr<std::int64_t>(); std::ssize(outcomes) < rows; row += length) {
    outcomes.emplace_back(row, row + length);
  }
  const Tensor places = torch::arange(drawn[0].size(1));
  CHECK(drawn[0].equal((drawn[0].narrow(1, 0, 1) + places) * places.lt(drawn[1].unsqueeze(1))));
  CHECK(drawn[0].sizes() == at::IntArrayRef{rows + 3, 8});  // whatever was drawn, so that one CUDA graph serves
  const auto last = drawn[1].count_nonzero().item<std::int64_t>() - 1;
  CHECK(drawn[0][last].sum().item<std::int64_t>() == 1);
  const auto words = drawn[0].accessor<std::int64_t, 2>();
  for (std::int64_t word = 0; word < last; ++word) {
    etude::TokenIds& outcome = outcomes[words[word][0] / kIdsPerRow];
    outcome.insert(outcome.end(), {words[word][0] % kIdsPerRow, drawn[1].data_ptr<std::int64_t>()[word]});
  }
  std::map<etude::TokenIds, double> counts;
  for (const etude::TokenIds& outcome : outcomes) {
    ++counts[outcome];
  }
  return counts;
}

/// Pearson's test, at four standard deviations. Rare outcomes widen the statistic's variance.
void check_hotwords(const nlohmann::json& test) {
  constexpr std::int64_t kRows = 50000;
  std::map<etude::TokenIds, double> counts = count_hotwords(kRows, test["length"]);
  double statistic = 0;
  double variance = 0;
  for (const nlohmann::json& outcome : test["outcomes"]) {
    const double expected = kRows * outcome[1].get<double>();
    statistic += std::pow(counts[outcome[0]] - expected, 2) / expected;
    variance += 2 + (1 / expected);
  }
  CAPTURE(test["length"]);
  CHECK(counts.size() == test["outcomes"].size());  // none that FunASR never draws
  CHECK(statistic < static_cast<double>(counts.size() - 1) + (4 * std::sqrt(variance)));
}

TEST_CASE("front ends, SpecAugment, hotwords and tokenizers match FunASR's, Hugging Face's and SentencePiece's",
          "[peer]") {
  const TempDir dir;
  const nlohmann::json tests =
      run_peer("speech.py", "torch funasr kaldi_native_fbank transformers sentencepiece", {dir.path()});
  const SpeechPeer peer(dir.path());
  REQUIRE(tests["frontends"].size() == 39);
  for (const nlohmann::json& test : tests["frontends"]) {
    CAPTURE(test);
    const Tensor ours = peer.features(test);
    const Tensor theirs = peer.tensor(test["features"]);
    REQUIRE(ours.sizes() == theirs.sizes());
    CHECK((ours - theirs).abs().max().item<double>() < test["tolerance"].get<double>());
  }
  // Dither is random, so only the level that it gives to silence can be compared.
  CHECK(peer.features(tests["dither"]).mean().item<double>() ==
        Approx(peer.tensor(tests["dither"]["features"]).mean().item<double>()).margin(0.05));

  REQUIRE(tests["specaug"].size() == 10);
  for (const nlohmann::json& test : tests["specaug"]) {
    CAPTURE(test);
    const etude::Padded speech{.values = peer.tensor(test["before"]), .sizes = test["lengths"]};
    etude::SpecAugment(etude::options_from<etude::SpecAugmentOptions>(etude::Section({test["conf"]})))
        .apply(speech, at::detail::createCPUGenerator(test["seed"]));
    CHECK(!speech.values.equal(peer.tensor(test["before"])));
    CHECK(speech.values.allclose(peer.tensor(test["after"]), 0, 1e-5));
  }

  REQUIRE(tests["hotwords"].size() == 6);
  std::ranges::for_each(tests["hotwords"], check_hotwords);

  REQUIRE(tests["tokenizers"].size() == 15);
  for (const nlohmann::json& test : tests["tokenizers"]) {
    const std::unique_ptr<etude::Tokenizer> tokenizer = peer.tokenizer(test);
    for (std::size_t i = 0; tokenizer && i < tests["texts"].size(); ++i) {
      CAPTURE(test["name"], tests["texts"][i]);
      CHECK(tokenizer->size() == test["size"]);
      CHECK(tokenizer->encode(tests["texts"][i]) == test["ids"][i].get<etude::TokenIds>());
      if (test.contains("decoded")) {
        CHECK(tokenizer->decode(test["ids"][i].get<etude::TokenIds>()) == test["decoded"][i].get<std::string>());
      }
    }
    if (tokenizer && test.contains("bpemodel")) {  // it was trained with NFKC, and has never seen a snowman
      CHECK(tokenizer->normalize("ａ，\u3000☃ b") == "a, ☃ b");
    }
  }
}

TEST_CASE("without padding, Whisper's features are the padded ones as far as the recording goes") {
  etude::Rng rng(0);
  const Tensor noise = torch::randn({1700}, rng.generator());
  const std::vector samples(noise.data_ptr<float>(), noise.data_ptr<float>() + noise.numel());
  const etude::WhisperFeatureExtractor unpadded({.chunk_length = 1, .pad_to_chunk = false});
  const Tensor features = unpadded.forward(samples, rng);
  CHECK(features.size(0) == 10);
  CHECK(unpadded.num_frames(1700) == 10);
  CHECK(features.allclose(etude::WhisperFeatureExtractor({.chunk_length = 1}).forward(samples, rng).slice(0, 0, 10), 0,
                          1e-5));
  CHECK(unpadded.forward({}, rng).size(0) == unpadded.num_frames(0));
}

TEST_CASE("a segmentation dictionary's tokens join into words, and references are scored in the same form") {
  const etude::CharTokenizer tokenizer({.token_list = {"<unk>", "he@@", "llo", "a", "你", "好"},
                                        .seg_dict = etude::parse_seg_dict({"d", "hello he@@ llo\na a\n你 你\n好 好"})});
  const std::string text = "Hello A 你好 hello";
  CHECK(tokenizer.decode(tokenizer.encode(text)) == "hello a你好hello");
  CHECK(tokenizer.normalize(text + " Z") == "hello a你好hello z");
  CHECK_THAT(refusal_of([&] { tokenizer.decode(etude::TokenIds{6}); }), ContainsSubstring("no token 6"));
}

TEST_CASE("a faulty file of tokens, statistics or settings is refused with its place") {
  const auto refused = [](const auto& parse, const std::string& name, const std::string& bytes,
                          const std::string& words) {
    CHECK_THAT(refusal_of([&] { parse(etude::ModelFile{name, bytes}); }), ContainsSubstring(words));
  };
  const std::string shift = "<AddShift> 2 2\n<LearnRateCoef> 0 [ 1 2 ]\n";
  refused(etude::parse_cmvn, "am.mvn", shift, "am.mvn has no <Rescale>");
  refused(etude::parse_cmvn, "am.mvn", shift + "<Rescale>\n<LearnRateCoef> 0 [ 1 nan ]", "am.mvn:4: 'nan'");
  refused(etude::parse_cmvn, "am.mvn", shift + "<Rescale>\n<LearnRateCoef> 0 [ 1 2", "am.mvn:4: ");
  refused(etude::parse_cmvn, "am.mvn", shift + "<Rescale>\n<LearnRateCoef> 0 [ 1 ]", "2 shifts and 1 scales");
  refused(etude::parse_token_list, "t.json", R"({"a": 0})", "t.json is not a list");
  refused(etude::parse_token_list, "t.json", "[", "t.json is not valid JSON");
  refused(etude::parse_token_list, "t.txt", "a\ncaf\xe9\n", "t.txt:2: it is not UTF-8");
  refused(etude::parse_token_list, "t.txt", "\xef\xbb\xbf<blank>", "t.txt:1: it starts with a byte-order mark");
  refused(etude::parse_seg_dict, "seg", "a a\r\n\r\nb b", "seg:2: the line is blank");
  refused(etude::parse_feature_extractor, "p.json", R"({"feature_extractor_type": "ASTFeatureExtractor"})",
          "p.json: feature_extractor_type cannot be 'ASTFeatureExtractor'");
  refused(etude::parse_feature_extractor, "p.json",
          R"({"feature_extractor_type": "ParakeetFeatureExtractor", "n_fft": 256})", "p.json: win_length is 400");
  refused(etude::parse_feature_extractor, "p.json", R"({"n_fft": 0})", "p.json: n_fft is 0");

  const auto hf = [](const etude::ModelFile& file) { return etude::HfTokenizer(file); };
  const auto changed = [](const std::string& patch) {
    nlohmann::json whole =
        nlohmann::json::parse(R"({"model": {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["a a"]},
        "pre_tokenizer": {"type": "ByteLevel"}, "decoder": {"type": "ByteLevel"}})");
    whole.merge_patch(nlohmann::json::parse(patch));
    return whole.dump();
  };
  CHECK(hf({"t", changed("{}")}).encode("aaa") == etude::TokenIds{1, 0});
  refused(hf, "t", changed(R"({"model": {"type": "Unigram"}})"), "t: model is Unigram");
  refused(hf, "t", changed(R"({"normalizer": {"type": "NFKC"}})"), "t: normalizer is NFKC");
  refused(hf, "t", changed(R"({"pre_tokenizer": {"type": "Metaspace"}})"), "t: pre_tokenizer is Metaspace");
  const auto before_bytes = [&](const std::string& stage) {
    return changed(R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [)" + stage +
                   R"(, {"type": "ByteLevel"}]}})");
  };
  refused(hf, "t", before_bytes(R"({"type": "Punctuation"})"), "a Sequence with Punctuation in place 1");
  refused(hf, "t", before_bytes(R"({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "a+"}})"),
          "pattern is a+");
  refused(hf, "t", changed(R"({"model": {"dropout": 0.1}})"), "t: model.dropout is 0.1");
  refused(hf, "t", changed(R"({"model": {"merges": ["a b"]}})"), R"(t: model.merges has "a b")");
  refused(hf, "t", changed(R"({"model": {"vocab": {"a": 1e12}}})"), "'a' has no whole number");

  CHECK_THAT(refusal_of([] { etude::CharTokenizer({.token_list = {"<unk>", "a", "a"}}); }),
             ContainsSubstring("'a' in places 2 and 3"));
  CHECK_THAT(refusal_of([] { etude::CharTokenizer({.token_list = {"a"}}); }), ContainsSubstring("unk_symbol"));
  CHECK_THAT(refusal_of([] { etude::WavFrontend({.lfr_m = 7, .cmvn = etude::Cmvn{{0}, {1}}}); }),
             ContainsSubstring("n_mels x lfr_m is 560"));
  CHECK_THAT(refusal_of([] { etude::SpecAugment({}); }), ContainsSubstring("time_mask_width_range"));
}

TEST_CASE("a data set dithers and masks anew each epoch, the same with any cache and workers") {
  const TempDir dir;
  const fs::path manifest = write_tones(dir, "train", 6);
  const auto frontend = std::make_shared<etude::WavFrontend>(etude::WavFrontendOptions{.lfr_m = 3, .lfr_n = 2});
  const etude::SpeechPipeline pipeline{
      .encode = [](const etude::Utterance& utterance) { return etude::TokenIds(utterance.line, 7); },
      .spec_augment = etude::SpecAugment({.freq_mask_width_range = {5, 9}, .apply_time_mask = false})};
  const auto dataset = [&](double cache, std::int64_t workers) {
    return etude::SpeechDataset(
        manifest, frontend,
        {.data = {.sampler = {.batch_size = 6, .sort_size = 0, .shuffle = false}, .loader = {.num_workers = workers}},
         .feature_cache_gb = cache});
  };
  const auto batch_of = [](const auto& loader, std::int64_t epoch) {
    loader.set_epoch(epoch);
    return loader.stream().next().value();
  };
  const etude::SpeechDataset cached = dataset(1, 2);
  const etude::SpeechBatch batch = batch_of(cached.for_training(pipeline), 1);
  CHECK(batch.speech.sizes == std::vector<std::int64_t>{31, 39, 31, 39, 31, 39});
  CHECK(batch.text.values[1].equal(torch::tensor({7, 7, -1, -1, -1, -1})));
  CHECK(batch.speech.values.equal(batch_of(dataset(0, 0).for_training(pipeline), 1).speech.values));
  CHECK(batch.speech.values[1].eq(0).all(0).sum().item<int>() >= 5);

  const Tensor plain = batch_of(cached.for_validation(pipeline), 0).speech.values;
  CHECK(!plain[1].eq(0).any().item<bool>());
  CHECK(!plain.equal(batch_of(cached.for_validation(pipeline), 1).speech.values));
}

TEST_CASE("a recording that the front end would cut is left out of training and of validation") {
  const TempDir dir;
  const fs::path manifest = write_tones(dir, "train", 3);
  write_audio(dir / "audio/train2.wav", tone(400, 16000, 1.2), 16000);
  const etude::SpeechDataset dataset(
      manifest, std::make_shared<etude::WhisperFeatureExtractor>(etude::WhisperFeatureOptions{.chunk_length = 1}));
  const etude::SpeechPipeline pipeline{.encode = [](const etude::Utterance&) { return etude::TokenIds{1}; }};
  const std::vector<etude::Reject> rejects = dataset.for_training(pipeline).rejects();
  REQUIRE(rejects.size() == 1);
  CHECK(rejects[0].key == "train2");
  CHECK_THAT(dataset.notices().at(0).message,
             ContainsSubstring("training leaves out 1 of 3 utterances, and 1.2 seconds"));
  CHECK(dataset.for_validation(pipeline).stream().next().value().keys == std::vector<std::string>{"train0", "train1"});
}

}  // namespace
}  // namespace testing
