// Hugging Face's tokenizer.json, as Whisper, SmolLM2 and Qwen have it. It needs utf8proc.
#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "etude/config/section.hpp"
#include "etude/speech/detail/added_tokens.hpp"
#include "etude/speech/detail/pre_tokenizers.hpp"
#include "etude/speech/detail/vocabulary.hpp"
#include "etude/speech/model_file.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude {

/// Byte-level BPE with added tokens. The normalizers are NFC, Lowercase, and Replace for a plain string. Before
/// ByteLevel, a Sequence may have Digits, and a Split with the expression of Qwen 2, Qwen 3.5 or Llama 3. Any other
/// part is refused by name.
class HfTokenizer : public Tokenizer {
 public:
  /// From a `tokenizer.json`. Throws an InputError that names any part of the file which is not supported.
  explicit HfTokenizer(const ModelFile& file);

  std::int64_t size() const override { return vocabulary_.size(); }
  std::optional<std::int64_t> unknown_id() const override { return std::nullopt; }
  /// As transformers' `encode(text, add_special_tokens=False)`.
  TokenIds encode(const std::string& text) const override;
  /// As transformers' `decode(ids, skip_special_tokens=True)`.
  std::string decode(std::span<const std::int64_t> ids) const override;
  /// What the file's normalizers make of a text.
  std::string normalize(const std::string& text) const override;

 private:
  struct Merge {
    std::size_t rank;
    std::int64_t result;
  };

  void read_model(Section model);
  void read_merges(Section& model);
  void read_added(Section token);
  std::u32string normalized(std::u32string_view text) const;
  void encode_plain(std::u32string_view text, TokenIds& ids) const;
  TokenIds encode_word(const std::string& word) const;

  detail::Vocabulary vocabulary_;
  std::map<std::pair<std::int64_t, std::int64_t>, Merge> merges_;
  // The format looks for the tokens that are marked `normalized` only in the text that the other added tokens leave.
  detail::AddedTokens added_;
  detail::AddedTokens added_normalized_;
  std::set<std::int64_t> special_;
  bool ignore_merges_ = false;
  std::vector<detail::Normalizer> normalizers_;
  std::vector<detail::PreTokenizer> pre_tokenizers_;
};

}  // namespace etude

#include "etude/speech/detail/hf_tokenizer_impl.hpp"
