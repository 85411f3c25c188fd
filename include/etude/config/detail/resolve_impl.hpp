// The definitions for etude/config/resolve.hpp.
#pragma once

#include "etude/config/resolve.hpp"

namespace etude {

namespace detail {

ETUDE_INLINE nlohmann::json::json_pointer pointer_to(const std::string& dotted) {
  nlohmann::json::json_pointer pointer;
  for (const std::string& part : split(dotted, '.')) {
    pointer /= part;
  }
  return pointer;
}

ETUDE_INLINE nlohmann::json value_at(const Config& config, const std::string& dotted) {
  try {
    return config.values.at(pointer_to(dotted));
  } catch (const nlohmann::json::exception&) {
    return nullptr;
  }
}

ETUDE_INLINE std::string origin_of(const Config& config, const std::string& dotted) {
  return config.origins.contains(dotted) ? config.origins.at(dotted) : "the config";
}

class Interpolator {
 public:
  explicit Interpolator(const Config& config) : config_(config) {}

  nlohmann::json resolved(nlohmann::json value, const std::string& path, int depth) {
    budget_ -= 16 + (value.is_string() ? std::ssize(value.get_ref<std::string&>()) : 0);
    if (depth > 128 || budget_ < 0) {
      fail(path, "refers to itself, or grows past 64 MiB: check its ${...}");
    }
    if (value.is_structured()) {
      for (const auto& item : value.items()) {
        item.value() = resolved(std::move(item.value()), concat(path, path.empty() ? "" : ".", item.key()), depth + 1);
      }
    }
    return value.is_string() && !is_secret(path) ? filled(value, path, depth) : value;
  }

 private:
  [[noreturn]] void fail(const std::string& path, const std::string& problem) const {
    throw InputError(concat(origin_of(config_, path), ": ", path, " ", problem));
  }

  /// A value that is one reference keeps the type of what it refers to.
  nlohmann::json filled(const std::string& text, const std::string& path, int depth) {
    std::string result;
    std::size_t done = 0;
    for (std::size_t open = text.find("${"); open != std::string::npos && text.find('}', open) != std::string::npos;
         open = text.find("${", done)) {
      const std::string key = text.substr(open + 2, text.find('}', open) - open - 2);
      const nlohmann::json target = value_at(config_, key);
      if (target.is_null() || (is_secret(key) && !target.is_boolean())) {
        fail(path,
             "refers to ${" + key + "}, which is no key of the config, or is a secret: write the value in its place");
      }
      nlohmann::json value = resolved(without_secrets(target), key, depth + 1);
      if (key.size() + 3 == text.size()) {
        return value;
      }
      result += text.substr(done, open - done) + (value.is_string() ? value.get<std::string>() : value.dump());
      done = open + key.size() + 3;
    }
    return result + text.substr(done);
  }

  const Config& config_;
  std::int64_t budget_ = std::int64_t{64} << 20U;
};

}  // namespace detail

ETUDE_INLINE void interpolate(Config& config) {
  config.values = detail::Interpolator(config).resolved(config.values, "", 0);
}

}  // namespace etude
