// fixtures/make_ctc.py has the graphs.
#include "support/exported.hpp"
#include "support/operators.hpp"

namespace testing {
namespace {

TEST_CASE("an exported linear layer and CTC run as one wherever that gives the same result") {
  etude::ExportedModule model = etude::load_exported(exported_fixture("ctc.pt2"));
  const Tensor x = torch::randn({3, 11, 3}, etude::Rng(1).generator()).requires_grad_();
  const Tensor y = torch::tensor({{1, 1, 3, 2}, {2, 3, -1, -1}, {3, 2, 1, -1}});
  const Lengths frames{11, 4, 9};
  const Lengths tokens{4, 2, 3};
  const auto ctc = [&](const Tensor& log_probs, std::int64_t blank = 0, std::int64_t reduction = at::Reduction::Sum) {
    return torch::ctc_loss(log_probs.transpose(0, 1), y.clamp_min(0), frames, tokens, blank, reduction);
  };
  const auto check = [&](const std::string& graph, bool own_ctc, bool own_linear,
                         const std::function<Tensor(const Tensor&)>& formula) {
    CAPTURE(graph);
    const Tensor loss = [&] {
      const CalledOperators called;
      return model->run(graph, {x, y, torch::tensor(frames), torch::tensor(tokens)}).front();
    }();
    CHECK(CalledOperators::names.contains("aten::ctc_loss") == !own_ctc);
    CHECK(CalledOperators::names.contains("aten::linear") == !own_linear);
    const Tensors inputs{x, model->parameters()[0], model->parameters()[1]};
    if (loss.requires_grad()) {
      check_loss(loss, inputs, [&](const Tensors& in) { return formula(torch::linear(in[0], in[1], in[2])); }, 1e-5);
    } else {
      CHECK(loss.item<double>() == Approx(formula(torch::linear(x, inputs[1], inputs[2])).item<double>()));
    }
  };
  const auto plain = [&](const Tensor& logits) { return ctc(logits.log_softmax(2)); };
  check("model", true, true, plain);
  CHECK(
      CalledOperators::names.contains("aten::index_add_"));  // the states' gradient, which only a sum makes in forward
  check("mean", true, true, [&](const Tensor& logits) { return ctc(logits.log_softmax(2), 4, at::Reduction::Mean); });
  check("time_first", true, true, plain);
  check("shared", true, false, [&](const Tensor& logits) { return plain(logits) + logits.mean(); });
  check("unusual", true, false,
        [&](const Tensor& logits) { return ctc(logits.log_softmax(2), 0, at::Reduction::Mean); });
  check("over_time", false, false, [&](const Tensor& logits) { return ctc(logits.log_softmax(1)); });
  {
    const torch::NoGradGuard no_grad;
    check("overwritten", true, false, plain);
  }
  model->recompute({"0"});
  check("model", true, false, plain);
}

}  // namespace
}  // namespace testing
