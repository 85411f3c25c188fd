#include <array>
#include <cstddef>
#include <cstdint>
#include <fstream>

#include "etude/serving/onnx.hpp"
#include "etude/testing/temp_dir.hpp"
#include "support/onnx_fixtures.hpp"

namespace {

/// A folder for the input, with the data file that one seed names.
struct ServedFolder : etude::testing::TempDir {
  ServedFolder() { std::filesystem::copy(testing::onnx_fixture("external.weights"), path()); }
};

/// Whether the weights went into a copy. Any exception but an InputError is a finding.
bool converts(const etude::TunedWeights& weights, const std::filesystem::path& served,
              const std::filesystem::path& copy) {
  try {
    etude::detail::OutputFiles files;
    files.protect(served);
    etude::detail::write_onnx(weights, etude::detail::InputFile(served), copy, files);
    files.commit();
    return true;
  } catch (const etude::InputError&) {
    return false;
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const std::array models{testing::onnx_weights("plain"), testing::onnx_weights("folded")};
  static const ServedFolder folder;
  const std::filesystem::path served = folder.path() / "served.onnx";
  const std::filesystem::path copy = folder.path() / "copy.onnx";
  std::ofstream(served, std::ios::binary)
      .write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
  // Of the seeds, only those of the second model have an LSTM.
  const bool is_folded =
      std::string_view(reinterpret_cast<const char*>(data), size).find("LSTM") != std::string_view::npos;
  if (converts(models.at(is_folded ? 1 : 0), served, copy)) {
    const etude::detail::InputFile written(copy);
    const etude::detail::onnx::Model must_parse(written);
  }
  return 0;
}
