#include <etude/data/read_manifest.hpp>

#include "etude/testing/temp_dir.hpp"
#include "fuzz/fuzz.hpp"

// Form feeds part the input into a manifest, a wav.scp, a text, a segments and an utt2dur.
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const etude::testing::TempDir dir;
  std::vector<std::string> parts = etude::detail::split(std::string(data, data + size), '\f');
  const std::array names{"manifest", "wav.scp", "text", "segments", "utt2dur"};
  for (std::size_t i = 0; i < names.size(); ++i) {
    std::filesystem::remove(dir.path() / names[i]);
    if (i < parts.size()) {
      std::ofstream(dir.path() / names[i], std::ios::binary) << parts[i];
    }
  }
  // A list of manifests would send the reader to whatever files the input names.
  const std::string_view first = etude::detail::trimmed(parts[0]);
  const bool json = first.starts_with('{') || first.starts_with('[');
  try {
    const etude::Manifest manifest =
        etude::read_manifest(json ? dir.path() / "manifest" : dir.path(), {.seconds_of = nullptr});
    for (const etude::Utterance& utterance : manifest.utterances) {
      if (!utterance.extras().is_object() || utterance.source_len < 0 || !(utterance.start >= 0)) {
        std::abort();
      }
    }
  } catch (const etude::InputError&) {
    return 0;
  }
  return 0;
}
