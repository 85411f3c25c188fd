#include "support/losses.hpp"
#include "support/tensor_bytes.hpp"

namespace testing {
namespace {

/// The most megabytes of tensors that a loss and its backward hold at once.
double peak_mb(const std::function<Tensor()>& loss) {
  support::TensorBytes& tensors = support::TensorBytes::install();
  const auto before = tensors.held();
  tensors.take_peak();
  loss().backward();
  return static_cast<double>(tensors.take_peak() - before) / 1e6;
}

TEST_CASE("one long utterance's logits are never held whole") {
  const LossCase c(1, {6000}, {20}, 8000);
  const Tensors in{c.values(c.real_frames(), 2), c.parameter({c.classes, 2})};
  const double peak = peak_mb(
      [&] { return etude::linear_ctc_loss(in[0], in[1], {}, c.targets, c.frames, c.tokens, {.blank = c.blank}); });
  CHECK(peak > 1);
  CHECK(peak < 75);  // they are 192 MB
}

TEST_CASE("the pruned loss does not hold the lattices of a whole batch") {
  const LossCase c(1, Lengths(16, 1000), Lengths(16, 400), 5);
  const Tensors in{c.values(c.real_frames(), 2), c.values(c.real_contexts(), 2), c.parameter({c.classes, 2})};
  const etude::RnntBounds bounds{torch::arange(1002).floor_divide(2).clamp_max(396).expand({16, -1}), 5};
  CHECK(peak_mb([&] {
          return etude::pruned_rnnt_loss(in[0], in[1], {in[2]}, bounds, c.targets, c.frames, c.tokens,
                                         {.blank = c.blank});
        }) < 16);
}

}  // namespace
}  // namespace testing
