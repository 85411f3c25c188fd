// The part of a recipe that decoding needs too: the features, the model, and the files that describe them.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "asr/own/model.hpp"
#include "asr/scores.hpp"
#include "etude/config/options.hpp"
#include "etude/formats/files.hpp"
#include "etude/speech/cmvn.hpp"
#include "etude/speech/fbank.hpp"
#include "etude/speech/unicode.hpp"

namespace asr {

/// Frames are always 25 ms long and 10 ms apart.
inline etude::FbankOptions fbank_options_from(etude::Section section) {
  etude::FbankOptions options;
  section.read_within("fs", options.fs, 4000, 192000);
  section.read_within("n_mels", options.n_mels, 8, 512);
  section.read("subtract_mean", options.subtract_mean);
  section.finish();
  return options;
}

struct Architecture {
  explicit Architecture(etude::Section& config)
      : fbank(fbank_options_from(config.section("frontend_conf"))),
        model{.n_mels = fbank.n_mels, .encoder = etude::options_from<EncoderOptions>(config.section("encoder_conf"))} {
    etude::Section model_conf = config.section("model_conf");
    model_conf.read_within("interctc_weight", model.interctc_weight, 0.0, 1.0);
    model_conf.read_within("blank_bias", model.blank_bias, 0.0, 20.0);
    bool is_transducer = false;
    config.choose("head", is_transducer, {{"ctc", false}, {"transducer", true}});
    if (is_transducer) {
      model.transducer = transducer_options_from(config.section("transducer_conf"), model_conf);
    } else if (config.has("transducer_conf")) {
      config.fail("transducer_conf", "is given, but the head is CTC's: add `head: transducer`, or remove it");
    }
    model_conf.finish();
    model.ignore_case_and_punctuation = config.get(kIgnoreCaseKey, std::optional<bool>()).value_or(false);
  }

  /// The settings that change what the weights mean, and no tensor's shape: their values as text, by key.
  nlohmann::json hidden_settings() const {
    const auto text = [](const nlohmann::json& value) { return value.dump(); };
    return {{"frontend_conf.fs", text(fbank.fs)},
            {"frontend_conf.subtract_mean", text(fbank.subtract_mean)},
            {"encoder_conf.attention_heads", text(model.encoder.attention_heads)},
            {"encoder_conf.positional_encoding", text(model.encoder.positional_encoding)},
            {"encoder_conf.distance_penalty", text(model.encoder.distance_penalty)}};
  }

  etude::FbankOptions fbank;
  ModelOptions model;
};

/// What training learns from the data apart from the weights: tokens.json and cmvn.json.
struct DataProfile {
  etude::AlphabetTokenizer tokens;
  etude::Cmvn cmvn;
  /// Whether the tokens are those of transcripts that were not normalised.
  bool as_written = false;

  std::vector<std::int64_t> encode(const std::string& transcript) const {
    return tokens.encode(as_written ? transcript : etude::normalize_text(transcript).text);
  }

  /// The content of each file, by its name.
  std::map<std::string, std::string> files() const {
    return {{"tokens.json", nlohmann::json(tokens.symbols()).dump() + "\n"},
            {"cmvn.json", nlohmann::json{{"mean", cmvn.mean}, {"std", cmvn.deviation}}.dump() + "\n"}};
  }

  /// `suffix` is the number of files that were set aside, such as ".1".
  static DataProfile load(const std::filesystem::path& dir, const std::string& suffix = "") {
    std::filesystem::path path = dir / ("tokens.json" + suffix);
    try {
      etude::AlphabetTokenizer tokens(nlohmann::json::parse(std::ifstream(path)).get<std::vector<std::string>>());
      path = dir / ("cmvn.json" + suffix);
      const nlohmann::json cmvn = nlohmann::json::parse(std::ifstream(path));
      return {std::move(tokens), {cmvn.at("mean").get<std::vector<float>>(), cmvn.at("std").get<std::vector<float>>()}};
    } catch (const nlohmann::json::exception&) {
      throw etude::InputError(path.string() + " is missing or damaged: name the output_dir of a training run");
    }
  }
};

}  // namespace asr
