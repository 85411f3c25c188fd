#include "etude/formats/detail/pt_reader.hpp"
#include "fuzz/fuzz.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's entry point
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  return fuzz::read_tensors(data, size, etude::detail::PtReader::index_of);
}
