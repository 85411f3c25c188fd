// Parses a ModelFile as lines, as JSON or as settings.
#pragma once

#include <cmath>
#include <optional>
#include <string_view>
#include <vector>

#include "etude/config/section.hpp"
#include "etude/formats/detail/strict_json.hpp"
#include "etude/formats/text_file.hpp"
#include "etude/speech/model_file.hpp"
#include "etude/speech/text.hpp"

namespace etude::detail {

/// `line` counts from 0.
[[noreturn]] inline void refuse_line(const ModelFile& file, std::size_t line, const std::string& problem) {
  throw InputError(concat(file.name, ":", line + 1, ": ", problem));
}

/// The lines as Python reads them: without their ends, which may be LF, CRLF or CR.
inline std::vector<std::string> lines_of(const ModelFile& file) {
  std::vector<std::string> lines;
  for (std::string_view rest = file.bytes; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
    if (!is_utf8_text(line)) {
      refuse_line(file, lines.size(), "it is not UTF-8 text: convert it, as with `iconv -f ENCODING -t UTF-8`");
    }
    // Python would take the mark for a part of the first word, so the model would not work there as it does here.
    if (lines.empty() && line.starts_with("\xef\xbb\xbf")) {
      refuse_line(file, 0, "it starts with a byte-order mark, which FunASR misreads: save it as UTF-8 without one");
    }
    lines.emplace_back(line);
    rest.remove_prefix(line.size());
    rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<std::size_t>(1, rest.size()));
  }
  return lines;
}

/// For a Kaldi network in text form: the vector on the line after the last line that starts with `component`.
inline std::vector<float> component_of(const ModelFile& file, const std::string& component) {
  const std::vector<std::string> lines = lines_of(file);
  std::vector<float> values;
  for (std::size_t i = 1; i < lines.size(); ++i) {
    if (!trimmed(lines[i - 1]).starts_with(component)) {
      continue;
    }
    const std::vector<std::string> words = split_words(lines[i]);
    if (words.size() < 5 || words[0] != "<LearnRateCoef>" || words[2] != "[" || words.back() != "]") {
      refuse_line(file, i, "the line after " + component + " must be `<LearnRateCoef> 0 [ numbers ]`");
    }
    values.clear();
    for (auto word = words.begin() + 3; word + 1 != words.end(); ++word) {
      const std::optional<double> number = number_in(*word);
      if (!number || !(std::abs(*number) < 1e30)) {
        refuse_line(file, i, "'" + *word + "' is not a finite number: compute the statistics again");
      }
      values.push_back(static_cast<float>(*number));
    }
  }
  if (values.empty()) {
    throw InputError(file.name + " has no " + component + ": name the am.mvn that FunASR's compute_audio_cmvn writes");
  }
  return values;
}

inline nlohmann::json json_of(const ModelFile& file) {
  try {
    return StrictJson::parse(file.bytes);
  } catch (const InputError& error) {
    throw InputError(file.name + " is not valid JSON: " + std::string(trimmed(error.what())));
  }
}

/// A JSON object whose faults are reported with the file's name and the key.
inline Section settings_of(const ModelFile& file) {
  return Section({.values = json_of(file), .origins = {{"", file.name}}});
}

}  // namespace etude::detail
