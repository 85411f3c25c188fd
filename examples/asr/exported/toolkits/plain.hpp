// A model that has no toolkit. Only the export says how to feed the model, and an export may be replaced after a run.
#pragma once

#include <filesystem>
#include <string>

#include "asr/exported/checksum.hpp"
#include "asr/exported/toolkits/toolkit.hpp"

namespace asr {

class PlainToolkit final : public Toolkit {
 public:
  using Toolkit::Toolkit;

  void describe_folder(const RunProcessor& processor, FolderContent& content, nlohmann::json& config) const override {
    Toolkit::describe_folder(processor, content, config);
    content.files[kRecordName] = nlohmann::json(record_of(processor)).dump(2);
  }

  std::string changed_processor(const RunProcessor& processor, const std::filesystem::path& dir,
                                const std::string& number) const override {
    const std::filesystem::path file = dir / (kRecordName + number);
    if (!std::filesystem::exists(file)) {
      return "";
    }
    etude::Section kept(etude::load_json(file));
    etude::Facts before;
    for (const std::string& key : kept.unread()) {
      before[key] = kept.require<std::string>(key);
    }
    return changes(before, record_of(processor));
  }

 private:
  static constexpr const char* kRecordName = "features_and_tokens.json";

  etude::Facts record_of(const RunProcessor& processor) const {
    etude::Section description = etude::description_of(model().module);
    nlohmann::json settings = nlohmann::json::object();
    for (const char* key : {"frontend", "frontend_conf", "tokenizer", "tokenizer_conf", "blank_id"}) {
      if (description.has(key)) {
        settings[key] = description.raw(key);
      }
    }
    etude::Facts record = values_of(settings, {"/"});
    for (const auto& [name, bytes] : processor.files) {
      record["the checksum of " + name] = checksum_of(bytes);
    }
    return record;
  }
};

}  // namespace asr
