// A tokenizer whose tokens have other ids in the model, as SentencePiece's have in ESPnet and WeNet.
#pragma once

#include <memory>
#include <unordered_map>
#include <utility>

#include "etude/speech/tokenizer.hpp"

namespace etude::detail {

class RenumberedTokenizer final : public Tokenizer {
 public:
  /// `ids` has the model's id for each of the inner tokenizer's.
  RenumberedTokenizer(std::shared_ptr<const Tokenizer> inner, TokenIds ids)
      : inner_(std::move(inner)), ids_(std::move(ids)) {
    if (ids_.empty() || std::ssize(ids_) != inner_->size() || std::ranges::min(ids_) < 0 ||
        std::ranges::max(ids_) >= 1 << 24) {
      throw InputError("the list of ids does not fit the tokenizer: export the model again");
    }
    for (std::int64_t own = 0; own < std::ssize(ids_); ++own) {
      own_ids_[ids_[own]] = own;
    }
    if (const std::optional<std::int64_t> unknown = inner_->unknown_id()) {
      own_ids_[ids_[*unknown]] = *unknown;  // every token that the model lacks has this id too
    }
    size_ = std::ranges::max(ids_) + 1;
  }

  std::int64_t size() const override { return size_; }
  std::optional<std::int64_t> unknown_id() const override {
    const std::optional<std::int64_t> own = inner_->unknown_id();
    return own ? std::optional(ids_[*own]) : std::nullopt;
  }

  TokenIds encode(const std::string& text) const override {
    TokenIds ids = inner_->encode(text);
    std::ranges::transform(ids, ids.begin(), [&](std::int64_t own) { return ids_.at(own); });
    return ids;
  }

  /// The model's own marks, such as its blank, have no text.
  std::string decode(std::span<const std::int64_t> ids) const override {
    TokenIds own;
    for (const std::int64_t id : ids) {
      if (const auto found = own_ids_.find(id); found != own_ids_.end()) {
        own.push_back(found->second);
      }
    }
    return inner_->decode(own);
  }

  std::string normalize(const std::string& text) const override { return inner_->normalize(text); }

 private:
  std::shared_ptr<const Tokenizer> inner_;
  TokenIds ids_;
  std::unordered_map<std::int64_t, std::int64_t> own_ids_;
  std::int64_t size_ = 0;
};

}  // namespace etude::detail
