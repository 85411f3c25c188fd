// The front end and the tokenizer of an exported model: those that a FunASR config names, or Hugging Face's.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "asr/exported/model.hpp"
#include "asr/run_folder.hpp"
#include "etude/speech/char_tokenizer.hpp"
#include "etude/speech/feature_extractors.hpp"
#include "etude/speech/hf_tokenizer.hpp"
#include "etude/speech/recognizer.hpp"
#include "etude/speech/wav2vec2_tokenizer.hpp"
#include "etude/speech/wav_frontend.hpp"
#if __has_include(<sentencepiece_processor.h>)
#include "etude/speech/sentencepiece.hpp"
#endif

namespace asr {

class Processor {
 public:
  Processor(etude::Section& config, const ExportedModel& model) {
    if (model.family == Family::funasr) {
      read_frontend(config, model);
      read_tokenizer(config, model);
    } else {
      const auto packed = [&](const std::string& name) {
        etude::ModelFile file = model.packed(name);
        files_[name] = file.bytes;
        return file;
      };
      frontend_ = etude::parse_feature_extractor(packed("preprocessor_config.json"));
      if (model.family == Family::whisper) {
        tokenizer_ = std::make_shared<etude::HfTokenizer>(packed("tokenizer.json"));
      } else {
        tokenizer_ =
            std::make_shared<etude::Wav2Vec2CtcTokenizer>(packed("vocab.json"), model.packed("tokenizer_config.json"));
      }
    }
    if (frontend_->output_size() != model.input_size) {
      throw etude::InputError(c10::str("the front end gives ", frontend_->output_size(), " values for a frame, but ",
                                       model.path.string(), " takes ", model.input_size,
                                       ": export the model again with this frontend_conf"));
    }
    if (model.family == Family::funasr && tokenizer_->size() != model.vocab_size) {
      throw etude::InputError(c10::str("the tokenizer has ", tokenizer_->size(), " tokens, but ", model.path.string(),
                                       " has ", model.vocab_size, ": export the model again with this tokenizer_conf"));
    }
  }

  const std::shared_ptr<const etude::Frontend>& frontend() const { return frontend_; }
  const etude::Tokenizer& tokenizer() const { return *tokenizer_; }

  /// The recognizer takes the frames that training does.
  etude::Recognizer recognizer(const ExportedModel& model, etude::RecognizerOptions options) const {
    options.decoding.min_frames = model.limits.fewest_frames();
    return {model.module, frontend_, tokenizer_, options};
  }

  /// The files that the front end and the tokenizer were made from, under their names in a model's folder.
  const Files& files() const { return files_; }
  /// The same names in the place of FunASR's keys: `{"frontend_conf": {"cmvn_file": "am.mvn"}}`.
  const nlohmann::json& file_keys() const { return file_keys_; }

 private:
  /// The file that a key names. The copy in the export serves where the config names no file, or where the config
  /// names the export's original file and this machine lacks that file.
  std::optional<etude::ModelFile> file_at(etude::Section& section, const std::string& key, const std::string& name,
                                          const ExportedModel& model) {
    const std::string dotted = section.path_of(key);
    const nlohmann::json::json_pointer pointer("/" + dotted.substr(0, dotted.find('.')) + "/" + key);
    const auto packed = model.packed_names.find(dotted);
    std::optional<etude::ModelFile> file;
    const auto path = section.get<std::filesystem::path>(key, {});
    std::error_code code;
    if (packed != model.packed_names.end() &&
        (path.empty() || (!std::filesystem::exists(path, code) && model.config.contains(pointer) &&
                          model.config.at(pointer) == section.raw(key)))) {
      file = model.packed(packed->second);
    } else if (!path.empty()) {
      try {
        file = etude::read_model_file(path);
      } catch (const etude::InputError& error) {
        section.fail(key, std::string("is of no use: ") + error.what());
      }
    }
    if (file) {
      const std::string kept = name == "tokens.json" && !file->name.ends_with(".json") ? "tokens.txt" : name;
      files_[kept] = file->bytes;
      file_keys_[pointer] = kept;
    }
    return file;
  }

