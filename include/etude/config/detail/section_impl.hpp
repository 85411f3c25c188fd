// The definitions for etude/config/section.hpp.
#pragma once

#include <cstdlib>

#include "etude/config/secrets.hpp"
#include "etude/config/section.hpp"
#include "etude/formats/detail/strict_json.hpp"
#include "etude/formats/text_file.hpp"

namespace etude {

ETUDE_INLINE Config load_json(const std::filesystem::path& path) {
  const std::string text = detail::read_settings(path, 1);
  try {
    return {detail::StrictJson::parse(text, /*comments=*/true), {{"", path.string()}}};
  } catch (const detail::StrictJson::Malformed& error) {
    throw InputError(path.string() + " is not JSON:" + error.what());
  } catch (const InputError& error) {
    throw InputError(path.string() + ": " + error.what());
  }
}

ETUDE_INLINE Section::Section(Config config) : config_(std::make_shared<const Config>(std::move(config))) {
  const nlohmann::json& values = config_->values;
  if (!values.is_object() && !values.is_null()) {
    throw InputError(place_of("") + "the options must be keys and values, not " + values.type_name());
  }
  values_ = values.is_null() ? nullptr : &values;
}

ETUDE_INLINE bool Section::has(const std::string& key) {
  if (std::ranges::find(known_, key) == known_.end()) {
    known_.push_back(key);
    note_default(key, "none");
  }
  return values_ != nullptr && values_->contains(key) && !values_->at(key).is_null();
}

ETUDE_INLINE std::vector<Section> Section::sections(const std::string& key) {
  std::vector<Section> all;
  if (has(key)) {
    expect(values_->at(key).is_array(), key, values_->at(key), "a list");
    for (const nlohmann::json& item : values_->at(key)) {
      all.push_back({*this, detail::concat(key, ".", all.size()), &item});
    }
  }
  return all;
}

ETUDE_INLINE void Section::ignore(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    note_default(key, "no effect");
    if (has(key)) {
      ignored_->push_back(path_ + key);
    }
  }
}

ETUDE_INLINE void Section::refuse_misspelled() const {
  for (const std::string& key : unread()) {
    std::string without_digits = key;
    std::erase_if(without_digits, [](char c) { return c >= '0' && c <= '9'; });
    for (const std::string& known : known_) {
      // Neither "decoder_conf" nor "encoder2_conf" is a misspelling of "encoder_conf".
      if (without_digits != known &&
          edit_distance(key, known) <= (known.size() >= 8 && key.starts_with(known[0]) ? 2U : 1U)) {
        fail(key, "is not a known key: " + detail::suggest(key, known_));
      }
    }
  }
}

ETUDE_INLINE std::vector<std::string> Section::unread() const {
  std::vector<std::string> keys;
  if (values_ != nullptr) {
    for (const auto& item : values_->items()) {
      if (std::ranges::find(known_, item.key()) == known_.end()) {
        keys.push_back(item.key());
      }
    }
  }
  return keys;
}

ETUDE_INLINE void Section::finish() const {
  refuse_misspelled();
  for (const std::string& key : unread()) {
    if (tolerant_) {
      ignored_->push_back(path_ + key);
    } else {
      fail(key, "is not a known key: " + detail::suggest(key, known_));
    }
  }
}

ETUDE_INLINE void Section::fail(const std::string& key, const std::string& problem) const {
  throw InputError(place_of(path_ + key) + path_ + key + " " + problem);
}

ETUDE_INLINE Section::Section(const Section& parent, const std::string& key, const nlohmann::json* values)
    : config_(parent.config_), ignored_(parent.ignored_), tolerant_(parent.tolerant_), path_(parent.path_ + key + ".") {
  if (values != nullptr) {
    parent.expect(values->is_object(), key, *values, "a section of keys and values");
    values_ = values;
  }
}

/// A key keeps the first default that says more than "none".
ETUDE_INLINE void Section::note_default(const std::string& key, const std::string& text) const {
  if (config_->asked_keys) {
    std::string& noted = (*config_->asked_keys)[path_ + key];
    noted = noted.empty() || noted == "none" ? text : noted;
  }
}

/// The origin of a key, or else of the nearest section around it.
ETUDE_INLINE std::string Section::place_of(std::string path) const {
  while (!config_->origins.contains(path) && !path.empty()) {
    const std::size_t dot = path.rfind('.');
    path.resize(dot == std::string::npos ? 0 : dot);
  }
  return config_->origins.contains(path) ? config_->origins.at(path) + ": " : "";
}

ETUDE_INLINE std::size_t Section::index_among(const std::string& key, const std::vector<std::string>& names) {
  const auto name = get<std::string>(key, "");
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) {
    fail(key, "cannot be '" + name + "': " + detail::suggest(name, names));
  }
  return found - names.begin();
}

ETUDE_INLINE void Section::refuse_missing(const std::string& key) const {
  if (values_ != nullptr) {
    for (const auto& item : values_->items()) {
      if (!item.key().empty() && item.key() != key && edit_distance(key, item.key()) <= 2) {
        fail(item.key(), "is not a known key: did you mean '" + key + "'?");
      }
    }
  }
  fail(key, "is missing: add it");
}

ETUDE_INLINE void Section::expect(bool ok, const std::string& key, const nlohmann::json& given,
                                  const std::string& kind) const {
  if (!ok) {
    const std::string shown = without_secrets(given).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    fail(key, detail::is_secret(path_ + key) ? "must be " + kind
                                             : "is " + cut_at_secret(shown) + ", but it must be " + kind);
  }
}

ETUDE_INLINE void Section::convert(const std::string& key, const nlohmann::json& given, bool& value) const {
  expect(given.is_boolean(), key, given, "true or false");
  value = given.get<bool>();
}

/// A number in quotes is that number.
ETUDE_INLINE nlohmann::json Section::unquoted(const nlohmann::json& given) {
  const auto inner =
      nlohmann::json::parse(given.is_string() ? given.get<std::string>().substr(0, 64) : "", nullptr, false);
  return inner.is_number() ? inner : given;
}

ETUDE_INLINE void Section::convert(const std::string& key, const nlohmann::json& written, double& value) const {
  const nlohmann::json given = unquoted(written);
  // JSON has no infinity of its own.
  const bool infinite = given == "inf" || given == ".inf";
  expect(given.is_number() || infinite, key, given, "a number");
  value = infinite ? std::numeric_limits<double>::infinity() : given.get<double>();
}

ETUDE_INLINE void Section::convert(const std::string& key, const nlohmann::json& given, std::string& value) const {
  expect(given.is_string(), key, given, "text; put it in quotes");
  value = given.get<std::string>();
}

ETUDE_INLINE void Section::convert(const std::string& key, const nlohmann::json& given,
                                   std::filesystem::path& value) const {
  expect(given.is_string() && !given.get<std::string>().empty(), key, given, "a path; put it in quotes");
  const auto text = given.get<std::string>();
  value = text;
  // No shell has expanded a path in a file. A path that exists as it is written is left alone.
  if (std::error_code code; text.starts_with('~') && !std::filesystem::exists(value, code)) {
    const char* home = std::getenv("HOME");
    expect((text == "~" || text.starts_with("~/")) && home != nullptr && *home != '\0', key, given,
           "written out, since only ~/ is expanded, and only where HOME is set");
    value = home + text.substr(1);
  }
}

}  // namespace etude
