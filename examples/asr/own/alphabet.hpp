// The characters of a data set's transcripts, and what is worth a warning about them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <map>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "asr/preflight.hpp"
#include "etude/data/manifest.hpp"
#include "etude/speech/alphabet_tokenizer.hpp"
#include "etude/speech/text.hpp"
#include "etude/speech/unicode.hpp"

namespace asr {

class Alphabet {
 public:
  void add(const etude::Utterance& utterance) {
    const etude::NormalizedText normal = etude::normalize_text(utterance.target);
    for (const std::string& character : etude::split_characters(normal.text)) {
      ++counts_[character];
    }
    for (const std::string& character : etude::split_characters(utterance.target)) {
      as_written_.insert(character);
    }
    if (!normal.removed.empty()) {
      std::ostringstream text;
      text << "U+" << std::hex << std::uppercase << std::setfill('0') << std::setw(4)
           << static_cast<std::uint32_t>(normal.removed.front()) << " at " << utterance.where();
      controls_.add(text.str());
    }
  }

  /// All the counts, to keep beside an index.
  std::string saved() const {
    const std::vector<std::uint8_t> bytes =
        nlohmann::json::to_cbor({counts_, as_written_, controls_.count, controls_.shown});
    return {bytes.begin(), bytes.end()};
  }

  void add_saved(const std::string& saved) {
    const nlohmann::json parts = nlohmann::json::from_cbor(saved);
    for (const auto& [character, count] : parts.at(0).get<std::map<std::string, std::int64_t>>()) {
      counts_[character] += count;
    }
    as_written_.merge(parts.at(1).get<std::set<std::string>>());
    controls_ = {controls_.count + parts.at(2).get<std::int64_t>(),
                 controls_.count > 0 ? controls_.shown : parts.at(3).get<std::string>()};
  }

  /// The tokens of the normalised transcripts, or of the transcripts as they were written.
  etude::AlphabetTokenizer tokens(bool as_written) const {
    std::set<std::string> normal;
    for (const auto& [character, count] : counts_) {
      normal.insert(character);
    }
    return etude::AlphabetTokenizer::from(as_written ? as_written_ : normal);
  }

  bool has_two_forms() const { return tokens(/*as_written=*/true).symbols() != tokens(/*as_written=*/false).symbols(); }

  std::optional<std::string> controls_warning() const {
    if (controls_.count == 0) {
      return std::nullopt;
    }
    return "control characters or invisible marks are left out of " + std::to_string(controls_.count) +
           " of the transcripts: " + controls_.shown;
  }

  /// The characters that a model with these tokens cannot write.
  UnknownTokens unknown_to(const etude::AlphabetTokenizer& tokens) const {
    std::multimap<std::int64_t, std::string, std::greater<>> by_count;
    UnknownTokens found;
    for (const auto& [character, count] : counts_) {
      found.all += count;
      if (!tokens.has(character) && !writes_in_parts(tokens, character)) {
        found.unknown += count;
        by_count.emplace(count, character);
      }
    }
    Cases cases;
    for (const auto& [count, character] : by_count) {
      cases.add("'" + character + "' (" + std::to_string(count) + ")");
    }
    found.examples = cases.shown;
    return found;
  }

 private:
  /// Tokens of transcripts that were not normalised may have a letter's base and its accents apart.
  bool writes_in_parts(const etude::AlphabetTokenizer& tokens, const std::string& character) const {
    return !as_written_.contains(character) &&
           std::ranges::all_of(as_written_, [&](const std::string& written) { return tokens.has(written); });
  }

  std::map<std::string, std::int64_t> counts_;
  std::set<std::string> as_written_;
  Cases controls_;
};

}  // namespace asr