  void read_frontend(etude::Section& config, const ExportedModel& model) {
    bool known = true;
    config.require<std::string>("frontend");
    config.choose("frontend", known, {{"WavFrontend", true}, {"wav_frontend", true}});
    etude::Section conf = config.section("frontend_conf");
    etude::WavFrontendOptions options;
    read_options(conf, options);
    if (const auto file = file_at(conf, "cmvn_file", "am.mvn", model)) {
      options.cmvn = etude::parse_cmvn(*file);
    }
    conf.finish();
    frontend_ = conf.checked([&] { return std::make_shared<etude::WavFrontend>(options); });
  }

  void read_tokenizer(etude::Section& config, const ExportedModel& model) {
    bool pieces = false;
    config.require<std::string>("tokenizer");
    config.choose("tokenizer", pieces, {{"CharTokenizer", false}, {"SentencepiecesTokenizer", true}});
    etude::Section conf = config.section("tokenizer_conf");
    if (pieces) {
      read_pieces(conf, model);
    } else {
      read_characters(conf, model);
    }
    conf.finish();
  }

  void read_pieces(etude::Section& conf, const ExportedModel& model) {
    const std::optional<etude::ModelFile> file = file_at(conf, "bpemodel", "bpe.model", model);
    if (!file) {
      conf.fail("bpemodel", "is missing: add it");
    }
    if (model.module->files().contains("bpe.model") && model.packed("bpe.model").bytes != file->bytes) {
      conf.fail("bpemodel", "is not the one that " + model.path.string() + " was exported with: export it again");
    }
#if __has_include(<sentencepiece_processor.h>)
    tokenizer_ = std::make_shared<etude::SentencePieceTokenizer>(*file);
#else
    conf.fail("bpemodel", "needs SentencePiece: build etude-asr with that library under CMAKE_PREFIX_PATH");
#endif
  }

  /// A key that has a list, or names a file of one.
  std::vector<std::string> list_at(etude::Section& conf, const std::string& key, const std::string& name,
                                   const ExportedModel& model) {
    if (conf.has(key) && !conf.is_text(key)) {
      return conf.get(key, std::vector<std::string>{});
    }
    const std::optional<etude::ModelFile> file = file_at(conf, key, name, model);
    return file ? etude::parse_token_list(*file) : std::vector<std::string>{};
  }

  void read_characters(etude::Section& conf, const ExportedModel& model) {
    etude::CharTokenizerOptions options{
        .token_list = list_at(conf, "token_list", "tokens.json", model),
        .non_linguistic_symbols = list_at(conf, "non_linguistic_symbols", "non_linguistic_symbols.txt", model)};
    const auto packed = model.packed_names.find("tokenizer_conf.token_list");
    if (packed != model.packed_names.end() &&
        etude::parse_token_list(model.packed(packed->second)) != options.token_list) {
      conf.fail("token_list", "has other tokens than " + model.path.string() + " was exported with: export it again");
    }
    conf.read("unk_symbol", options.unk_symbol);
    conf.read("space_symbol", options.space_symbol);
    conf.read("remove_non_linguistic_symbols", options.remove_non_linguistic_symbols);
    const bool other_name = !conf.has("seg_dict") &&
                            (conf.has("seg_dict_file") || model.packed_names.contains("tokenizer_conf.seg_dict_file"));
    if (const auto file = file_at(conf, other_name ? "seg_dict_file" : "seg_dict", "seg_dict", model)) {
      options.seg_dict = etude::parse_seg_dict(*file);
    }
    conf.ignore({"split_with_space"});  // which FunASR does not use either
    tokenizer_ = conf.checked([&] { return std::make_shared<etude::CharTokenizer>(std::move(options)); });
  }

  std::shared_ptr<const etude::Frontend> frontend_;
  std::shared_ptr<const etude::Tokenizer> tokenizer_;
  Files files_;
  nlohmann::json file_keys_ = nlohmann::json::object();
};

}  // namespace asr
