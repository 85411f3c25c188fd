// The kinds of further inputs that a description can name. A new one is a file in inputs/, and a row here.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "asr/exported/inputs/context.hpp"
#include "asr/exported/inputs/hotwords.hpp"

namespace asr {

inline etude::ExtraInputs hotword_inputs(etude::Section options, const InputContext& context) {
  return [hotwords = Hotwords::read(std::move(options), context.dataset_conf, context.model.vocab_size)](
             const etude::SpeechBatch& batch, const std::vector<etude::Utterance>& /*utterances*/, etude::Rng& rng) {
    return hotwords(batch.text, rng);
  };
}

/// Each function is given the options that the description has for those inputs.
inline const std::map<std::string, etude::ExtraInputs (*)(etude::Section, const InputContext&)> kInputKinds{
    {"hotwords", hotword_inputs},
};

/// Makes all of the model's further inputs; empty if it has none. The model and the tokenizer must outlive the result.
inline etude::ExtraInputs inputs_for(const InputContext& context) {
  std::vector<etude::ExtraInputs> makers;
  for (etude::Section& inputs : etude::description_of(context.model.module).sections("inputs")) {
    const auto name = inputs.require<std::string>("kind");
    const auto kind = kInputKinds.find(name);
    if (kind == kInputKinds.end()) {
      inputs.fail("kind",
                  "is '" + name + "', which etude-asr cannot make: use the etude-asr that came with the exporter");
    }
    makers.push_back(kind->second(inputs.section("options"), context));
  }
  if (makers.empty()) {
    return {};
  }
  return [makers = std::move(makers), model = &context.model](
             const etude::SpeechBatch& batch, const std::vector<etude::Utterance>& utterances, etude::Rng& rng) {
    const etude::SpeechBatch taken = model->widened(batch);
    std::vector<torch::Tensor> all;
    for (const etude::ExtraInputs& make : makers) {
      std::ranges::move(make(taken, utterances, rng), std::back_inserter(all));
    }
    return all;
  };
}

}  // namespace asr
