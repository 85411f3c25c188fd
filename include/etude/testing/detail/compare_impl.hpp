// The definitions for etude/testing/compare.hpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "etude/core/module_view.hpp"
#include "etude/testing/compare.hpp"

namespace etude::testing {

ETUDE_INLINE void check_close(const NamedTensors& actual, const NamedTensors& expected, double tolerance,
                              const std::string& what) {
  using detail::concat;
  if (detail::names_of(actual) != detail::names_of(expected)) {
    throw CheckFailure(concat(what, ": there are ", detail::list_of(detail::names_of(actual)), ", instead of ",
                              detail::list_of(detail::names_of(expected))));
  }
  std::string worst;
  double largest = tolerance;
  int wrong = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const auto& [name, got] = actual[i];
    const at::Tensor& wanted = expected[i].second;
    if (got.sizes() != wanted.sizes() || got.scalar_type() != wanted.scalar_type()) {
      throw CheckFailure(concat(what, ": '", name, "' is ", got.scalar_type(), got.sizes(), ", instead of ",
                                wanted.scalar_type(), wanted.sizes()));
    }
    if (got.numel() == 0) {
      continue;
    }
    const at::Tensor a = got.detach().to(at::kCPU, at::kDouble).flatten();
    const at::Tensor b = wanted.detach().to(at::kCPU, at::kDouble).flatten();
    const at::Tensor gaps = (a - b).abs().nan_to_num(INFINITY, INFINITY).masked_fill(a == b, 0);
    const auto place = gaps.argmax().item<std::int64_t>();
    const auto gap = gaps[place].item<double>();
    wrong += gap > tolerance ? 1 : 0;
    if (gap > largest) {
      largest = gap;
      worst = concat("'", name, "' is off by ", gap, ": its element ", place, " is ", a[place].item<double>(),
                     ", instead of ", b[place].item<double>());
    }
  }
  if (wrong > 0) {
    throw CheckFailure(concat(what, ": ", worst, " (", wrong, " of ", actual.size(), " tensors are off by more than ",
                              tolerance, ")"));
  }
}

ETUDE_INLINE nlohmann::json pack_tensors(const NamedTensors& tensors) {
  nlohmann::json packed = nlohmann::json::array();
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor dense = tensor.detach().cpu().contiguous();
    const auto* bytes = static_cast<const std::uint8_t*>(dense.data_ptr());
    packed.push_back({{"name", name},
                      {"dtype", dense.scalar_type()},
                      {"shape", dense.sizes().vec()},
                      {"bytes", nlohmann::json::binary({bytes, bytes + dense.nbytes()})}});
  }
  return packed;
}

ETUDE_INLINE NamedTensors unpack_tensors(const nlohmann::json& packed) {
  NamedTensors tensors;
  for (const nlohmann::json& item : packed) {
    const at::Tensor tensor = at::empty(item.at("shape").get<detail::Shape>(), item.at("dtype").get<at::ScalarType>());
    const std::vector<std::uint8_t>& bytes = item.at("bytes").get_binary();
    detail::require_option(bytes.size() == tensor.nbytes(), "the size of a packed tensor", bytes.size(), "its shape's");
    std::ranges::copy(bytes, static_cast<std::uint8_t*>(tensor.data_ptr()));
    tensors.emplace_back(item.at("name"), tensor);
  }
  return tensors;
}

}  // namespace etude::testing
