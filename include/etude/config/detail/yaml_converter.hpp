// Turns what yaml-cpp has parsed into JSON, with the place of each key, and merges overrides into that JSON.
#pragma once

#include <yaml-cpp/emitfromevents.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "etude/config/secrets.hpp"
#include "etude/config/section.hpp"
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

/// The name of the character that `text` starts with, if it looks like a space but does not indent YAML.
inline const char* false_space(std::string_view text) {
  for (const auto& [bytes, name] : {std::pair{"\t", "a tab"},
                                    {"\u00a0", "a no-break space (U+00A0)"},
                                    {"\u2002", "an en space (U+2002)"},
                                    {"\u2003", "an em space (U+2003)"},
                                    {"\u2009", "a thin space (U+2009)"},
                                    {"\u200b", "a zero-width space (U+200B)"},
                                    {"\u202f", "a narrow no-break space (U+202F)"},
                                    {"\u3000", "an ideographic space (U+3000)"}}) {
    if (text.starts_with(bytes)) {
      return name;
    }
  }
  return nullptr;
}

/// Turns YAML into JSON, and notes the place of each key.
class YamlReader {
 public:
  /// `name` is a file's name if `has_lines`.
  YamlReader(Config& config, std::string name, bool has_lines)
      : config_(config), name_(std::move(name)), has_lines_(has_lines) {}

  nlohmann::json parse(const std::string& text, const std::string& path) {
    lines_ = split(text, '\n');
    try {
      require_one_document(text);
      config_.origins[path] = name_;
      return convert(YAML::Load(text), path, 0);
    } catch (const YAML::Exception& error) {
      for (int line = error.mark.line; line >= 0; --line) {  // the parser may notice only further down
        require_plain_spaces(line, /*tabs=*/true);
      }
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

  /// Looks at a line's indentation, and at what follows its key. In front of a key, YAML takes any space but the ASCII
  /// space and the tab as a part of the key.
  void require_plain_spaces(int number, bool tabs) const {
    if (number < 0 || number >= std::ssize(lines_) || !has_lines_) {
      return;
    }
    const std::string_view line = std::string_view(lines_[number]).substr(0, 256);
    const std::size_t start = std::min(line.size(), line.find_first_not_of(" -"));
    const std::size_t colon = std::min(line.size(), line.find_first_of(":#\"'"));
    for (const std::size_t at : {start, line.substr(colon).starts_with(':') ? colon + 1 : start}) {
      if (const char* name = false_space(line.substr(at));
          name != nullptr && (line[at] != '\t' || (tabs && at == start))) {
        throw InputError(
            concat(name_, ":", number + 1, ": the line has ", name, " where YAML needs plain spaces: replace it"));
      }
    }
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
    if (!is_text) {
      require_plain_spaces(node.Mark().line, /*tabs=*/false);
    }
    return is_text ? nlohmann::json(node.Scalar()) : plain_scalar(node.Scalar());
  }

  nlohmann::json convert_map(const YAML::Node& node, const std::string& prefix, int depth) {
    nlohmann::json object = nlohmann::json::object();
    for (const auto& entry : node) {
      const std::string key = entry.first.Scalar();
      require_plain_spaces(entry.first.Mark().line, /*tabs=*/false);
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
  std::vector<std::string> lines_;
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

/// Sets a key, or merges a section into an existing section. `path` is the key's, and `name` the override's.
inline void merge_override(Config& config, nlohmann::json& target, const nlohmann::json& value, const std::string& path,
                           const std::string& name, bool may_add) {
  if (!target.is_object() || !value.is_object()) {
    std::erase_if(config.origins, [&](const auto& origin) { return origin.first.starts_with(path + "."); });
    config.origins[path] = name;
    target = value;
    return;
  }
  for (const auto& item : value.items()) {
    const std::string inner = concat(path, ".", item.key());
    if (!may_add && !target.contains(item.key())) {
      throw InputError(concat(name, ": the config has no ", inner, "; begin the override with ++ to set it anyway"));
    }
    merge_override(config, target[item.key()], item.value(), inner, name, may_add);
  }
}

}  // namespace etude::detail
