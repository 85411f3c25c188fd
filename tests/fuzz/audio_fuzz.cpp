#include <etude/formats/audio_header.hpp>

#include "etude/core/error.hpp"
#include "fuzz/fuzz.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    const double seconds = etude::audio_seconds(fuzz::file_of(data, size));
    if (!std::isfinite(seconds) || seconds < 0) {
      std::abort();
    }
  } catch (const etude::InputError&) {
    return 0;
  }
  return 0;
}
