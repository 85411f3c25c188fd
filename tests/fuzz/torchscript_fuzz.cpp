#include "etude/serving/detail/torchscript.hpp"
#include "fuzz/fuzz.hpp"

namespace {

/// Weights that the seeds hold. See tests/serving/fixtures/make_torchscript.py.
etude::TunedWeights seeded_weights() {
  const at::Tensor matrix = at::arange(12, at::kFloat).square().reshape({3, 4}) - 50;
  const at::Tensor bias = at::zeros({3});
  return {{.name = "layer.weight", .before = matrix, .after = matrix + 1, .changed = true},
          {.name = "layer.bias", .before = bias, .after = bias + 1, .changed = true}};
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const etude::TunedWeights weights = seeded_weights();
  try {
    const etude::detail::InputFile file(fuzz::file_of(data, size));
    etude::detail::OutputFiles files;  // never committed, so nothing remains
    etude::detail::TorchScriptFile(file).write(weights, std::filesystem::temp_directory_path() / "etude-fuzz", files);
  } catch (const etude::InputError&) {
    return 0;
  }
  return 0;
}
