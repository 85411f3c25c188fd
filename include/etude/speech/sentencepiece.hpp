// SentencePiece's models. It needs that library.
#pragma once

#include <sentencepiece_processor.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "etude/speech/detail/vocabulary.hpp"
#include "etude/speech/model_file.hpp"
#include "etude/speech/tokenizer.hpp"

namespace etude {

/// A SentencePiece model, such as FunASR's `bpemodel`.
class SentencePieceTokenizer : public Tokenizer {
 public:
  /// A file that is no such model is an InputError.
  explicit SentencePieceTokenizer(const ModelFile& file)
      : processor_(std::make_shared<sentencepiece::SentencePieceProcessor>()) {
    if (const auto status = processor_->LoadFromSerializedProto(file.bytes); !status.ok()) {
      throw InputError(file.name + " is not a SentencePiece model: name the .model file that spm_train wrote (" +
                       status.ToString() + ")");
    }
  }

  std::int64_t size() const override { return processor_->GetPieceSize(); }
  std::optional<std::int64_t> unknown_id() const override { return processor_->unk_id(); }
  TokenIds encode(const std::string& text) const override {
    std::vector<int> ids;
    if (const auto status = processor_->Encode(text, &ids); !status.ok()) {
      throw InputError("SentencePiece cannot encode a transcript: " + status.ToString());
    }
    return {ids.begin(), ids.end()};
  }

  std::string decode(std::span<const std::int64_t> ids) const override {
    std::vector<int> narrow(ids.size());
    std::ranges::transform(ids, narrow.begin(),
                           [&](auto id) { return static_cast<int>(detail::checked_id(id, size())); });
    std::string text;
    if (const auto status = processor_->Decode(narrow, &text); !status.ok()) {
      throw InputError("SentencePiece cannot decode these tokens: " + status.ToString());
    }
    return text;
  }

  /// Applies the model's own rules, such as NFKC and lower case. An unknown piece keeps its text.
  std::string normalize(const std::string& text) const override {
    std::vector<std::string> pieces;
    std::string written;
    if (!processor_->Encode(text, &pieces).ok() || !processor_->Decode(pieces, &written).ok()) {
      throw InputError("SentencePiece cannot normalise the transcript '" + text + "'");
    }
    return written;
  }

 private:
  std::shared_ptr<sentencepiece::SentencePieceProcessor> processor_;
};

}  // namespace etude
