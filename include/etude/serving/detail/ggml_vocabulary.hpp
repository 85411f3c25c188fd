// Whisper's vocabulary as whisper.cpp reads it.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "etude/speech/detail/byte_level.hpp"

namespace etude::detail {

[[noreturn]] inline void refuse_ggml(const std::string& problem) {
  throw InputError("whisper.cpp cannot run this model: " + problem +
                   ". Train a Whisper without that change, or serve the model as ONNX");
}

/// The tokens of a tokenizer.json by their ids.
inline std::map<std::int64_t, std::string> tokens_by_id(const nlohmann::json& tokenizer) {
  std::map<std::int64_t, std::string> tokens;
  for (const auto& item : tokenizer.at("model").at("vocab").items()) {
    tokens[item.value().get<std::int64_t>()] = item.key();
  }
  for (const nlohmann::json& added : tokenizer.value("added_tokens", nlohmann::json::array())) {
    tokens[added.at("id").get<std::int64_t>()] = added.at("content").get<std::string>();
  }
  return tokens;
}

/// The bytes of each text token. A ggml file has no special tokens: whisper.cpp computes their ids from the size of the
/// vocabulary, so the tokenizer must have them at those ids.
inline std::vector<std::string> ggml_vocabulary(const nlohmann::json& tokenizer, std::int64_t size) {
  constexpr std::int64_t english_size = 51864;
  constexpr std::int64_t timestamps = 1501;
  const std::map<std::int64_t, std::string> tokens = tokens_by_id(tokenizer);
  const auto last_mark =
      std::ranges::find_if(tokens, [](const auto& each) { return each.second == "<|notimestamps|>"; });
  std::vector<std::string> added;
  for (auto next = last_mark; next != tokens.end(); ++next) {
    if (next->first - last_mark->first > timestamps || !next->second.starts_with("<|")) {
      added.push_back("'" + next->second + "'");
    }
  }
  if (!added.empty()) {
    refuse_ggml("its tokenizer has the added tokens " + list_of(added, 5));
  }
  if (size < english_size || size > english_size + 2) {
    refuse_ggml(concat("its vocab_size is ", size, ", and not 51864, 51865 or 51866"));
  }
  const std::int64_t end = size == english_size ? 50256 : 50257;
  const std::int64_t no_timestamps = size - timestamps - 1;
  const std::map<std::int64_t, std::string> fixed{{end, "<|endoftext|>"},
                                                  {end + 1, "<|startoftranscript|>"},
                                                  {end + 2, "<|en|>"},
                                                  {no_timestamps - 5, "<|translate|>"},
                                                  {no_timestamps - 4, "<|transcribe|>"},
                                                  {no_timestamps, "<|notimestamps|>"}};
  for (const auto& [id, token] : fixed) {
    if (!tokens.contains(id) || tokens.at(id) != token) {
      refuse_ggml(concat("its token ", id, " is not ", token, ", as a vocab_size of ", size, " requires"));
    }
  }
  std::vector<std::string> text;
  text.reserve(end);
  for (std::int64_t id = 0; id < end; ++id) {
    if (!tokens.contains(id)) {
      refuse_ggml(concat("its tokenizer has no token ", id));
    }
    text.push_back(bytes_of_token(tokens.at(id)));
  }
  return text;
}

}  // namespace etude::detail
