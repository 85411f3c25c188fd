// `etude-asr convert`
#include "etude/serving/convert.hpp"

#include <iostream>

#include "asr/commands.hpp"
#include "asr/exported/trained_run.hpp"
#include "etude/report/printable.hpp"
#include "etude/serving/ggml.hpp"

namespace asr {
namespace {

void print_conversion(const etude::ConversionReport& report, const std::filesystem::path& weights) {
  const auto print = [](const std::string& line) { std::cout << etude::printable(line) << '\n'; };
  for (const etude::ConvertedFile& file : report.files) {
    for (const etude::ReplacedTensor& tensor : file.replaced) {
      const std::string names = c10::Join(" + ", tensor.weights);
      print(c10::str("  ", names, names == tensor.tensor ? "" : " -> " + tensor.tensor, " (", tensor.form, ")"));
    }
    print(c10::str("wrote ", file.path.string(), " with ", file.replaced.size(), " trained tensors from ",
                   weights.string()));
  }
  if (!report.left_out.empty()) {
    print("left out, since the served model does not use them: " + c10::Join(", ", report.left_out));
  }
}

}  // namespace

int convert(const ConvertArguments& arguments) {
  const TrainedRun run(arguments);
  const etude::ExportedModule start = run.exported();
  etude::ConvertOptions options{.inputs = run.files()};
  if (arguments.into.empty()) {
    // A new file takes every weight from the run, so the run's init_param need not be at hand.
    const etude::TunedWeights weights = etude::tuned_weights(start, run.tuned());
    print_conversion(etude::save_ggml(run.tuned(), weights, arguments.output, options), run.weights());
    return 0;
  }
  for (const etude::PretrainedOptions& file : run.init_params(arguments.init_params)) {
    options.inputs.emplace_back(etude::load_pretrained(start, file).path);
  }
  const etude::TunedWeights weights = etude::tuned_weights(start, run.tuned());
  print_conversion(etude::convert_into(weights, arguments.into, arguments.output, options), run.weights());
  return 0;
}

}  // namespace asr
