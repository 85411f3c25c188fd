// The exported model in tests/exported/fixtures, and copies of it with a change.
#pragma once

#include <caffe2/serialize/inline_container.h>

#include "etude/formats/detail/zip.hpp"
#include "support/ranks.hpp"

namespace testing {

inline fs::path exported_fixture(const std::string& name = "sampler.pt2") {
  return fs::path(ETUDE_SOURCE_DIR) / "tests/exported/fixtures" / name;
}

/// The members of that file or another, to be edited and written again.
struct ExportedCopy {
  explicit ExportedCopy(const fs::path& path = exported_fixture()) {
    const etude::detail::InputFile file(path);
    const etude::detail::ZipDirectory zip(file);
    for (const std::string& name : zip.names_in("")) {
      const etude::detail::Region region = zip.find(name).value();
      if (name.ends_with(".json")) {
        parsed[name] = json::parse(file.read(region.offset, region.bytes, name));
      } else if (name.starts_with("data/") || name.starts_with("extra/")) {
        raw[name] = file.read(region.offset, region.bytes, name);
      }
    }
  }

  json& program() { return parsed.at("models/model.json"); }
  json& nodes() { return program()["graph_module"]["graph"]["nodes"]; }
  json& weights() { return parsed.at("data/weights/model_weights_config.json")["config"]; }

  /// The first node whose target has this in it.
  json& node(const std::string& part) {
    for (json& each : nodes()) {
      if (each["target"].get<std::string>().find(part) != std::string::npos) {
        return each;
      }
    }
    throw std::logic_error("no node " + part);
  }

  fs::path write() const {
    caffe2::serialize::PyTorchStreamWriter archive(dir / "model.pt2");
    std::map<std::string, std::string> all = raw;
    for (const auto& [name, value] : parsed) {
      all[name] = value.dump();
    }
    for (const auto& [name, bytes] : all) {
      archive.writeRecord(name, bytes.data(), bytes.size());
    }
    archive.writeEndOfFile();
    return dir / "model.pt2";
  }

  std::map<std::string, json> parsed;
  std::map<std::string, std::string> raw;
  TempDir dir;
};

/// A batch for an exported model.
struct FlatBatch {
  std::vector<Tensor> inputs{};
  /// What the step seeds the generator with, unless it is 0.
  std::uint64_t seed = 0;

  FlatBatch to(torch::Device device) const { return {etude::to_device(inputs, device), seed}; }
};

/// Lets the rigs train an exported model, under the name "model".
struct HoldsExported : torch::nn::Module {
  explicit HoldsExported(const etude::ExportedModule& held) : model(register_module("model", held)) {}
  explicit HoldsExported(const fs::path& path) : HoldsExported(etude::load_exported(path)) {}

  etude::StepOutput forward(const FlatBatch& batch) {
    if (batch.seed != 0) {
      etude::manual_seed(batch.seed);
    }
    if (model->metadata().is_null()) {
      return {model->forward(batch.inputs).front(), batch.inputs.front().size(0)};
    }
    return model->step(batch.inputs);
  }

  etude::ExportedModule model;
};

/// Inputs for the fixture, of these batch sizes and lengths.
inline std::vector<FlatBatch> flat_batches(const std::vector<std::pair<std::int64_t, std::int64_t>>& shapes) {
  const at::Generator generator = etude::Rng(1).generator();
  std::vector<FlatBatch> batches;
  batches.reserve(shapes.size());
  for (const auto& [size, length] : shapes) {
    batches.push_back(
        {{torch::randn({size, length, 4}, generator), torch::randint(1, length, {size}, generator, torch::kLong)}});
  }
  return batches;
}

}  // namespace testing
