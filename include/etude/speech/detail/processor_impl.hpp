// The definitions for etude/speech/processor.hpp.
#pragma once

#include <initializer_list>
#include <utility>

#include "etude/speech/detail/processor_kinds.hpp"
#include "etude/speech/processor.hpp"

namespace etude {

namespace detail {

/// Builds the kind that `key` names, from the options in `<key>_conf`.
template <class Make>
auto make_part(Section& config, const std::string& key, std::initializer_list<std::pair<const char*, Make>> kinds,
               const FileFinder& find) {
  Make make = nullptr;
  config.require<std::string>(key);
  config.choose(key, make, kinds);
  Section conf = config.section(key + "_conf");  // NOLINT(misc-const-correctness): `make` reads it
  auto part = make(conf, find);
  conf.finish();
  return part;
}

}  // namespace detail

inline std::optional<ModelFile> packed_file(const ExportedModule& module, const Section& conf, const std::string& key) {
  const std::string dotted = conf.path_of(key);
  const std::string option = dotted.substr(dotted.rfind('.', dotted.size() - key.size() - 2) + 1);
  const auto name = description_of(module).section("files").get(option, std::string());
  if (name.empty()) {
    return std::nullopt;
  }
  if (!module->files().contains(name)) {
    throw InputError(module->file_name() + " has no " + name + ": export a model whose folder has one");
  }
  return ModelFile{module->file_name() + ", " + name, module->files().at(name)};
}

inline Processor::Processor(const ExportedModule& module) {
  Section description = description_of(module);
  if (!description.has("frontend")) {
    throw InputError(module->file_name() +
                     " does not say what features and tokens it takes: pass a `description` to etude_export.export");
  }
  if (description.get("toolkit", std::string()) == "funasr") {
    description.tolerate_unknown();  // as FunASR's own classes do
  }
  build(module, description, [&](Section& conf, const std::string& key, const std::string& /*name*/) {
    conf.has(key);  // any path there is where the export has found the file
    return packed_file(module, conf, key);
  });
}

inline Processor::Processor(const ExportedModule& module, Section& config, const FileFinder& find) {
  build(module, config, find);
}

inline void Processor::build(const ExportedModule& module, Section& config, const FileFinder& find) {
  frontend_ = detail::make_part(config, "frontend", detail::kFrontends, find);
  tokenizer_ = detail::make_part(config, "tokenizer", detail::kTokenizers, find);
  if (const auto size = description_of(module).require<std::int64_t>("input_size"); frontend_->output_size() != size) {
    throw InputError(detail::concat("the front end gives ", frontend_->output_size(), " values for a frame, but ",
                                    module->file_name(), " takes ", size,
                                    ": export the model again with this frontend_conf"));
  }
}

}  // namespace etude
