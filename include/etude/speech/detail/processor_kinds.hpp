// The front ends and the tokenizers that a description can name. A new kind is one function and one row of a table.
#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "etude/speech/alphabet_tokenizer.hpp"
#include "etude/speech/char_tokenizer.hpp"
#include "etude/speech/detail/renumbered_tokenizer.hpp"
#include "etude/speech/detail/respelling_tokenizer.hpp"
#include "etude/speech/feature_extractors.hpp"
#include "etude/speech/file_finder.hpp"
#include "etude/speech/hf_tokenizer.hpp"
#include "etude/speech/wav2vec2_tokenizer.hpp"
#include "etude/speech/wav_frontend.hpp"
#ifdef ETUDE_WITH_SENTENCEPIECE
#include "etude/speech/sentencepiece.hpp"
#endif

namespace etude::detail {

using MakeFrontend = std::shared_ptr<const Frontend> (*)(Section& conf, const FileFinder& find);
using MakeTokenizer = std::shared_ptr<const Tokenizer> (*)(Section& conf, const FileFinder& find);

inline ModelFile needed_file(Section& conf, const FileFinder& find, const std::string& key, const std::string& name) {
  std::optional<ModelFile> file = find(conf, key, name);
  if (!file) {
    conf.fail(key, "is missing: add it");
  }
  return std::move(*file);
}

/// On a whole utterance, FunASR's WavFrontendOnline is WavFrontend, but for two options that it does not use.
template <bool IsOnline>
std::shared_ptr<const Frontend> make_wav_frontend(Section& conf, const FileFinder& find) {
  WavFrontendOptions options;
  read_options(conf, options);
  if constexpr (IsOnline) {
    options.fbank.snip_edges = true;
    options.fbank.upscale_samples = true;
  }
  if (const auto file = find(conf, "cmvn_file", "am.mvn")) {
    options.cmvn = parse_cmvn(*file);
  }
  return conf.checked([&] { return std::make_shared<WavFrontend>(options); });
}

inline std::shared_ptr<const Frontend> make_waveform(Section& conf, const FileFinder& /*find*/) {
  Wav2Vec2FeatureOptions options;
  conf.read("sampling_rate", options.sampling_rate);
  conf.read("do_normalize", options.do_normalize);
  return conf.checked([&] { return std::make_shared<Wav2Vec2FeatureExtractor>(options); });
}

inline std::shared_ptr<const Frontend> make_feature_extractor(Section& conf, const FileFinder& find) {
  return parse_feature_extractor(needed_file(conf, find, "file", "preprocessor_config.json"));
}

/// FunASR's name for Whisper's front end.
inline std::shared_ptr<const Frontend> make_whisper_frontend(Section& conf, const FileFinder& /*find*/) {
  WhisperFeatureOptions options;
  conf.read("n_mels", options.feature_size);
  conf.read("do_pad_trim", options.pad_to_chunk);
  return conf.checked([&] { return std::make_shared<WhisperFeatureExtractor>(options); });
}

inline std::shared_ptr<const Tokenizer> make_characters(Section& conf, const FileFinder& find) {
  std::vector<std::string> symbols = parse_token_list(needed_file(conf, find, "file", "tokens.json"));
  std::int64_t unknown = AlphabetTokenizer::kUnknown;
  conf.read_within("unknown_id", unknown, 0, std::ssize(symbols) - 1);
  std::shared_ptr<const Tokenizer> characters = std::make_shared<AlphabetTokenizer>(std::move(symbols), unknown);
  if (const auto space = conf.get("space", std::string()); !space.empty()) {  // a transcript may spell it either way
    return std::make_shared<RespellingTokenizer>(characters, replacing(space, " "));
  }
  return characters;
}

inline std::shared_ptr<const Tokenizer> make_char_tokenizer(Section& conf, const FileFinder& find) {
  // A key has a list, or names a file of one.
  const auto list_at = [&](const std::string& key, const std::string& name) {
    if (conf.has(key) && !conf.is_text(key)) {
      return conf.get(key, std::vector<std::string>{});
    }
    const std::optional<ModelFile> file = find(conf, key, name);
    return file ? parse_token_list(*file) : std::vector<std::string>{};
  };
  CharTokenizerOptions options{
      .token_list = list_at("token_list", "tokens.json"),
      .non_linguistic_symbols = list_at("non_linguistic_symbols", "non_linguistic_symbols.txt")};
  conf.read("unk_symbol", options.unk_symbol);
  conf.read("space_symbol", options.space_symbol);
  conf.read("remove_non_linguistic_symbols", options.remove_non_linguistic_symbols);
  std::optional<ModelFile> words = find(conf, "seg_dict", "seg_dict");
  if (!words) {
    words = find(conf, "seg_dict_file", "seg_dict");
  }
  if (words) {
    options.seg_dict = parse_seg_dict(*words);
  }
  conf.ignore({"split_with_space"});  // which FunASR does not use either
  return conf.checked([&] { return std::make_shared<CharTokenizer>(std::move(options)); });
}

inline std::shared_ptr<const Tokenizer> make_sentencepiece(Section& conf, const FileFinder& find) {
  [[maybe_unused]] const ModelFile model = needed_file(conf, find, "bpemodel", "bpe.model");
#ifdef ETUDE_WITH_SENTENCEPIECE
  std::shared_ptr<const Tokenizer> pieces = std::make_shared<SentencePieceTokenizer>(model);
  if (conf.get("upper_case", false)) {
    pieces = std::make_shared<RespellingTokenizer>(pieces, to_upper);
  }
  if (const std::optional<ModelFile> file = find(conf, "ids", "piece_ids.json")) {
    const auto ids = Section({{{"ids", json_of(*file)}}, {{"", file->name}}}).require<TokenIds>("ids");
    return conf.checked([&] { return std::make_shared<RenumberedTokenizer>(pieces, ids); });
  }
  return pieces;
#else
  conf.fail("bpemodel", "needs SentencePiece: build the program with that library, and ETUDE_WITH_SENTENCEPIECE");
#endif
}

inline std::shared_ptr<const Tokenizer> make_hf_tokenizer(Section& conf, const FileFinder& find) {
  return std::make_shared<HfTokenizer>(needed_file(conf, find, "file", "tokenizer.json"));
}

inline std::shared_ptr<const Tokenizer> make_wav2vec2_tokenizer(Section& conf, const FileFinder& find) {
  const ModelFile vocab = needed_file(conf, find, "vocab", "vocab.json");
  return std::make_shared<Wav2Vec2CtcTokenizer>(vocab, needed_file(conf, find, "config", "tokenizer_config.json"));
}

inline const std::initializer_list<std::pair<const char*, MakeFrontend>> kFrontends{
    {"WavFrontend", make_wav_frontend<false>},      {"wav_frontend", make_wav_frontend<false>},
    {"WavFrontendOnline", make_wav_frontend<true>}, {"Waveform", make_waveform},
    {"WhisperFrontend", make_whisper_frontend},     {"FeatureExtractor", make_feature_extractor},
};

inline const std::initializer_list<std::pair<const char*, MakeTokenizer>> kTokenizers{
    {"Characters", make_characters},
    {"CharTokenizer", make_char_tokenizer},
    {"SentencepiecesTokenizer", make_sentencepiece},
    {"HfTokenizer", make_hf_tokenizer},
    {"Wav2Vec2CtcTokenizer", make_wav2vec2_tokenizer},
};

}  // namespace etude::detail
