// Writes trained weights into copies of the files that a runtime serves.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "etude/formats/detail/input_file.hpp"
#include "etude/formats/detail/output_files.hpp"
#include "etude/serving/conversion_report.hpp"
#include "etude/serving/convert_options.hpp"
#include "etude/serving/detail/completeness.hpp"
#include "etude/serving/detail/torchscript.hpp"
#include "etude/serving/merge.hpp"

#ifdef ETUDE_WITH_PROTOZERO
#include "etude/serving/onnx.hpp"
#endif

namespace etude {

namespace detail {

/// The format has no magic number, but every writer starts with the field `ir_version`, a small number.
inline bool is_onnx(const std::string& start) {
  return start.size() >= 2 && start[0] == '\x08' && start[1] > 0 && start[1] < 64;
}

// The tags give the functions with ONNX symbols of their own, since a program's files may differ in the macro.
#ifdef ETUDE_WITH_PROTOZERO
[[gnu::abi_tag("onnx")]]
#endif
inline Placement write_served(const TunedWeights& weights, const InputFile& served, const std::filesystem::path& output,
                              OutputFiles& files) {
  const std::string start = served.read_up_to(0, 32);
  if (start.starts_with("PK\3\4")) {
    return TorchScriptFile(served).write(weights, output, files);
  }
  if (start.starts_with("lmgg")) {
    served.fail("it is a ggml file, and such a file is written anew: use `--to ggml`, or save_ggml");
  }
  if (start.starts_with("version https://git-lfs")) {
    served.fail("it is a Git LFS pointer, not the model: fetch that with `git lfs pull`");
  }
  if (!is_onnx(start)) {
    served.fail("it is neither an ONNX nor a TorchScript file: check the path");
  }
#ifdef ETUDE_WITH_PROTOZERO
  return write_onnx(weights, served, output, files);
#else
  throw InputError(served.name() +
                   " is an ONNX file, and this program was built without ONNX: install protozero's headers, and build "
                   "the program with ETUDE_WITH_PROTOZERO");
#endif
}

}  // namespace detail

/// Writes a copy of each file of a served model, with the weights from `tuned_weights` in place of those that training
/// started from. A file is TorchScript, or ONNX if `ETUDE_WITH_PROTOZERO` is defined, as its content tells; nothing in
/// it is run. With several files, or if it is a folder, `output` is the folder for copies of the same names. All copies
/// are written whole, or none, and no input is replaced. Throws InputError for a file that is damaged or of another
/// model, for an ambiguous match, and for a trained weight that inference reads and that no file holds.
#ifdef ETUDE_WITH_PROTOZERO
[[gnu::abi_tag("onnx")]]
#endif
inline ConversionReport convert_into(const TunedWeights& weights, const std::vector<std::filesystem::path>& served,
                                     const std::filesystem::path& output, const ConvertOptions& options = {}) {
  if (served.empty() || output.empty()) {
    throw InputError("convert_into needs a served file and an output: name both");
  }
  const at::NoGradGuard no_grad;
  detail::OutputFiles files;
  for (const auto* inputs : {&served, &options.inputs}) {
    for (const std::filesystem::path& input : *inputs) {
      files.protect(input);
    }
  }
  std::error_code code;
  const bool is_folder = served.size() > 1 || !output.has_filename() || std::filesystem::is_directory(output, code);
  if (is_folder && std::filesystem::is_regular_file(output, code)) {
    throw InputError("the output " + output.string() + " is a file: name a folder for the copies of several files");
  }
  ConversionReport report;
  detail::Completeness completeness(weights);
  for (const std::filesystem::path& path : served) {
    const std::filesystem::path copy = is_folder ? output / path.filename() : output;
    const detail::Placement placement = detail::write_served(weights, detail::InputFile(path), copy, files);
    completeness.add(path, placement);
    report.files.push_back({copy, placement.replaced});
  }
  report.left_out = completeness.left_out();
  files.commit();
  return report;
}

}  // namespace etude
