// JSON text that keeps infinities and NaN, which plain JSON turns into null.
#pragma once

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>

namespace etude::detail {

inline void spell_non_finite(nlohmann::json& value) {
  if (value.is_structured()) {
    for (nlohmann::json& item : value) {
      spell_non_finite(item);
    }
  } else if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    const std::string infinity = value.get<double>() > 0 ? "inf" : "-inf";
    value = {{"$float", std::isnan(value.get<double>()) ? "nan" : infinity}};
  }
}

inline void read_non_finite(nlohmann::json& value) {
  if (value.is_object() && value.size() == 1 && value.contains("$float") && value.front().is_string()) {
    const double infinity = (value.front() == "inf" ? 1 : -1) * std::numeric_limits<double>::infinity();
    value = value.front() == "nan" ? std::numeric_limits<double>::quiet_NaN() : infinity;
  } else if (value.is_structured()) {
    for (nlohmann::json& item : value) {
      read_non_finite(item);
    }
  }
}

/// A number that is not finite becomes `{"$float": "inf"}`, `"-inf"` or `"nan"`.
inline std::string dump_exact(nlohmann::json value, int indent = -1) {
  spell_non_finite(value);
  return value.dump(indent, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

/// For text that `dump_exact` wrote.
inline nlohmann::json parse_exact(const std::string& text) {
  nlohmann::json value = nlohmann::json::parse(text);
  read_non_finite(value);
  return value;
}

}  // namespace etude::detail
