// The guards of a file from plain `torch.export.save`, against what `torch.export.load` does with the same inputs.
#include "support/exported.hpp"

namespace testing {
namespace {

std::vector<Tensor> ones_of_sizes(const json& sizes) {
  std::vector<Tensor> inputs;
  for (const json& size : sizes) {
    inputs.push_back(torch::ones({size.get<std::int64_t>()}));
  }
  return inputs;
}

/// The refusal of the sizes 12, 7 and 9 by a file with this guard alone, or the refusal of that file.
std::string refusal_under_guard(const std::string& guard) {
  ExportedCopy copy(exported_fixture("guards.pt2"));
  copy.program()["guards_code"] = {guard};
  return refusal_of([&] { etude::load_exported(copy.write())->forward(ones_of_sizes({12, 7, 9})); });
}

TEST_CASE("a plain exported file takes the sizes that torch.export.load takes, and refuses the others") {
  const ExportedCopy copy(exported_fixture("guards.pt2"));
  etude::ExportedModule model = etude::load_exported(exported_fixture("guards.pt2"));
  int taken = 0;
  for (const json& truth : copy.parsed.at("extra/truth.json")) {
    INFO(truth);
    const std::vector<Tensor> inputs = ones_of_sizes(truth["sizes"]);
    if (truth["output"].is_null()) {
      CHECK(refusal_of([&] { model->forward(inputs); }) != "(no error)");
    } else {
      CHECK(model->forward(inputs)[0].item<double>() == truth["output"].get<double>());
      ++taken;
    }
  }
  CHECK(taken > 10);
  CHECK_THAT(refusal_of([&] { model->forward(ones_of_sizes({8, 7, 9})); }),
             ContainsSubstring("% 8) != 0") && ContainsSubstring("[8], [7], [9]"));
}

TEST_CASE("an exported file's guards have Python's precedence and rounding") {
  // Python finds each of these true.
  for (const std::string guard :
       {"L['x'].size()[0] - 3 - 2 == L['more']['parts'][0].size()[0]", "2 + 3*4 == 14", "-2**2 == -4", "2**3**2 == 512",
        "2**-1 == 0.5", "(-7) // 2 == -4 and (-7) % 4 == 1", "1 == 1 or 1 == 2 and 1 == 3", "not (1 == 2) and True",
        "max(1, 9, 3) == L['flat_args'][3].size()[0]", "math.trunc(7 / 2) == 3", "round(2.5) == 2", "1e+2 < math.inf",
        "(1 if L['last'].stride()[0] == 2 else 5) == 5", "6 & 3 | 8 == 10", "L['options']['last'].size()[0] == 9",
        "torch.sym_min(3, 1 << 4) == 3"}) {
    INFO(guard);
    CHECK(refusal_under_guard(guard) == "(no error)");
    CHECK_THAT(refusal_under_guard("not (" + guard + ")"), ContainsSubstring("holds only where"));
  }
  CHECK_THAT(refusal_under_guard("1 // 0 == 0"), ContainsSubstring("holds only where"));
}

TEST_CASE("an exported file is refused if a guard is not arithmetic on its inputs' sizes") {
  for (const std::string& guard :
       std::vector<std::string>{"print('a') is None", "L['other'].size()[0] > 1", "1 < 2 < 3", "(1 == 1", "",
                                "L['x'].sum() > 0", std::string(10000, '('), std::string(10000, '-')}) {
    CHECK_THAT(refusal_under_guard(guard),
               ContainsSubstring("which etude cannot check") && ContainsSubstring("model.pt2"));
  }
}

TEST_CASE("a size of 1 is refused where a plain exported file's range starts at 2, unless it is allowed") {
  const std::vector<Tensor> inputs = ones_of_sizes({12, 1, 9});
  CHECK_THAT(refusal_of([&] { etude::load_exported(exported_fixture("guards.pt2"))->forward(inputs); }),
             ContainsSubstring("allows 2 or more") && ContainsSubstring("allow_size_one"));
  CHECK(etude::load_exported(exported_fixture("guards.pt2"), {.allow_size_one = true})
            ->forward(inputs)[0]
            .item<double>() == 44);
}

}  // namespace
}  // namespace testing
