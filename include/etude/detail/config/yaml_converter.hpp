// Turns what yaml-cpp has parsed into JSON, with the place of each key.
#pragma once

#include <yaml-cpp/emitfromevents.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "etude/config/resolve.hpp"
#include "etude/formats/text_file.hpp"

namespace etude::detail {

/// The value of a scalar that has no quotes.
inline nlohmann::json plain_scalar(const std::string& text) {
  const YAML::Node node(text);
  // "y" and "n" are text to Python's YAML readers, but not to yaml-cpp.
  if (bool flag = false; text.size() > 1 && YAML::convert<bool>::decode(node, flag)) {
    return flag;
  }
  if (nlohmann::json exact = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false); exact.is_number()) {
    return exact;
  }
  if (double number = 0; YAML::convert<double>::decode(node, number) && std::isfinite(number)) {
    return number;
  }
  return text;
}

/// Turns YAML into JSON, and notes the place of each key.
class YamlReader {
 public:
  /// `name` is a file's if `has_lines`.
  YamlReader(Config& config, std::string name, bool has_lines)
      : config_(config), name_(std::move(name)), has_lines_(has_lines) {}

  nlohmann::json parse(const std::string& text, const std::string& path) {
    try {
      require_one_document(text);
      config_.origins[path] = name_;
      return convert(YAML::Load(text), path, 0);
    } catch (const YAML::Exception& error) {
      fail(error.mark, "not valid YAML (" + error.msg + "): check the indentation, quotes and brackets");
    }
  }

 private:
  // Aliases can multiply a small file, or refer to themselves.
  static constexpr int kMaxDepth = 64;
  static constexpr int kMaxValues = 1000000;

  std::string place(const YAML::Mark& mark) const { return has_lines_ ? concat(name_, ":", mark.line + 1) : name_; }
  [[noreturn]] void fail(const YAML::Mark& mark, const std::string& problem) const {
    throw InputError(place(mark) + ": " + problem);
  }

  /// YAML::LoadAll would never end on a stray comma, in which it finds one empty document after another.
  void require_one_document(const std::string& text) const {
    std::istringstream in(text);
    YAML::Parser parser(in);
    for (int number = 1;; ++number) {
      YAML::Emitter document;
      YAML::EmitFromEvents handler(document);
      if (!parser.HandleNextDocument(handler)) {
        return;
      }
      if (number > 2 || (number == 2 && std::string_view(document.c_str()) != "~")) {
        throw InputError(name_ + " has a second YAML document, or a stray comma: remove it");
      }
    }
  }

  nlohmann::json convert(const YAML::Node& node, const std::string& path, int depth) {
    bytes_ += path.size() + (node.IsScalar() ? node.Scalar().size() : 0);
    if (depth > kMaxDepth || ++values_ > kMaxValues || bytes_ > (64U << 20U)) {
      fail(node.Mark(),
           concat("more than ", kMaxDepth, " levels, ", kMaxValues, " values or 64 MiB: check the aliases"));
    }
    if (node.IsMap()) {
      return convert_map(node, path.empty() ? "" : path + ".", depth);
    }
    if (node.IsSequence()) {
      nlohmann::json list = nlohmann::json::array();
      for (const YAML::Node& item : node) {
        list.push_back(convert(item, concat(path, ".", list.size()), depth + 1));
      }
      return list;
    }
    if (!node.IsScalar()) {
      return nullptr;
    }
    const bool is_text = node.Tag() == "!" || node.Tag() == "tag:yaml.org,2002:str";
    return is_text ? nlohmann::json(node.Scalar()) : plain_scalar(node.Scalar());
  }

  nlohmann::json convert_map(const YAML::Node& node, const std::string& prefix, int depth) {
    nlohmann::json object = nlohmann::json::object();
    for (const auto& entry : node) {
      const std::string key = entry.first.Scalar();
      if (!entry.first.IsScalar() || object.contains(key)) {
        fail(entry.first.Mark(),
             entry.first.IsScalar() ? prefix + key + " appears twice: keep one" : "a key must be text");
      }
      config_.origins[prefix + key] = place(entry.first.Mark());
      object[key] = convert(entry.second, prefix + key, depth + 1);
    }
    // A merge key supplies what the map does not set itself.
    if (object.contains("<<")) {
      const nlohmann::json merged = object["<<"].is_array() ? object["<<"] : nlohmann::json::array({object["<<"]});
      object.erase("<<");
      for (const nlohmann::json& base : merged) {
        if (!base.is_object()) {
          fail(node.Mark(), "<< must name a section");
        }
        object.insert(base.begin(), base.end());
      }
    }
    return object;
  }

  Config& config_;
  std::string name_;
  bool has_lines_;
  int values_ = 0;
  std::size_t bytes_ = 0;
};

inline void emit(YAML::Emitter& out, const nlohmann::json& value) {
  if (value.is_object()) {
    out << YAML::BeginMap;
    for (const auto& item : value.items()) {
      out << YAML::Key << item.key() << YAML::Value;
      emit(out, item.value());
    }
    out << YAML::EndMap;
  } else if (value.is_array()) {
    out << YAML::Flow << YAML::BeginSeq;
    for (const nlohmann::json& item : value) {
      emit(out, item);
    }
    out << YAML::EndSeq;
  } else if (value.is_string()) {
    const auto text = value.get<std::string>();
    out << (plain_scalar(text).is_string() ? YAML::Auto : YAML::DoubleQuoted) << text;
  } else if (value.is_null()) {
    out << YAML::Null;
  } else {
    out << value.dump();
  }
}

}  // namespace etude::detail
