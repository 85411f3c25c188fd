// Reads options from JSON strictly: a key that nobody asks for, or a value of the wrong type, is an error.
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

/// Settings, with where each came from.
struct Config {
  nlohmann::json values = nlohmann::json::object();
  /// From a dotted key to a place such as "an4.yaml:12". The empty key stands for the whole.
  std::map<std::string, std::string> origins{};
};

/// One object of a Config. Ask for each key that it may have, then call `finish`.
class Section {
 public:
  explicit Section(Config config) : config_(std::make_shared<const Config>(std::move(config))) {
    enter(config_->values);
  }

  /// Whether the key is there and not null.
  bool has(const std::string& key) {
    if (std::ranges::find(known_, key) == known_.end()) {
      known_.push_back(key);
    }
    return values_ != nullptr && values_->contains(key) && !values_->at(key).is_null();
  }

  /// Whether the key is there and holds text, for a key that takes more than one type.
  bool is_text(const std::string& key) { return has(key) && values_->at(key).is_string(); }

  /// The value of a key that `has` has found, whatever its type.
  const nlohmann::json& raw(const std::string& key) const { return values_->at(key); }
  /// The key with its sections before it, as in "train_conf.max_epoch".
  std::string path_of(const std::string& key) const { return path_ + key; }

  /// Sets `value` from the key, if that is there.
  template <class T>
  void read(const std::string& key, T& value) {
    if (has(key)) {
      convert(key, values_->at(key), value);
    }
  }

  /// The same, for a number that must be from `low` to `high`.
  template <class T>
  void read_within(const std::string& key, T& value, std::type_identity_t<T> low, std::type_identity_t<T> high) {
    read(key, value);
    if (value < low || value > high) {
      fail(key, detail::concat("is ", value, ", but it must be from ", low, " to ", high));
    }
  }

  /// The key's value, or `otherwise`.
  template <class T>
  T get(const std::string& key, T otherwise) {
    read(key, otherwise);
    return otherwise;
  }

  /// The value of a key that must be there.
  template <class T>
  T require(const std::string& key) {
    if (!has(key)) {
      const std::string slip = nearest_given(key);
      slip.empty() ? fail(key, "is missing: add it") : fail(slip, "is not a known key: did you mean '" + key + "'?");
    }
    return get(key, T{});
  }

  /// Sets `value` to the choice that the key names, if that is there.
  template <class T>
  void choose(const std::string& key, T& value, std::initializer_list<std::pair<const char*, T>> choices) {
    if (has(key)) {
      value = choices.begin()[place_among(key, detail::names_of(choices))].second;
    }
  }

  /// The object under a key; an empty one if the key is not there.
  Section section(const std::string& key) { return {*this, key, has(key) ? &values_->at(key) : nullptr}; }

  /// The objects in the list under a key.
  std::vector<Section> sections(const std::string& key) {
    std::vector<Section> all;
    if (has(key)) {
      expect(values_->at(key).is_array(), key, values_->at(key), "a list");
      for (const nlohmann::json& item : values_->at(key)) {
        all.push_back({*this, detail::concat(key, ".", all.size()), &item});
      }
    }
    return all;
  }

  /// Accepts keys that have no effect here, and notes those that are there.
  void pass_over(const std::vector<std::string>& keys) {
    for (const std::string& key : keys) {
      has(key) ? idle_->push_back(path_ + key) : void();
    }
  }

  /// Those noted so far, in any section of the config.
  const std::vector<std::string>& passed_over() const { return *idle_; }

  /// From now on `finish` passes over the keys that are nothing like a known one, here and in sections taken from this.
  void tolerate_unknown() { tolerant_ = true; }

  /// Refuses a key that nobody has asked for, if it is nearly one that somebody has.
  void refuse_slips() const {
    for (const std::string& key : unread()) {
      for (const std::string& known : known_) {
        // "decoder_conf" is no slip of "encoder_conf".
        if (edit_distance(key, known) <= (known.size() >= 8 && key.starts_with(known[0]) ? 2U : 1U)) {
          fail(key, "is not a known key: " + detail::suggest(key, known_));
        }
      }
    }
  }

