#include <array>
#include <fstream>

#include "etude/data/corpus_sampler.hpp"
#include "etude/data/detail/forms/brace_pattern.hpp"
#include "etude/data/detail/index/index_file.hpp"
#include "etude/data/features.hpp"
#include "etude/data/shards.hpp"
#include "etude/speech/audio.hpp"
#include "etude/testing/temp_dir.hpp"
#include "fuzz/fuzz.hpp"

namespace {

/// Reads what lies in the corpus's own folder, and no other file that the input names.
void read_utterances(const etude::Corpus& corpus, const std::filesystem::path& folder, std::size_t size) {
  corpus.for_each([&](const etude::Utterance& utterance) {
    if (!utterance.extras().is_object() || utterance.source_len < 1) {
      std::abort();
    }
    try {
      if (utterance.audio_path().parent_path() != folder) {
        return;
      }
      if (utterance.kind == etude::SourceKind::audio) {
        etude::count_samples(utterance, 16000);
      } else if (etude::read_features(utterance).numel() > 2 * static_cast<std::int64_t>(size)) {
        std::abort();
      }
    } catch (const etude::InputError&) {
      return;
    }
  });
}

}  // namespace

// The first byte chooses a form. "@@@" parts the rest into that form's text file and its binary file.
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static constexpr std::array<std::array<const char*, 2>, 8> forms{{{"unused", "a.tar"},
                                                                    {"tarred_audio_manifest.json", "audio_0.tar"},
                                                                    {"cuts.0.jsonl", "recording.0.tar"},
                                                                    {"cuts.0.jsonl", "features.0.tar"},
                                                                    {"feats.scp", "a.ark"},
                                                                    {"cuts.jsonl", "a.npy"},
                                                                    {"pattern", "unused"},
                                                                    {"index", "a.index"}}};
  const std::string input(data, data + size);
  const std::size_t mark = input.find("@@@", 1);
  if (mark == std::string::npos) {
    return -1;
  }
  const auto& [text_name, binary_name] = forms.at(data[0] % forms.size());
  const std::string text = input.substr(1, mark - 1);
  // A slash or a list of manifests would send the reader to files outside the folder.
  if (text.find_first_of("/\\") != std::string::npos ||
      (std::string_view(text_name).find(".json") != std::string::npos && !text.starts_with("{\""))) {
    return -1;
  }
  const etude::testing::TempDir dir;
  const std::filesystem::path folder = dir / "corpus";
  std::filesystem::create_directory(folder);
  std::ofstream(folder / text_name, std::ios::binary) << text;
  std::ofstream(folder / binary_name, std::ios::binary) << input.substr(mark + 3);
  try {
    if (std::string_view(text_name) == "pattern") {
      etude::detail::expand_pattern(text.substr(0, 24));
    } else if (std::string_view(text_name) == "index") {
      const etude::detail::IndexFile index(folder / binary_name);
      index.read(0, index.table().size(), [](std::size_t, const etude::Utterance&) {});
    } else {
      const etude::Corpus corpus(std::string_view(text_name) == "cuts.jsonl" ? folder / text_name : folder,
                                 {.require_target = false, .num_workers = 0, .list_tar = etude::list_tar});
      read_utterances(corpus, folder, size);
      etude::CorpusSampler(corpus, {}).plan();
    }
  } catch (const etude::InputError&) {
    return 0;
  }
  return 0;
}
