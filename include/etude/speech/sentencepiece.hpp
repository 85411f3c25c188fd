// SentencePiece's models. It needs that library.
#pragma once

#include <sentencepiece_processor.h>

#include <memory>
#include <string>

#include "etude/speech/model_file.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude {

/// A SentencePiece model, such as FunASR's `bpemodel`.
class SentencePieceTokenizer : public Tokenizer {
 public:
  /// A file that is no such model is an InputError.
  explicit SentencePieceTokenizer(const ModelFile& file);

  std::int64_t size() const override { return processor_->GetPieceSize(); }
  std::optional<std::int64_t> unknown_id() const override { return processor_->unk_id(); }
  TokenIds encode(const std::string& text) const override;
  std::string decode(std::span<const std::int64_t> ids) const override;

 private:
  std::shared_ptr<sentencepiece::SentencePieceProcessor> processor_;
};

}  // namespace etude

#include "etude/speech/detail/sentencepiece_impl.hpp"
