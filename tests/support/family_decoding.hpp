// Decodes with an exported family, against the tokens that python/tests/toolkit_searches.py has from its toolkit.
#pragma once

#include "etude/kernels/kernel_policy.hpp"
#include "etude/speech/exported_decoder.hpp"
#include "support/ranks.hpp"

namespace testing {

/// What python/tests/references.py has written for a family with a decoder.
struct DecodedFamily {
  explicit DecodedFamily(const std::string& stem)
      : truth(stem + ".decoded.safetensors"), model(etude::load_exported(stem + ".pt2")) {
    for (const auto& [name, tensor] : etude::ModuleView(model).state_dict()) {
      tensor.detach().copy_(truth.read("weights." + name));
    }
    const Tensor speech = truth.read("speech");
    const Tensor lengths = truth.read("speech_lengths");
    const etude::ExportedDecoder decoder(model);
    for (std::int64_t i = 0; i < speech.size(0); ++i) {
      const std::int64_t frames = std::max(lengths[i].item<std::int64_t>(), decoder.frames().low);  // Whisper takes all
      inputs.push_back({speech[i].slice(0, 0, frames), decoder.prefix()});
    }
  }

  std::vector<etude::TokenIds> expected(const std::string& search) const {
    std::vector<etude::TokenIds> rows;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Tensor ids = truth.read(c10::str(search, ".", i));
      rows.emplace_back(ids.const_data_ptr<std::int64_t>(), ids.const_data_ptr<std::int64_t>() + ids.numel());
    }
    return rows;
  }

  /// The options of each search that the toolkit has made, by its name.
  std::map<std::string, etude::DecodingOptions> searches() const {
    if (truth.shapes().contains("beam_ctc.0")) {
      return {{"greedy", {}},
              {"greedy_ctc", {.beam_size = 1}},
              {"beam", {.beam_size = 3, .ctc_weight = 0}},
              {"beam_ctc", {.beam_size = 3, .ctc_weight = 0.5}}};
    }
    if (truth.shapes().contains("beam.0")) {
      return {{"greedy", {}}, {"beam", {.beam_size = 3}}};
    }
    return {{"greedy", {}}};
  }

  /// The toolkit has decoded each utterance alone.
  void check_searches() const {
    for (const auto& [name, options] : searches()) {
      INFO(name);
      const etude::ExportedDecoder decoder(model, options);
      CHECK(decoder(inputs) == expected(name));
      const c10::InferenceMode inference;
      const etude::KernelScope kernels;
      CHECK(decoder(inputs) == expected(name));
    }
  }

  etude::WeightsFile truth;
  etude::ExportedModule model;
  std::vector<etude::DecoderInput> inputs;
};

}  // namespace testing
