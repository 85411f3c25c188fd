// The Python expressions by which a file's guards name its inputs, such as `L['batch']['speech']`.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "etude/exported/detail/archive.hpp"

namespace etude::detail::pt2 {

/// Stands for `L['kwargs']`, since the file does not say what `forward` calls its `**kwargs`.
inline constexpr const char* kKeywordsPath = "**";
inline constexpr std::size_t kMaxPathBytes = 4096;

/// Each expression, with the place of its input among the flattened arguments of `forward`.
class InputPaths {
 public:
  /// `module` is the program's `graph_module`.
  explicit InputPaths(const json& module) : module_(module) {
    const json& signature = module.at("module_call_graph").at(0).at("signature");
    const json arguments = parsed(signature.at("in_spec")).at(1).at("children_spec");
    const json names = signature.value("forward_arg_names", json());
    const json::array_t& positional = array_in(arguments.at(0).at("children_spec"));
    for (std::size_t i = 0; i < positional.size(); ++i) {
      const std::string name = i < names.size() ? string_in(names.at(i)) : concat("args_", i);
      std::vector paths{"L['" + name + "']"};
      if (const std::size_t bar = name.rfind('_'); bar != std::string::npos) {  // one of *args, as "args_0" is
        paths.push_back(concat("L['", name.substr(0, bar), "'][", name.substr(bar + 1), "]"));
      }
      add(positional[i], paths);
    }
    add(arguments.at(1), {"L", kKeywordsPath});
  }

  const std::map<std::string, std::size_t, std::less<>>& places() const { return places_; }

 private:
  static json parsed(const json& text) {
    try {
      return StrictJson::parse(string_in(text), /*comments=*/false, /*max_values=*/1'000'000);
    } catch (const InputError& error) {
      refuse_damaged(concat("the structure of its inputs: ", error.what()));
    }
  }

  /// What follows a container's path in the paths of one of its children.
  std::vector<std::string> steps_to(const json& spec, const json& keys, std::size_t child) const {
    if (spec.at("type") == "collections.namedtuple") {
      const json& fields = module_.at("treespec_namedtuple_fields").at(string_in(spec.at("context")));
      return {"." + string_in(fields.at("field_names").at(child)), concat("[", child, "]")};
    }
    if (!keys.is_array() || child >= keys.size()) {
      return {concat("[", child, "]")};
    }
    if (!keys[child].is_string()) {
      return {"[" + keys[child].dump() + "]"};
    }
    return {"['" + string_in(keys[child]) + "']", "." + string_in(keys[child])};
  }

  /// The keys of a dict, or the fields of a dataclass, which come before the list of its fields that are None.
  static json keys_of(const json& spec) {
    const json& context = spec.at("context");
    if (!context.is_string() || !string_in(context).starts_with('[')) {
      return {};
    }
    const json keys = parsed(context);
    return !keys.empty() && keys[0].is_array() ? keys[0] : keys;
  }

  void add(const json& spec, const std::vector<std::string>& paths) {
    if (spec.at("type").is_null()) {
      places_[concat("L['flat_args'][", leaves_, "]")] = leaves_;
      for (const std::string& path : paths) {
        places_.emplace(path, leaves_);
      }
      ++leaves_;
      return;
    }
    const json keys = keys_of(spec);
    const json::array_t& children = array_in(spec.at("children_spec"));
    for (std::size_t i = 0; i < children.size(); ++i) {
      std::vector<std::string> longer;
      std::size_t bytes = 0;
      for (const std::string& step : steps_to(spec, keys, i)) {
        for (const std::string& path : paths) {
          bytes += path.size() + step.size();
          if (bytes <= kMaxPathBytes) {  // a guard with a path that is left out is refused
            longer.push_back(path + step);
          }
        }
      }
      add(children[i], longer);
    }
  }

  const json& module_;
  std::size_t leaves_ = 0;
  std::map<std::string, std::size_t, std::less<>> places_;
};

}  // namespace etude::detail::pt2
