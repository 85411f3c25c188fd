// Manifests for CMU's AN4 corpus.
#include <algorithm>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <span>

#include "asr/commands.hpp"
#include "etude/formats/files.hpp"
#include "etude/formats/text_file.hpp"
#include "etude/report/printable.hpp"
#include "etude/speech/audio.hpp"
#include "etude/speech/text.hpp"

namespace asr {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const fs::path& path, std::size_t line, const std::string& problem) {
  throw etude::InputError(path.string() + ":" + std::to_string(line) + ": " + problem);
}

/// From each line "<s> YES </s> (an251-fash-b)", the id and the words. The test set's lines have no tags.
std::map<std::string, std::string> read_transcripts(const fs::path& path) {
  std::map<std::string, std::string> transcripts;
  std::size_t number = 0;
  for (const std::string& line : etude::read_lines(path)) {
    ++number;
    std::vector<std::string> words = etude::split_words(line);
    if (words.empty()) {
      continue;
    }
    const std::string id = words.back();
    if (!id.starts_with('(') || !id.ends_with(')')) {
      refuse(path, number, "the line must end with its utterance's id in brackets");
    }
    words.pop_back();
    std::string text;
    for (const std::string& word : words) {
      text += word == "<s>" || word == "</s>" ? "" : word + " ";
    }
    if (!transcripts.emplace(id.substr(1, id.size() - 2), etude::collapse_spaces(text)).second) {
      refuse(path, number, id + " has a transcript already: keep one");
    }
  }
  return transcripts;
}

/// The manifest lines of one part of the corpus, in the order of their file ids.
std::vector<std::string> read_part(const fs::path& corpus, const std::string& part) {
  const fs::path transcription = corpus / "etc" / ("an4_" + part + ".transcription");
  const std::map<std::string, std::string> transcripts = read_transcripts(transcription);
  std::map<std::string, std::string> line_by_id;
  const fs::path ids = corpus / "etc" / ("an4_" + part + ".fileids");
  std::size_t number = 0;
  for (const std::string& line : etude::read_lines(ids)) {
    ++number;
    const std::string id = etude::collapse_spaces(line);
    const std::string key = fs::path(id).filename().string();
    if (id.empty()) {
      continue;
    }
    if (!transcripts.contains(key)) {
      refuse(ids, number, key + " has no transcript: add it to " + transcription.string());
    }
    const fs::path flac = corpus / "flac" / (id + ".flac");
    const fs::path audio = fs::absolute(fs::exists(flac) ? flac : corpus / "wav" / (id + ".wav")).lexically_normal();
    const nlohmann::ordered_json entry = {{"key", key},
                                          {"source", audio.string()},
                                          {"source_len", etude::read_audio(audio, 16000).size() / 160},
                                          {"target", transcripts.at(key)},
                                          {"target_len", etude::split_characters(transcripts.at(key)).size()}};
    line_by_id[id] = entry.dump() + "\n";
  }
  if (line_by_id.size() < (part == "train" ? 2U : 1U)) {
    refuse(ids, number, "too few utterances: check that this is AN4");
  }
  std::vector<std::string> lines;
  lines.reserve(line_by_id.size());
  for (const auto& [id, line] : line_by_id) {
    lines.push_back(line);
  }
  return lines;
}

void write_manifest(const fs::path& path, std::span<const std::string> lines) {
  std::string text;
  for (const std::string& line : lines) {
    text += line;
  }
  etude::save_text(path, text);
  std::cout << etude::printable(path.string()) << ": " << lines.size() << " utterances\n";
}

}  // namespace

int prepare_an4(const fs::path& source, const fs::path& out) {
  const std::vector<std::string> train = read_part(source, "train");
  const std::vector<std::string> test = read_part(source, "test");
  // AN4 has no dev set. Its first 100 training utterances are by speakers who say none of the others.
  const std::size_t dev = std::min<std::size_t>(100, (train.size() + 8) / 9);
  write_manifest(out / "train.jsonl", std::span(train).subspan(dev));
  write_manifest(out / "dev.jsonl", std::span(train).first(dev));
  write_manifest(out / "test.jsonl", test);
  return 0;
}

}  // namespace asr