  /// The keys that have not been asked for.
  std::vector<std::string> unread() const {
    std::vector<std::string> keys;
    if (values_ != nullptr) {
      for (const auto& item : values_->items()) {
        std::ranges::find(known_, item.key()) == known_.end() ? keys.push_back(item.key()) : void();
      }
    }
    return keys;
  }

  /// Refuses any key that has not been asked for.
  void finish() const {
    refuse_slips();
    for (const std::string& key : unread()) {
      tolerant_ ? idle_->push_back(path_ + key) : fail(key, "is not a known key: " + detail::suggest(key, known_));
    }
  }

  /// Throws an InputError that says "<place>: <dotted key> <problem>".
  [[noreturn]] void fail(const std::string& key, const std::string& problem) const {
    throw InputError(place_of(path_ + key) + path_ + key + " " + problem);
  }

  /// Calls `build`, and adds the place to any InputError from it, such as a constructor's refusal of a value.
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
  Section(const Section& parent, const std::string& key, const nlohmann::json* values)
      : config_(parent.config_), idle_(parent.idle_), tolerant_(parent.tolerant_), path_(parent.path_ + key + ".") {
    if (values != nullptr) {
      parent.expect(values->is_object(), key, *values, "a section of keys and values");
      values_ = values;
    }
  }

  void enter(const nlohmann::json& values) {
    if (!values.is_object() && !values.is_null()) {
      throw InputError(place_of("") + "the options must be keys and values, not " + values.type_name());
    }
    values_ = values.is_null() ? nullptr : &values;
  }

  /// The origin of a key, or else of the nearest section around it.
  std::string place_of(std::string path) const {
    while (!config_->origins.contains(path) && !path.empty()) {
      const std::size_t dot = path.rfind('.');
      path.resize(dot == std::string::npos ? 0 : dot);
    }
    return config_->origins.contains(path) ? config_->origins.at(path) + ": " : "";
  }

  std::size_t place_among(const std::string& key, const std::vector<std::string>& names) {
    const auto name = get<std::string>(key, "");
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) {
      fail(key, "cannot be '" + name + "': " + detail::suggest(name, names));
    }
    return found - names.begin();
  }

  std::string nearest_given(const std::string& key) const {
    if (values_ != nullptr) {
      for (const auto& item : values_->items()) {
        if (item.key() != key && edit_distance(key, item.key()) <= 2) {
          return item.key();
        }
      }
    }
    return "";
  }

  void expect(bool ok, const std::string& key, const nlohmann::json& given, const std::string& kind) const {
    if (!ok) {
      fail(key,
           "is " + given.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + ", but it must be " + kind);
    }
  }

  void convert(const std::string& key, const nlohmann::json& given, bool& value) const {
    expect(given.is_boolean(), key, given, "true or false");
    value = given.get<bool>();
  }

  /// A number in quotes is that number.
  static nlohmann::json unquoted(const nlohmann::json& given) {
    const auto inner =
        nlohmann::json::parse(given.is_string() ? given.get<std::string>().substr(0, 64) : "", nullptr, false);
    return inner.is_number() ? inner : given;
  }

  void convert(const std::string& key, const nlohmann::json& written, double& value) const {
    const nlohmann::json given = unquoted(written);
    // JSON has no infinity of its own.
    const bool infinite = given == "inf" || given == ".inf";
    expect(given.is_number() || infinite, key, given, "a number");
    value = infinite ? std::numeric_limits<double>::infinity() : given.get<double>();
  }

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

  void convert(const std::string& key, const nlohmann::json& given, std::string& value) const {
    expect(given.is_string(), key, given, "text; put it in quotes");
    value = given.get<std::string>();
  }

  void convert(const std::string& key, const nlohmann::json& given, std::filesystem::path& value) const {
    expect(given.is_string() && !given.get<std::string>().empty(), key, given, "a path; put it in quotes");
    value = given.get<std::string>();
  }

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
  std::shared_ptr<std::vector<std::string>> idle_ = std::make_shared<std::vector<std::string>>();
  bool tolerant_ = false;
  const nlohmann::json* values_ = nullptr;
  std::string path_;  // empty, or ending in a dot
  std::vector<std::string> known_;
};

}  // namespace etude
