// Reads FunASR's JSON Lines manifests.
#pragma once

#include <charconv>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>

#include "etude/data/manifest.hpp"
#include "etude/formats/text_file.hpp"

namespace etude {
namespace detail {

/// One line of a JSON Lines file, whose faults are reported with its place.
class JsonLine {
 public:
  JsonLine(const std::string& text, const LineReader& reader) : reader_(reader) {
    std::set<std::string> seen;
    const auto check = [&](int depth, nlohmann::json::parse_event_t event, const nlohmann::json& parsed) {
      if (depth > kMaxDepth) {
        reader.fail(concat("the JSON is nested more than ", kMaxDepth, " deep: check that this is a manifest"));
      }
      if (depth == 1 && event == nlohmann::json::parse_event_t::key && !seen.insert(parsed.get<std::string>()).second) {
        reader.fail(concat("the field ", parsed.dump(), " appears twice: keep one"));
      }
      return true;
    };
    try {
      fields_ = nlohmann::json::parse(text, check);
    } catch (const nlohmann::json::parse_error& error) {
      reader.fail(concat("not valid JSON at column ", error.byte, ": ", kForm));
    } catch (const nlohmann::json::out_of_range&) {
      reader.fail("a number is too large: correct it");
    }
    if (!fields_.is_object()) {
      reader.fail(concat("not a JSON object: ", kForm));
    }
  }

  bool has(const char* name) const { return fields_.contains(name) && !fields_[name].is_null(); }

  /// A whole number is taken as its digits, since tools write ids and spoken numbers that way.
  std::string text(const char* name) const {
    if (!has(name)) {
      reader_.fail(concat("no \"", name, "\" field: ", kForm));
    }
    const nlohmann::json& value = fields_[name];
    if (!value.is_string() && !value.is_number_integer()) {
      reader_.fail(concat("\"", name, "\" is ", value.dump(), ", but it must be a string"));
    }
    return value.is_string() ? value.get<std::string>() : value.dump();
  }

  /// 0 if it is absent. It may be written as 120, 120.0 or "120".
  std::int64_t length(const char* name) const {
    if (!has(name)) {
      return 0;
    }
    const nlohmann::json& given = fields_[name];
    const nlohmann::json value =
        given.is_string() ? nlohmann::json::parse(given.get<std::string>(), nullptr, /*allow_exceptions=*/false)
                          : given;
    const double number = value.is_number() ? value.get<double>() : -1;
    if (number < 0 || number > 1e12 || number != std::floor(number)) {
      reader_.fail(concat("\"", name, "\" is ", given.dump(), ", but it must be a whole number, 0 or more"));
    }
    return static_cast<std::int64_t>(number);
  }

 private:
  static constexpr int kMaxDepth = 64;
  static constexpr const char* kForm =
      R"(each line must be like {"key": "a1", "source": "a1.wav", "source_len": 120, "target": "HELLO"})";

  const LineReader& reader_;
  nlohmann::json fields_;
};

}  // namespace detail

/// The options of read_manifest.
struct ManifestOptions {
  /// Off, an utterance may lack a transcript, as for decoding.
  bool require_target = true;
};

/// Reads a JSON Lines manifest. `source` and `target` are required; `key` defaults to the source. An empty file, a
/// malformed line and a repeated key are InputErrors that name the line.
inline Manifest read_manifest(const std::filesystem::path& path, const ManifestOptions& options = {}) {
  const auto file = std::make_shared<const std::string>(path.string());
  Manifest manifest;
  std::unordered_map<std::string, std::int64_t> line_of;
  detail::LineReader reader(path);
  for (std::string text; reader.next(text);) {
    if (detail::trimmed(text).empty()) {
      continue;
    }
    const detail::JsonLine line(text, reader);
    const bool has_target = options.require_target || line.has("target");
    Utterance utterance{.key = line.text(line.has("key") ? "key" : "source"),
                        .source = line.text("source"),
                        .target = has_target ? line.text("target") : "",
                        .source_len = line.length("source_len"),
                        .target_len = line.length("target_len"),
                        .has_target = has_target,
                        .file = file,
                        .line = reader.number()};
    if (const auto [first, fresh] = line_of.emplace(utterance.key, reader.number()); !fresh) {
      reader.fail(detail::concat("the key '", utterance.key, "' is also on line ", first->second,
                                 ": give each utterance a key of its own"));
    }
    manifest.utterances.push_back(std::move(utterance));
  }
  if (manifest.utterances.empty()) {
    throw InputError(*file + " has no utterances: write one JSON object per line");
  }
  return manifest;
}

}  // namespace etude
