#include "etude/formats/detail/safetensors.hpp"
#include "fuzz/fuzz.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return fuzz::read_tensors(data, size,
                            [](const auto& file) { return etude::detail::read_safetensors_header(file).tensors; });
}
