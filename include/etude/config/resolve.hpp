// What Hydra does to a config before a program sees it.
#pragma once

#include "etude/config/secrets.hpp"
#include "etude/config/section.hpp"

namespace etude {
namespace detail {

nlohmann::json::json_pointer pointer_to(const std::string& dotted);

/// Null where the config does not have the key.
nlohmann::json value_at(const Config& config, const std::string& dotted);

std::string origin_of(const Config& config, const std::string& dotted);

}  // namespace detail

/// Replaces each `${a.b}` in a value by the value of that key. Throws InputError if there is no such key, or keys refer
/// to each other in a circle.
void interpolate(Config& config);

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/resolve_impl.hpp"
#endif
