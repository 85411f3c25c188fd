// The rir_list and the noise_list of Kaldi's reverberate_data_dir.py, whose lines are command-line arguments.
#pragma once

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "etude/data/detail/forms/manifest_builder.hpp"
#include "etude/data/sound.hpp"

namespace etude::detail {

inline std::string name_of(SoundKind kind) { return kind == SoundKind::rir ? "rir" : "noise"; }

/// A line's words, with quotes and backslashes as in Python's `shlex.split`.
inline std::vector<std::string> shell_words(const std::string& line, const LineReader& reader) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = '\0';
  for (std::size_t i = 0; i < line.size(); ++i) {
    const char c = line[i];
    if (quote == '\0' && (c == ' ' || c == '\t')) {
      in_word = false;
      continue;
    }
    if (!std::exchange(in_word, true)) {
      words.emplace_back();
    }
    const char next = line[i + 1];
    if (c == '\\' && next != '\0' && (quote == '\0' || (quote == '"' && (next == '"' || next == '\\')))) {
      words.back() += line[++i];
    } else if (quote == '\0' ? c == '"' || c == '\'' : c == quote) {
      quote = quote == '\0' ? c : '\0';
    } else {
      words.back() += c;
    }
  }
  if (quote != '\0') {
    reader.fail("a quotation mark is not closed: close it, or put a backslash before it");
  }
  return words;
}

class KaldiSoundReader {
 public:
  KaldiSoundReader(LineReader& reader, SoundKind kind)
      : reader_(reader), kind_(kind), file_(std::make_shared<const std::string>(reader.name())) {}

  static bool claims(const std::string& first_line) {
    return first_line.find("--rir-id") != std::string::npos || first_line.find("--noise-id") != std::string::npos;
  }

  std::vector<Sound> read() {
    for (std::string line; reader_.next_filled(line);) {
      add(parse(line));
    }
    set_weights();
    return std::move(sounds_);
  }

 private:
  struct Line {
    std::map<std::string, std::string> options;
    std::vector<std::string> paths;
  };

  Line parse(const std::string& text) const {
    const std::vector<std::string> words = shell_words(text, reader_);
    Line line;
    for (std::size_t i = 0; i < words.size(); ++i) {
      const std::string& word = words[i];
      if (!word.starts_with("--")) {
        line.paths.push_back(word);
      } else if (const std::size_t equals = word.find('='); equals != std::string::npos) {
        line.options[word.substr(0, equals)] = word.substr(equals + 1);
      } else if (i + 1 < words.size() && !words[i + 1].starts_with("--")) {
        line.options[word] = words[++i];
      } else {
        reader_.fail(word.substr(0, 80) + " has no value: add one");
      }
    }
    return line;
  }

  void check(const Line& line) const {
    static const std::vector<std::string> rir_options{
        "--rir-id", "--room-id", "--receiver-position-id", "--source-position-id", "--rt60",
        "--drr",    "--cte",     "--probability"};
    static const std::vector<std::string> noise_options{"--noise-id", "--noise-type", "--bg-fg-type", "--room-linkage",
                                                        "--probability"};
    const std::vector<std::string>& known = kind_ == SoundKind::rir ? rir_options : noise_options;
    if (!line.options.contains(known.front())) {
      reader_.fail(concat("the line has no ", known.front(), ", so it does not belong in a ", name_of(kind_),
                          "_list: correct the line, or name the other list"));
    }
    for (const auto& [option, value] : line.options) {
      if (std::ranges::count(known, option) == 0) {
        reader_.fail(concat("'", option.substr(0, 80), "' is not a known option: ", suggest(option, known)));
      }
    }
    if (const std::string_view why = why_no_file(line.paths.empty() ? "" : line.paths.back()); !why.empty()) {
      reader_.fail(concat("the audio's path ", why));
    }
    if (line.paths.size() > 1) {
      reader_.fail("the line has several paths: keep one, in quotes if it has spaces");
    }
  }

  void add(Line line) {
    check(line);
    const std::string type = line.options.try_emplace("--bg-fg-type", "background").first->second;
    if (type != "background" && type != "foreground") {
      reader_.fail(concat("--bg-fg-type is '", type.substr(0, 80), "': write background or foreground"));
    }
    std::optional<double>& probability = probabilities_.emplace_back();
    if (const auto given = line.options.find("--probability"); given != line.options.end()) {
      probability = number_in(given->second);
      if (!probability || !is_length(*probability)) {
        reader_.fail(concat("--probability is '", given->second.substr(0, 80), "': write it like 0.25"));
      }
    }
    sounds_.push_back({.audio = {.key = line.options.at("--" + name_of(kind_) + "-id"),
                                 .source = located(line.paths.front()),
                                 .has_target = false,
                                 .file = file_,
                                 .line = reader_.number()},
                       .foreground = type == "foreground"});
  }

  /// The published lists have paths that begin with "RIRS_NOISES/", which is a folder some levels above each list.
  std::string located(const std::filesystem::path& source) const {
    if (source.is_absolute() || source.empty()) {
      return source;
    }
    for (std::filesystem::path folder = std::filesystem::absolute(*file_).parent_path(); folder.has_relative_path();
         folder = folder.parent_path()) {
      if (std::error_code code;
          folder.filename() == *source.begin() && std::filesystem::exists(folder.parent_path() / source, code)) {
        return folder.parent_path() / source;
      }
    }
    return source;
  }

  /// As in Kaldi, the lines without a probability share what the other lines leave of 1.
  void set_weights() {
    const auto sum_with = [this](double otherwise) {
      return std::transform_reduce(probabilities_.begin(), probabilities_.end(), 0.0, std::plus{},
                                   [=](const std::optional<double>& given) { return given.value_or(otherwise); });
    };
    const std::ptrdiff_t lacking = std::ranges::count(probabilities_, std::optional<double>());
    const double share = std::max(0.0, 1 - sum_with(0)) / static_cast<double>(std::max<std::ptrdiff_t>(lacking, 1));
    const double total = sum_with(share);
    if (total == 0) {
      throw InputError(*file_ + ": every --probability is 0: raise one, or remove them");
    }
    for (std::size_t i = 0; i < sounds_.size() && lacking < std::ssize(sounds_); ++i) {
      sounds_[i].weight = probabilities_[i].value_or(share) / total * static_cast<double>(sounds_.size());
    }
  }

  LineReader& reader_;
  SoundKind kind_;
  std::shared_ptr<const std::string> file_;
  std::vector<Sound> sounds_;
  std::vector<std::optional<double>> probabilities_;
};

}  // namespace etude::detail
