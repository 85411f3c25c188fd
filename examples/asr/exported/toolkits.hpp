// The toolkits that a description can name. A new one is a file in toolkits/, and a row here.
#pragma once

#include <memory>

#include "asr/exported/toolkits/funasr.hpp"
#include "asr/exported/toolkits/funasr_llm.hpp"
#include "asr/exported/toolkits/plain.hpp"
#include "asr/exported/toolkits/transformers.hpp"

namespace asr {

template <class Kind>
std::unique_ptr<Toolkit> make_toolkit(const ExportedModel& model) {
  return std::make_unique<Kind>(model);
}

/// The model must outlive the result.
inline std::unique_ptr<Toolkit> toolkit_of(const ExportedModel& model) {
  auto* make = &make_toolkit<PlainToolkit>;
  etude::description_of(model.module)
      .choose("toolkit", make,
              {
                  {"funasr", &make_toolkit<FunAsrToolkit>},
                  {"funasr_llm", &make_toolkit<FunAsrLlmToolkit>},
                  {"transformers", &make_toolkit<TransformersToolkit>},
              });
  return make(model);
}

}  // namespace asr
