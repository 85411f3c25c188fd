// The definitions for etude/speech/cmvn.hpp.
#pragma once

#include <cmath>
#include <optional>

#include "etude/speech/cmvn.hpp"
#include "etude/speech/detail/model_file_parsing.hpp"
#include "etude/speech/text.hpp"

namespace etude {

namespace detail {

/// The vector on the line after the last line that starts with `component`.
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

}  // namespace detail

inline Cmvn parse_cmvn(const ModelFile& file) {
  Cmvn cmvn{detail::component_of(file, "<AddShift>"), detail::component_of(file, "<Rescale>")};
  if (cmvn.mean.size() != cmvn.deviation.size()) {
    throw InputError(detail::concat(file.name, " has ", cmvn.mean.size(), " shifts and ", cmvn.deviation.size(),
                                    " scales: compute the statistics again"));
  }
  for (std::size_t i = 0; i < cmvn.mean.size(); ++i) {
    cmvn.mean[i] = -cmvn.mean[i];
    cmvn.deviation[i] = 1 / cmvn.deviation[i];
  }
  return cmvn;
}

}  // namespace etude
