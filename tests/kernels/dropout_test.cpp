// Dropout's masks are as good as random ones. The seeds are fixed, and each limit is 5 deviations.
#include "support/operators.hpp"

namespace testing {
namespace {

constexpr std::int64_t kMaskSize = 1 << 20;

/// 1 where an element is kept.
Tensor next_mask(double p, std::int64_t size = kMaskSize) {
  return etude::fused::dropout(torch::ones({size}), p).ne(0).to(torch::kDouble);
}

/// The correlation of two masks, in deviations of that of independent ones.
double dependence(const Tensor& a, const Tensor& b, double p) {
  return std::abs(((a - (1 - p)) * (b - (1 - p))).mean().item<double>()) / (p * (1 - p)) *
         std::sqrt(static_cast<double>(a.numel()));
}

TEST_CASE("dropout drops its share in every row and column, and scales the rest", "[rows]") {
  torch::manual_seed(1);
  for (const double p : {0.001, 0.1, 0.5, 0.9}) {
    CAPTURE(p);
    const Tensor values = etude::fused::dropout(torch::ones({1024, 1024}), p);
    CHECK(values.max().item<double>() == Approx(1 / (1 - p)));
    const Tensor centred = (values.ne(0).to(torch::kDouble) - (1 - p)) / std::sqrt(p * (1 - p));
    CHECK(std::abs(centred.sum().item<double>()) < 5 * 1024);
    for (const int dim : {0, 1}) {  // a chi-squared test, which counts that are too even fail too
      const auto chi = centred.sum(dim).square().sum().item<double>() / 1024;
      CHECK(std::abs(chi - 1024) < 5 * std::sqrt(1024 * (2 + (1 / (1024 * p * (1 - p))))));
    }
  }
}

TEST_CASE("a mask's elements are independent of each other") {
  torch::manual_seed(2);
  for (const double p : {0.1, 0.5}) {
    const Tensor mask = next_mask(p);
    for (const std::int64_t lag : {1, 2, 3, 4, 7, 8, 15, 16, 32, 64, 124, 256, 512, 2048, 4096, 65536, 1 << 19}) {
      CAPTURE(p, lag);
      CHECK(dependence(mask.slice(0, lag), mask.slice(0, 0, -lag), p) < 5);
    }
  }
  for (const std::int64_t gap : {1, 16, 256}) {  // all 256 patterns of eight elements are as frequent
    const Tensor bytes = (next_mask(0.5).view({-1, 8, gap}) * torch::arange(8).exp2().unsqueeze(1)).sum(1);
    const double expected = kMaskSize / 8.0 / 256;
    const auto chi =
        (bytes.flatten().to(torch::kLong).bincount({}, 256) - expected).square().sum().item<double>() / expected;
    CHECK(std::abs(chi - 255) < 5 * std::sqrt(2 * 255));
  }
}

TEST_CASE("the masks of other calls and other batches are independent") {
  Tensors masks;
  for (const std::uint64_t seed : {1, 2, 3}) {
    torch::manual_seed(seed);
    for (int call = 0; call < 4; ++call) {
      masks.push_back(next_mask(0.1, kMaskSize / 4));
    }
  }
  for (std::size_t i = 0; i < masks.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      CHECK(dependence(masks[i], masks[j], 0.1) < 5);
      CHECK(dependence(masks[i], masks[j].roll(1), 0.1) < 5);
    }
  }
  Tensors small;  // each element of a small tensor is dropped as often, over many calls
  for (int call = 0; call < 4000; ++call) {
    small.push_back(next_mask(0.1, 8));
  }
  CHECK((torch::stack(small).mean(0) - 0.9).abs().max().item<double>() < 5 * std::sqrt(0.09 / 4000));
}

TEST_CASE("a mask follows from the seed alone, and is not stored", "[rows]") {
  const auto masked = [](int count, at::ScalarType dtype) {
    const Threads threads(count);
    torch::manual_seed(5);
    return etude::fused::dropout(torch::ones({300, 701}, dtype), 0.5).ne(0);
  };
  const Tensor defined = masked(1, at::kDouble);
  CHECK(masked(1, at::kFloat).equal(defined));
  CHECK(masked(3, at::kBFloat16).equal(defined));

  const Tensor leaf = torch::ones({50}).requires_grad_();
  Tensor x = leaf * 1;
  const c10::weak_intrusive_ptr<c10::StorageImpl> memory = x.storage().getWeakStorageImpl();
  const Tensor y = etude::fused::dropout(std::exchange(x, {}), 0.5);
  CHECK(memory.expired());
  CHECK(torch::autograd::grad({y.sum()}, {leaf})[0].equal(y));
}

}  // namespace
}  // namespace testing
