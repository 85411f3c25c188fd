// LoRA is merged as peft and FunASR apply it. fixtures/make_lora.py has the model.
#include "etude/serving/merge.hpp"

#include "etude/formats/weights_file.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

TEST_CASE("tuned_weights merges each adapter with the factor in the export's graph") {
  const fs::path fixtures = fs::path(ETUDE_SOURCE_DIR) / "tests/serving/fixtures";
  const etude::ExportedModule start = etude::load_exported(fixtures / "lora.pt2");
  const etude::ExportedModule tuned = etude::load_exported(fixtures / "lora.pt2");
  const etude::WeightsFile truth(fixtures / "lora.safetensors");
  const torch::NoGradGuard no_grad;
  for (const auto& [name, tensor] : etude::ModuleView(tuned).parameters()) {
    if (name.find("lora_") != std::string::npos) {
      tensor.copy_(truth.read("trained." + name));
    }
  }
  std::set<std::string> changed;
  std::set<std::string> unread;
  const etude::TunedWeights weights = etude::tuned_weights(start, tuned);
  for (const etude::TunedWeight& weight : weights) {
    CAPTURE(weight.name);
    CHECK(weight.after.allclose(truth.read("merged." + weight.name), 1e-5, 1e-5));
    if (weight.changed) {
      changed.insert(weight.name);
    }
    if (weight.branches.empty()) {
      unread.insert(weight.name);
    }
  }
  CHECK(weights.size() == 14);
  CHECK(changed == std::set<std::string>{"net.table.weight", "net.conv.weight", "net.query.weight", "net.value.weight",
                                         "joined.weight", "last.weight"});
  CHECK(unread == std::set<std::string>{"net.unused.weight", "net.unused.bias"});
}

TEST_CASE("tuned_weights refuses what it cannot merge or serve") {
  const auto start = make_net();
  const auto tuned = make_net();
  const auto refusal = [&](const etude::MergeOptions& options = {}) {
    return refusal_of([&] { etude::tuned_weights(start, tuned, options); });
  };
  CHECK_THAT(refusal_of([&] { etude::tuned_weights(make_net({.batch_norm = true}), tuned); }),
             ContainsSubstring("disagree about 'norm."));
  CHECK_THAT(refusal({.training_only = {"third"}}), ContainsSubstring("third"));
  tuned->first->register_parameter("lora_A", torch::ones({2, 4}));
  tuned->first->register_parameter("lora_B", torch::ones({8, 2}));
  CHECK_THAT(refusal(), ContainsSubstring("lora_scale"));
  const etude::TunedWeights weights =
      etude::tuned_weights(start, tuned, {.training_only = {"second"}, .lora_scale = 3});
  CHECK(weights.front().after.allclose(start->first->weight + 6));
  CHECK(weights.back().branches.empty());
  tuned->second->bias.detach().fill_(kNan);
  CHECK_THAT(refusal({.lora_scale = 3}), ContainsSubstring("'second.bias' is not finite"));
  tuned->first->register_parameter("lora_magnitude_vector", torch::ones({8}));
  CHECK_THAT(refusal({.lora_scale = 3}), ContainsSubstring("lora_magnitude_vector"));
}

}  // namespace
}  // namespace testing
