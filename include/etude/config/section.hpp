// Reads options from JSON strictly: an unread key, or a value of the wrong type, is an error.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "etude/core/error.hpp"

namespace etude {

/// Settings, with the place that each setting came from.
struct Config {
  /// The keys and their values.
  nlohmann::json values = nlohmann::json::object();
  /// From a dotted key to a place such as "an4.yaml:12". The empty key stands for the whole.
  std::map<std::string, std::string> origins{};
  /// If this map is set, readers note in it each dotted key that they ask for, with the key's default as JSON text, or
  /// as "none", "required" or "no effect".
  std::shared_ptr<std::map<std::string, std::string>> asked_keys{};
};

/// Reads a JSON file. Throws InputError for a key that appears twice, a file over 1 MiB or more than 64 levels deep,
/// and any other fault of the file.
Config load_json(const std::filesystem::path& path);

/// One object of a Config. Ask for each key that the object may have, then call `finish`.
class Section {
 public:
  /// The top of a config. Throws InputError unless the top is an object.
  explicit Section(Config config);

  /// Whether the key is there and not null.
  bool has(const std::string& key);

  /// Whether the key is there and holds text, for a key that takes more than one type.
  bool is_text(const std::string& key) { return has(key) && values_->at(key).is_string(); }

  /// The value of a key that `has` has found, whatever its type.
  const nlohmann::json& raw(const std::string& key) const { return values_->at(key); }
  /// The key with its sections before it, as in "train_conf.max_epoch".
  std::string path_of(const std::string& key) const { return path_ + key; }

  /// Sets `value` from the key, if the key is there. Throws InputError for a value of another type.
  template <class T>
  void read(const std::string& key, T& value) {
    if (config_->asked_keys) {
      note_default(key, text_of(value));
    }
    if (has(key)) {
      convert(key, values_->at(key), value);
    }
  }

  /// Reads a number, and throws InputError unless the number is from `low` to `high`.
  template <class T>
  void read_within(const std::string& key, T& value, std::type_identity_t<T> low, std::type_identity_t<T> high) {
    read(key, value);
    if (value < low || value > high) {
      fail(key, detail::concat("is ", value, ", but it must be from ", low, " to ", high));
    }
  }

  /// The key's value, or `otherwise`. Throws InputError for a value of another type.
  template <class T>
  T get(const std::string& key, T otherwise) {
    read(key, otherwise);
    return otherwise;
  }

  /// The value of a key that must be there. Throws InputError if the key is missing or of another type.
  template <class T>
  T require(const std::string& key) {
    note_default(key, "required");
    if (!has(key)) {
      refuse_missing(key);
    }
    return get(key, T{});
  }

  /// Sets `value` to the choice that the key names, if the key is there. Throws InputError for any other name.
  template <class T>
  void choose(const std::string& key, T& value, std::initializer_list<std::pair<const char*, T>> choices) {
    if constexpr (std::equality_comparable<T>) {
      const auto chosen = std::ranges::find(choices, value, &std::pair<const char*, T>::second);
      note_default(key, chosen != choices.end() ? text_of(chosen->first) : "none");
    }
    if (has(key)) {
      value = choices.begin()[index_among(key, detail::names_of(choices))].second;
    }
  }

  /// The object under a key; an empty object if the key is not there. Throws InputError for any other value.
  Section section(const std::string& key) { return {*this, key, has(key) ? &values_->at(key) : nullptr}; }

  /// The objects in the list under a key. Throws InputError for any other value.
  std::vector<Section> sections(const std::string& key);

  /// Accepts keys that have no effect here, and notes the ones that the config has in `ignored_keys`.
  void ignore(const std::vector<std::string>& keys);

  /// The keys with no effect that have been noted so far, in any section of the config.
  const std::vector<std::string>& ignored_keys() const { return *ignored_; }

  /// From now on `finish` ignores an unread key whose spelling is far from every known key's, in subsections too.
  void tolerate_unknown() { tolerant_ = true; }

