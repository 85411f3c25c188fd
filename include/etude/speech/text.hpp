// Transcripts as words and characters, and error rates over them.
#pragma once

#include <c10/util/StringUtil.h>

#include <cstddef>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "etude/core/detail/utf8.hpp"
#include "etude/core/edit_distance.hpp"
#include "etude/core/step_output.hpp"
#include "etude/speech/detail/text_distance.hpp"
#include "etude/speech/detail/unspaced_scripts.hpp"

namespace etude {

/// The parts between ASCII white space.
inline std::vector<std::string> split_words(const std::string& text) {
  std::vector<std::string> words;
  std::istringstream in(text);
  for (std::string word; in >> word;) {
    words.push_back(word);
  }
  return words;
}

/// The words, with one space between each two.
inline std::string collapse_spaces(const std::string& text) { return c10::Join(" ", split_words(text)); }

/// The UTF-8 characters of `collapse_spaces(text)`, spaces included.
inline std::vector<std::string> split_characters(const std::string& text) {
  std::vector<std::string> characters;
  const std::string collapsed = collapse_spaces(text);
  for (std::string_view rest = collapsed; !rest.empty();) {
    characters.emplace_back(detail::take_character(rest).bytes);
  }
  return characters;
}

/// The words that WER counts: those of `split_words`, but in a script that is written without spaces, such as Chinese,
/// Japanese or Thai, each character is a word.
inline std::vector<std::string> scored_words(const std::string& text) {
  std::vector<std::string> words;
  for (const std::string& part : split_words(text)) {
    bool continues = false;
    for (std::string_view rest = part; !rest.empty();) {
      const std::string_view character = detail::take_character(rest).bytes;
      const bool alone = detail::is_unspaced(character);
      if (alone || !continues) {
        words.emplace_back();
      }
      words.back() += character;
      continues = !alone;
    }
  }
  std::erase(words, "\u3000");  // the ideographic space
  return words;
}

/// The characters that CER counts. A space counts only between two words of scripts that are written with spaces.
inline std::vector<std::string> scored_characters(const std::string& text) {
  std::string joined;
  bool needs_space = false;
  for (const std::string& word : scored_words(text)) {
    const bool spaced = !detail::is_unspaced(word);
    joined += (spaced && needs_space ? " " : "") + word;
    needs_space = spaced;
  }
  return split_characters(joined);
}

/// Edit distances, and the lengths of the references that the error rates divide by.
struct ErrorCounts {
  /// The edit distance in characters.
  std::size_t character_errors = 0;
  /// The references' characters.
  std::size_t characters = 0;
  /// The edit distance in words.
  std::size_t word_errors = 0;
  /// The references' words.
  std::size_t words = 0;

  /// Counts one utterance.
  void add(const std::string& reference, const std::string& hypothesis) {
    const std::vector<std::string> true_characters = scored_characters(reference);
    const std::vector<std::string> true_words = scored_words(reference);
    character_errors += detail::text_distance(true_characters, scored_characters(hypothesis));
    characters += true_characters.size();
    word_errors += detail::text_distance(true_words, scored_words(hypothesis));
    words += true_words.size();
  }

  /// Adds the stats `cer` and `wer` to a validation step's output, in percent.
  void report_to(StepOutput& output) const {
    output.stats["cer"] = Ratio{100 * character_errors, characters};
    output.stats["wer"] = Ratio{100 * word_errors, words};
  }

  /// The character error rate, in percent.
  double cer() const { return 100 * static_cast<double>(character_errors) / static_cast<double>(characters); }
  /// The word error rate, in percent.
  double wer() const { return 100 * static_cast<double>(word_errors) / static_cast<double>(words); }
};

}  // namespace etude
