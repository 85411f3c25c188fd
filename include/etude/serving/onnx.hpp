// Lets `convert_into` write ONNX files. Needs protozero, which is only headers.
#pragma once

#include <filesystem>
#include <protozero/exception.hpp>
#include <string>

#include "etude/formats/detail/input_file.hpp"
#include "etude/formats/detail/output_files.hpp"
#include "etude/serving/detail/onnx/conversion.hpp"
#include "etude/serving/detail/placement.hpp"
#include "etude/serving/tuned_weights.hpp"

namespace etude::detail {

/// The format has no magic number, but every writer starts with the field `ir_version`, a small number.
inline bool is_onnx(const InputFile& file) {
  const std::string start = file.read_up_to(0, 2);
  return start.size() == 2 && start[0] == '\x08' && start[1] > 0 && start[1] < 64;
}

/// Writes a copy of `served` with the trained weights, and "<output>.data" if the model has external data.
inline Placement write_onnx(const TunedWeights& weights, const InputFile& served, const std::filesystem::path& output,
                            OutputFiles& files) {
  try {
    return onnx::Conversion(served, files).write(weights, output);
  } catch (const protozero::exception&) {
    served.fail("the model is damaged or cut short: copy or save the file again");
  }
}

}  // namespace etude::detail
