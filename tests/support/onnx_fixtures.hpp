// The weights of the models in tests/serving/fixtures/onnx.
#pragma once

#include <filesystem>
#include <string>

#include "etude/formats/weights_file.hpp"
#include "etude/serving/tuned_weights.hpp"

namespace testing {

inline std::filesystem::path onnx_fixture(const std::string& name) {
  return std::filesystem::path(ETUDE_SOURCE_DIR) / "tests/serving/fixtures/onnx" / name;
}

/// `model` is "plain" or "folded".
inline etude::TunedWeights onnx_weights(const std::string& model) {
  const etude::WeightsFile before(onnx_fixture(model + ".before.safetensors"));
  const etude::WeightsFile after(onnx_fixture(model + ".after.safetensors"));
  etude::TunedWeights weights;
  for (const auto& [name, shape] : before.shapes()) {
    weights.push_back({.name = name, .before = before.read(name), .after = after.read(name), .branches = {"model"}});
    weights.back().changed = !weights.back().before.equal(weights.back().after);
  }
  return weights;
}

}  // namespace testing
