// The front end and the tokenizer that a FunASR config names, with their files from the disk or from the export.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "asr/exported/allowed_keys.hpp"
#include "asr/exported/model.hpp"
#include "asr/exported/processor.hpp"

namespace asr {

inline nlohmann::json::json_pointer pointer_to(const etude::Section& conf, const std::string& key) {
  const std::string dotted = conf.path_of(key);
  return nlohmann::json::json_pointer("/" + dotted.substr(0, dotted.find('.')) + "/" + key);
}

/// The file that a key names. The copy in the export serves where the config names no file, or where the config
/// names the export's original file and this machine lacks that file.
inline std::optional<etude::ModelFile> named_file(etude::Section& conf, const std::string& key,
                                                  const ExportedModel& model) {
  std::optional<etude::ModelFile> packed = etude::packed_file(model.module, conf, key);
  const auto path = conf.get<std::filesystem::path>(key, {});
  const auto pointer = pointer_to(conf, key);
  std::error_code code;
  if (path.empty() || (packed && !std::filesystem::exists(path, code) && model.config.contains(pointer) &&
                       model.config.at(pointer) == conf.raw(key))) {
    return packed;
  }
  try {
    return etude::read_model_file(path);
  } catch (const etude::InputError& error) {
    conf.fail(key, std::string("is of no use: ") + error.what());
  }
}

/// Throws unless the config's tokens are those that the export has packed.
inline void require_exported_tokens(etude::Section conf, const ExportedModel& model) {
  if (const auto packed = etude::packed_file(model.module, conf, "bpemodel");
      packed && packed->bytes != named_file(conf, "bpemodel", model).value().bytes) {
    conf.fail("bpemodel", "is not the one that " + model.path.string() + " was exported with: export it again");
  }
  if (const auto packed = etude::packed_file(model.module, conf, "token_list")) {
    const std::vector<std::string> given = conf.has("token_list") && !conf.is_text("token_list")
                                               ? conf.get("token_list", std::vector<std::string>{})
                                               : etude::parse_token_list(named_file(conf, "token_list", model).value());
    if (given != etude::parse_token_list(*packed)) {
      conf.fail("token_list", "has other tokens than " + model.path.string() + " was exported with: export it again");
    }
  }
}

inline RunProcessor funasr_processor(etude::Section& config, const ExportedModel& model) {
  Files files;
  nlohmann::json file_keys = nlohmann::json::object();
  const auto find = [&](etude::Section& conf, const std::string& key,
                        const std::string& name) -> std::optional<etude::ModelFile> {
    // A run inherits no path under FunASR's keys. Under any other key, the export could choose a file of the user's.
    const bool is_funasrs = std::ranges::count(kFileKeys, key) > 0;
    // A seg_dict_file that the config names comes before the export's seg_dict.
    if (key == "seg_dict" && !conf.has(key) && conf.has("seg_dict_file")) {
      return std::nullopt;
    }
    const auto file = is_funasrs ? named_file(conf, key, model) : etude::packed_file(model.module, conf, key);
    if (file) {
      const std::string kept = name == "tokens.json" && !file->name.ends_with(".json") ? "tokens.txt" : name;
      files[kept] = file->bytes;
      file_keys[pointer_to(conf, key)] = kept;
    }
    return file;
  };
  require_exported_tokens(config.section("tokenizer_conf"), model);
  const etude::Processor parts(model.module, config, find);
  if (parts.tokenizer()->size() != model.vocab_size) {
    throw etude::InputError(c10::str("the tokenizer has ", parts.tokenizer()->size(), " tokens, but ",
                                     model.path.string(), " has ", model.vocab_size,
                                     ": export the model again with this tokenizer_conf"));
  }
  return {parts, std::move(files), std::move(file_keys)};
}

}  // namespace asr
