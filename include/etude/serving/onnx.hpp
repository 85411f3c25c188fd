// Lets `convert_into` write ONNX files. Needs protozero, which is only headers.
#pragma once

#include <filesystem>
#include <protozero/exception.hpp>

#include "etude/formats/detail/input_file.hpp"
#include "etude/formats/detail/output_files.hpp"
#include "etude/serving/detail/onnx/conversion.hpp"
#include "etude/serving/detail/placement.hpp"
#include "etude/serving/tuned_weights.hpp"

namespace etude::detail {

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