  /// Throws InputError for an unread key whose spelling is close to a known key's.
  void refuse_misspelled() const;

  /// The keys that have not been asked for.
  std::vector<std::string> unread() const;

  /// Throws InputError for any key that has not been asked for.
  void finish() const;

  /// Throws an InputError that says "<place>: <dotted key> <problem>".
  [[noreturn]] void fail(const std::string& key, const std::string& problem) const;

  /// Calls `build`, and adds the place to any InputError that `build` throws, such as a constructor's refusal of a
  /// value.
  template <class Build>
  auto checked(const Build& build) const {
    try {
      return build();
    } catch (const InputError& error) {
      const std::string message = error.what();
      const std::string key = message.substr(0, message.find(' '));
      if (std::ranges::find(known_, key) != known_.end()) {
        fail(key, message.substr(key.size() + 1));
      }
      const std::string name = path_.substr(0, path_.size() - 1);
      throw InputError(place_of(name) + (name.empty() ? "" : name + ": ") + message);
    }
  }

 private:
  Section(const Section& parent, const std::string& key, const nlohmann::json* values);

  template <class T>
  static std::string text_of(const T& value) {
    if constexpr (requires { value.has_value(); }) {
      return value ? text_of(*value) : "none";
    } else {
      return nlohmann::json(value).dump();
    }
  }

  void note_default(const std::string& key, const std::string& text) const;
  std::string place_of(std::string path) const;
  std::size_t index_among(const std::string& key, const std::vector<std::string>& names);
  [[noreturn]] void refuse_missing(const std::string& key) const;
  void expect(bool ok, const std::string& key, const nlohmann::json& given, const std::string& kind) const;
  void convert(const std::string& key, const nlohmann::json& given, bool& value) const;
  static nlohmann::json unquoted(const nlohmann::json& given);
  void convert(const std::string& key, const nlohmann::json& written, double& value) const;

  template <std::integral T>
  void convert(const std::string& key, const nlohmann::json& written, T& value) const {
    const nlohmann::json given = unquoted(written);
    // Sizes are often written as 5e8.
    const bool whole = given.is_number_float() && std::abs(given.get<double>()) < 0x1p53 &&
                       given.get<double>() == std::floor(given.get<double>());
    expect(given.is_number_integer() || whole, key, given, "a whole number");
    const bool fits = given.is_number_unsigned() ? std::in_range<T>(given.get<std::uint64_t>())
                                                 : std::in_range<T>(given.get<std::int64_t>());
    expect(fits, key, given,
           detail::concat("from ", std::numeric_limits<T>::min(), " to ", std::numeric_limits<T>::max()));
    value = given.get<T>();
  }

  void convert(const std::string& key, const nlohmann::json& given, std::string& value) const;
  void convert(const std::string& key, const nlohmann::json& given, std::filesystem::path& value) const;

  template <class T>
  void convert(const std::string& key, const nlohmann::json& given, std::optional<T>& value) const {
    convert(key, given, value.emplace());
  }

  template <class T, std::size_t N>
  void convert(const std::string& key, const nlohmann::json& given, std::array<T, N>& value) const {
    expect(given.is_array() && given.size() == N, key, given, detail::concat("a list of ", N));
    for (std::size_t i = 0; i < N; ++i) {
      convert(detail::concat(key, ".", i), given[i], value[i]);
    }
  }

  /// One item may stand for a list of one.
  template <class T>
  void convert(const std::string& key, const nlohmann::json& given, std::vector<T>& value) const {
    value.clear();
    for (const nlohmann::json& item : given.is_array() ? given : nlohmann::json::array({given})) {
      convert(key, item, value.emplace_back());
    }
  }

  std::shared_ptr<const Config> config_;
  std::shared_ptr<std::vector<std::string>> ignored_ = std::make_shared<std::vector<std::string>>();
  bool tolerant_ = false;
  const nlohmann::json* values_ = nullptr;
  std::string path_;  // empty, or ending in a dot
  std::vector<std::string> known_;
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/section_impl.hpp"
#endif
