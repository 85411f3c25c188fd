#include "support/device.hpp"
#include "support/exported.hpp"
#include "support/losses.hpp"
#include "support/operators.hpp"

namespace testing {
namespace {

Tensor true_cross_entropy(const Tensor& logits, const Tensor& labels, std::int64_t reduction = at::Reduction::Sum) {
  return at::cross_entropy_loss(logits.flatten(0, -2), labels.flatten().cpu(), {}, reduction);
}

struct LabelledStates {
  explicit LabelledStates(torch::Device device = torch::kCPU) {
    etude::Rng rng(3);
    for (const Lengths& sizes : {Lengths{3, 9, 20}, {300, 20}, {300}}) {
      inputs.push_back(torch::randn(sizes, rng.generator()).to(device).requires_grad_());
    }
    labels = torch::randint(300, {3, 9}, rng.generator(), torch::kLong);
    labels = labels.masked_fill(torch::rand({3, 9}, rng.generator()) < 0.4, -100).to(device);
  }

  etude::CrossEntropy ours(const Tensor& given, std::int64_t chunk_rows = 0) const {
    return etude::linear_cross_entropy(inputs[0], inputs[1], inputs[2], given, {.chunk_rows = chunk_rows});
  }

  Tensors inputs;
  Tensor labels;
};

TEST_CASE("the chunked cross entropy, its gradient and its predictions are PyTorch's", "[device][simulated]") {
  const LabelledStates c(each_device());
  const etude::CrossEntropy found = c.ours(c.labels, GENERATE(0, 1, 5));
  check_loss(found.loss, c.inputs,
             [&](const Tensors& x) { return true_cross_entropy(torch::linear(x[0], x[1], x[2]), c.labels); });
  const Tensor best = torch::linear(c.inputs[0], c.inputs[1], c.inputs[2]).argmax(2);
  CHECK(found.predictions.equal(best.masked_fill(c.labels < 0, -1)));
  CHECK(c.ours(torch::full_like(c.labels, -100)).loss.item<double>() == 0);

  const Tensor frozen = c.inputs[1].detach();
  check_loss(etude::linear_cross_entropy(c.inputs[0], frozen, {}, c.labels).loss, {c.inputs[0]}, [&](const Tensors& x) {
    return true_cross_entropy(torch::linear(x[0], frozen.cpu().to(torch::kDouble)), c.labels);
  });
}

TEST_CASE("the chunked cross entropy follows autocast, and refuses what does not fit") {
  const LabelledStates c;
  const torch::ScalarType dtype = GENERATE(torch::kBFloat16, torch::kHalf);
  const Tensor loss = [&] {
    const etude::Autocast autocast(torch::kCPU, dtype);
    return c.ours(c.labels, 5).loss;
  }();
  check_loss(
      loss, c.inputs, [&](const Tensors& x) { return true_cross_entropy(torch::linear(x[0], x[1], x[2]), c.labels); },
      0.05);
  CHECK_THAT(refusal_of([&] { c.ours(c.labels.clamp_min(-1)); }), ContainsSubstring("the label -1"));
  CHECK_THAT(refusal_of([&] { c.ours(c.labels.t()); }), ContainsSubstring("labels has the shape [9, 3]"));
}

TEST_CASE("the chunked cross entropy never waits for a GPU", "[device][simulated]") {
  const LabelledStates c(gpu());
  Tensor bad;
  {
    const WaitCheck waits(c.labels.device());
    waits.forbid(true);
    c.ours(c.labels, 5).loss.backward();
    bad = c.ours(c.labels.clamp_min(-1)).loss;
    CHECK(WaitCheck::found.empty());
  }
  CHECK(bad.isnan().item<bool>());
}

// fixtures/make_cross_entropy.py has the graphs.
TEST_CASE("an exported linear layer and cross entropy run as one wherever that gives the same result") {
  etude::ExportedModule model = etude::load_exported(exported_fixture("cross_entropy.pt2"));
  const Tensor x = torch::randn({11, 3}, etude::Rng(1).generator()).requires_grad_();
  const Tensors inputs{x, model->parameters()[0], model->parameters()[1]};
  const Tensor best = torch::linear(x, inputs[1], inputs[2]).argmax(1);
  const Tensor y = torch::cat({best.slice(0, 0, 4), (best.slice(0, 4, 9) + 1) % 5, torch::tensor({-100, -100})});
  const auto check = [&](const std::string& graph, bool fused, std::int64_t reduction) {
    CAPTURE(graph);
    Tensors outputs = [&] {
      const CalledOperators called;
      return model->run(graph, {x, y});
    }();
    CHECK(CalledOperators::names.contains("aten::linear") == !fused);
    check_loss(outputs[0], inputs,
               [&](const Tensors& in) { return true_cross_entropy(torch::linear(in[0], in[1], in[2]), y, reduction); });
    return outputs;
  };
  check("model", true, at::Reduction::Sum);
  CHECK(check("scored", true, at::Reduction::Mean).at(1).item<std::int64_t>() == 4);
  CHECK(check("scored_first", true, at::Reduction::Mean).at(1).item<std::int64_t>() == 4);
  CHECK(check("predicted", false, at::Reduction::Mean).at(1).equal(best));
}

}  // namespace
}  // namespace testing
