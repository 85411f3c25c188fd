// A conversion only reads the weights. A call of `data_ptr` would copy a shared weight under the threads that serve it.
#include <torch/script.h>

#include "etude/serving/convert.hpp"
#include "support/onnx_fixtures.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

void check_conversion_only_reads(etude::TunedWeights weights, const fs::path& served) {
  std::vector<std::tuple<std::string, Tensor, Tensor>> shared;
  for (etude::TunedWeight& weight : weights) {
    for (Tensor* tensor : {&weight.before, &weight.after}) {
      const Tensor owner = tensor->clone();
      *tensor = at::_lazy_clone(owner);
      shared.emplace_back(weight.name, owner, *tensor);
    }
  }
  const TempDir dir;
  etude::convert_into(weights, {served}, dir / "out");
  std::set<std::string> copied;
  for (const auto& [name, owner, tensor] : shared) {
    if (owner.const_data_ptr() != tensor.const_data_ptr()) {
      copied.insert(name);
    }
  }
  CAPTURE(served);
  CHECK(copied.empty());
}

TEST_CASE("a conversion leaves copy-on-write weights shared") {
  const fs::path fixtures = fs::path(ETUDE_SOURCE_DIR) / "tests/serving/fixtures";
  const torch::jit::Module script = torch::jit::load(fixtures / "scripted.torchscript");
  etude::TunedWeights weights = etude::tuned_weights(script, script);
  for (etude::TunedWeight& weight : weights) {
    weight.changed = weight.after.is_floating_point();
    weight.after = weight.changed ? weight.after * 1.5 : weight.after;
  }
  for (const std::string kind : {"scripted", "frozen", "quantized"}) {
    check_conversion_only_reads(weights, fixtures / (kind + ".torchscript"));
  }
#ifdef ETUDE_WITH_PROTOZERO
  for (const std::string kind : {"plain", "half", "int8_channels", "uint8", "folded", "folded_dynamo", "folded_int8"}) {
    check_conversion_only_reads(onnx_weights(kind.starts_with("folded") ? "folded" : "plain"),
                                onnx_fixture(kind + ".onnx"));
  }
#endif
}

TEST_CASE("merging the adapters of a lazy copy leaves the frozen weights shared") {
  const etude::ExportedModule served =
      etude::load_exported(fs::path(ETUDE_SOURCE_DIR) / "tests/serving/fixtures/lora.pt2");
  const etude::ExportedModule copy = served->lazy_clone();
  for (const Tensor& weight : copy->parameters()) {
    if (weight.requires_grad()) {
      weight.detach().add_(1);
    }
  }
  CHECK(std::ranges::any_of(etude::tuned_weights(served, copy), &etude::TunedWeight::changed));
  const auto theirs = served->named_parameters();
  for (const auto& weight : copy->named_parameters()) {
    CAPTURE(weight.key());
    CHECK((weight->const_data_ptr() == theirs[weight.key()].const_data_ptr()) == !weight->requires_grad());
  }
}

}  // namespace
}  // namespace testing
