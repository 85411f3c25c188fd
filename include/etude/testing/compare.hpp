// Compares tensors by name, and says which differs and by how much.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "etude/core/error.hpp"
#include "etude/core/state.hpp"

namespace etude::testing {

/// The exception of a failed check. Any test framework reports it with its message.
class CheckFailure : public Error {
 public:
  using Error::Error;
};

/// Throws a CheckFailure unless both lists have the same names, types and shapes, and no element is further off than
/// `tolerance`. A tolerance of 0 asks for equal values. NaN equals nothing. `what` begins the message.
void check_close(const NamedTensors& actual, const NamedTensors& expected, double tolerance,
                 const std::string& what = "the tensors differ");

/// Tensors as a value that a rank can return from `run_on_ranks`, with all their bits; and the way back.
nlohmann::json pack_tensors(const NamedTensors& tensors);
NamedTensors unpack_tensors(const nlohmann::json& packed);

}  // namespace etude::testing

#ifndef ETUDE_COMPILED
#include "etude/testing/detail/compare_impl.hpp"
#endif
