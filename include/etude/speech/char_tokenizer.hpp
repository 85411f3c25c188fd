// FunASR's token lists and segmentation dictionaries. It needs utf8proc.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "etude/speech/detail/added_tokens.hpp"
#include "etude/speech/detail/vocabulary.hpp"
#include "etude/speech/model_file.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude {

/// Reads a JSON list of tokens if the file's name ends in `.json`, and otherwise a token from each line. Throws
/// InputError for a malformed file.
inline std::vector<std::string> parse_token_list(const ModelFile& file);

/// The tokens of each word.
using SegDict = std::unordered_map<std::string, std::vector<std::string>>;

/// Reads lines that each have a word and then its tokens. Throws InputError for a malformed file.
inline SegDict parse_seg_dict(const ModelFile& file);

/// FunASR's `tokenizer_conf`, with the files read.
struct CharTokenizerOptions {
  /// The tokens, each at the place of its number.
  std::vector<std::string> token_list{};
  /// The token for text that is not in the list.
  std::string unk_symbol = "<unk>";
  /// The token that `decode` writes as a space.
  std::string space_symbol = "<space>";
  /// Words such as "<noise>", each of which is one token, or is left out.
  std::vector<std::string> non_linguistic_symbols{};
  /// Leave the non-linguistic symbols out, instead of making each a token.
  bool remove_non_linguistic_symbols = false;
  /// With a dictionary, words are put in lower case and looked up whole, or else by their characters.
  std::optional<SegDict> seg_dict{};
};

/// FunASR's class of that name. Without a `seg_dict`, each character but the space is a token.
class CharTokenizer : public Tokenizer {
 public:
  /// Throws InputError for a list that repeats a token, or lacks `unk_symbol`.
  explicit CharTokenizer(CharTokenizerOptions options);

  std::int64_t size() const override { return vocabulary_.size(); }
  std::optional<std::int64_t> unknown_id() const override { return vocabulary_.find(options_.unk_symbol); }
  TokenIds encode(const std::string& text) const override;
  /// With a `seg_dict`, a token that ends in "@@" joins the next, and words are apart unless one is Chinese.
  std::string decode(std::span<const std::int64_t> ids) const override;
  std::string normalize(const std::string& text) const override;
  /// As FunASR's `sentence_postprocess`: special tokens go, and single letters in a row become one word in capitals.
  std::string decode_sentence(std::span<const std::int64_t> ids) const override;

 private:
  std::vector<std::string> characters(const std::string& text) const;
  std::vector<std::string> segments(const std::string& text) const;
  std::string joined(const std::vector<std::string>& tokens) const;

  CharTokenizerOptions options_;
  detail::Vocabulary vocabulary_;
  detail::AddedTokens symbols_;
};

}  // namespace etude

#include "etude/speech/detail/char_tokenizer_impl.hpp"
