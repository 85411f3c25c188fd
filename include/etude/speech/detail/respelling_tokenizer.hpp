// A tokenizer that rewrites each transcript first, as WeNet puts its transcripts in capitals before SentencePiece.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "etude/speech/detail/pre_tokenizers.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude::detail {

/// References are rewritten too, so that they are scored in the form that the model learns.
class RespellingTokenizer final : public Tokenizer {
 public:
  RespellingTokenizer(std::shared_ptr<const Tokenizer> inner, Normalizer respell)
      : inner_(std::move(inner)), respell_(std::move(respell)) {}

  std::int64_t size() const override { return inner_->size(); }
  std::optional<std::int64_t> unknown_id() const override { return inner_->unknown_id(); }
  TokenIds encode(const std::string& text) const override { return inner_->encode(respelled(text)); }
  std::string decode(std::span<const std::int64_t> ids) const override { return inner_->decode(ids); }
  std::string normalize(const std::string& text) const override { return inner_->normalize(respelled(text)); }

 private:
  std::string respelled(const std::string& text) const { return to_utf8(respell_(code_points(text))); }

  std::shared_ptr<const Tokenizer> inner_;
  Normalizer respell_;
};

}  // namespace etude::detail
