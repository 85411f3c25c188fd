// The definitions for etude/speech/sentencepiece.hpp.
#pragma once

#include <algorithm>
#include <vector>

#include "etude/speech/sentencepiece.hpp"

namespace etude {

inline SentencePieceTokenizer::SentencePieceTokenizer(const ModelFile& file)
    : processor_(std::make_shared<sentencepiece::SentencePieceProcessor>()) {
  if (const auto status = processor_->LoadFromSerializedProto(file.bytes); !status.ok()) {
    throw InputError(file.name + " is not a SentencePiece model: name the .model file that spm_train wrote (" +
                     status.ToString() + ")");
  }
}

inline TokenIds SentencePieceTokenizer::encode(const std::string& text) const {
  std::vector<int> ids;
  if (const auto status = processor_->Encode(text, &ids); !status.ok()) {
    throw InputError("SentencePiece cannot encode a transcript: " + status.ToString());
  }
  return {ids.begin(), ids.end()};
}

inline std::string SentencePieceTokenizer::decode(std::span<const std::int64_t> ids) const {
  std::vector<int> narrow(ids.size());
  std::ranges::transform(ids, narrow.begin(),
                         [&](auto id) { return static_cast<int>(detail::checked_id(id, size())); });
  std::string text;
  if (const auto status = processor_->Decode(narrow, &text); !status.ok()) {
    throw InputError("SentencePiece cannot decode these tokens: " + status.ToString());
  }
  return text;
}

}  // namespace etude
