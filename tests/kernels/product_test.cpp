// The matrix product that the kernels and the losses share.
#include "support/operators.hpp"

namespace testing {
namespace {

TEST_CASE("the product is ATen's for any size, layout and dtype, with the same bits on any number of threads",
          "[rows]") {
  const EachProduct products;
  Draws draws(1);
  for (int turn = 0; turn < 120; ++turn) {
    std::array<std::int64_t, 3> sizes{};
    std::ranges::generate(sizes, [&] { return draws.one_of({1, 6, 7, 25, 64, 97, 211}); });
    sizes.at(turn % 3) = turn % 4 == 0 ? draws.one_of({1030, 2400}) : sizes.at(turn % 3);  // several slabs or blocks
    const at::ScalarType dtype = draws.one_of({at::kFloat, at::kBFloat16});
    const auto operand = [&](Lengths shape) {
      shape.insert(shape.begin(), turn % 5 == 0 ? 1 : 0, 3);
      return draws.values(shape, dtype).to(draws.flag() ? dtype : at::kFloat);
    };
    const Tensor a = operand({sizes[0], sizes[2]});
    const Tensor b = operand({sizes[2], sizes[1]});
    const Tensor before = operand({sizes[0], sizes[1]}).contiguous();
    const bool accumulates = a.dim() == 2 && draws.flag();
    const Tensor bias = a.dim() == 2 && !accumulates ? draws.maybe({sizes[1]}, dtype) : Tensor();
    const auto product = [&](int count) {
      const Threads threads(count);
      Tensor result = accumulates ? before.clone() : torch::full_like(before, kNan);
      etude::detail::kernels::multiply(result, a, b, {dtype, accumulates, bias});
      return result;
    };
    CAPTURE(turn, a.sizes(), b.sizes(), dtype);
    Tensor truth = a.to(torch::kDouble).matmul(b.to(torch::kDouble));
    truth = accumulates ? truth + before : truth;
    const bool rounds = dtype == at::kBFloat16 && (!products.tiles || before.scalar_type() == dtype);
    CHECK(relative_error(bias.defined() ? truth + bias : truth, product(1), 1) < (rounds ? 1e-2 : 2e-6));
    if (products.tiles) {
      CHECK(product(3).equal(product(1)));
      CHECK(product(4).equal(product(1)));
    }
  }
}

TEST_CASE("a product in fp32 keeps the digits that bf16 lacks, and one in bf16 rounds as ATen does") {
  const EachProduct products;
  const Tensor x = Draws(1).values({40, 40});
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    CHECK(etude::detail::kernels::product(x, torch::eye(40), at::kFloat, {dtype}).equal(x.to(dtype).to(at::kFloat)));
  }
}

TEST_CASE("a processor without 16-bit instructions multiplies rounded operands in fp32") {
  const at::ScalarType dtype = GENERATE(at::kBFloat16, at::kHalf);
  const Tensor x = Draws(1).values({40, 40}).to(dtype).to(at::kFloat);
  const Tensor product = torch::empty({40, 40});
  etude::detail::kernels::multiply_with_aten(product, x, x, {dtype});
  // A product that ran in 16 bits has its result rounded to them.
  CHECK(product.equal(product.to(dtype).to(at::kFloat)) != etude::detail::kernels::lacks_instructions_for(dtype));
}

}  // namespace
}  // namespace testing
