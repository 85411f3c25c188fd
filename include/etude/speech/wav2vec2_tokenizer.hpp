// The characters of a wav2vec2 model with a CTC head. It needs utf8proc.
#pragma once

#include <string>

#include "etude/config/section.hpp"
#include "etude/speech/detail/added_tokens.hpp"
#include "etude/speech/detail/vocabulary.hpp"
#include "etude/speech/model_file.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude {

/// Hugging Face's Wav2Vec2CTCTokenizer, which has no tokenizer.json.
class Wav2Vec2CtcTokenizer : public Tokenizer {
 public:
  /// From its `vocab.json` and its `tokenizer_config.json`. Throws InputError for a malformed file.
  explicit Wav2Vec2CtcTokenizer(const ModelFile& vocab, const ModelFile& config = {"the settings", "{}"});

  std::int64_t size() const override { return vocabulary_.size(); }
  std::optional<std::int64_t> unknown_id() const override { return unknown_; }
  TokenIds encode(const std::string& text) const override;
  /// Keeps repeats, which `decode_ctc` merges. Also keeps a space before punctuation, as a reference does, whatever
  /// `clean_up_tokenization_spaces` says.
  std::string decode(std::span<const std::int64_t> ids) const override;
  std::string normalize(const std::string& text) const override;

 private:
  void read_added(Section& settings);

  detail::Vocabulary vocabulary_;
  detail::AddedTokens added_;
  std::int64_t unknown_ = 0;
  std::string padding_;
  std::string delimiter_;
  bool do_lower_case_ = false;
};

}  // namespace etude

#include "etude/speech/detail/wav2vec2_tokenizer_impl.hpp"
