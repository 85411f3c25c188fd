// The activation functions that the fused operators and the transducer's joiner know.
#pragma once

#include <cstdint>

namespace etude {

/// An activation function. A joiner takes the first two.
enum class Activation : std::uint8_t {
  tanh,      ///< the hyperbolic tangent
  relu,      ///< the rectifier
  silu,      ///< x times its sigmoid, also called swish
  gelu,      ///< the exact one, with the error function
  identity,  ///< no function
};

}  // namespace etude
