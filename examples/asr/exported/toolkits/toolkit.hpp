// What a run does for the toolkit that is to load its folder.
#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "asr/exported/allowed_keys.hpp"
#include "asr/exported/model.hpp"
#include "asr/exported/processor.hpp"
#include "asr/recipe.hpp"

namespace asr {

/// A run calls these members in their order. The model must outlive the toolkit.
class Toolkit {
 public:
  /// Gives the words of a command that transcribes a recording with a file of weights.
  using Command = std::function<std::vector<std::string>(const std::filesystem::path&)>;

  explicit Toolkit(const ExportedModel& model) : model_(&model) {}
  virtual ~Toolkit() = default;

  /// The user's config, with what it inherits from the export.
  virtual etude::Config with_inherited(etude::Config config, Inheritance /*rules*/) const { return config; }
  /// The config for decoding with the export alone.
  virtual etude::Config own_config() const { return {}; }

  /// As the description has them.
  virtual RunProcessor processor(etude::Section& /*config*/) const {
    RunProcessor processor{etude::Processor(model().module)};
    etude::Section names = etude::description_of(model().module).section("files");
    for (const std::string& key : names.unread()) {
      etude::ModelFile file = model().packed(names.require<std::string>(key));
      processor.files[names.require<std::string>(key)] = std::move(file.bytes);
    }
    return processor;
  }

  /// Reads the toolkit's own keys. `given` is the config as the user wrote it.
  virtual void read_keys(Recipe& recipe, const etude::Config& /*given*/) {
    if (recipe.rest.has("model")) {
      recipe.rest.fail(
          "model", "is for FunASR's models, but " + model().path.string() + " is a " + model().name + ": remove it");
    }
  }

  /// Whether the config asks for SenseVoice's four tags before each transcript.
  virtual bool has_tags() const { return false; }
  /// Whether the toolkit's models keep their sums in fp32 with weights in 16 bits. An embedding may not.
  virtual bool takes_working_dtype() const { return false; }

  /// The config that goes into the folder.
  virtual nlohmann::json saved_config(nlohmann::json config) const { return config; }

  /// Adds the toolkit's files to `content`, and to `config` the settings that a resume is checked by.
  virtual void describe_folder(const RunProcessor& /*processor*/, FolderContent& /*content*/,
                               nlohmann::json& config) const {
    etude::Section description = etude::description_of(model().module);
    for (const char* key : {"frontend_conf", "tokenizer_conf"}) {
      if (description.has(key)) {
        config[key] = description.raw(key);
      }
    }
  }

  /// Called once the folder is described. `prompts` are Whisper's in the training data.
  virtual void prepare(FolderContent& /*content*/, const std::set<etude::TokenIds>& /*prompts*/,
                       bool /*resumes*/) const {}
  /// Called on rank 0 when the run has finished.
  virtual void finish(const etude::Summary& /*summary*/) const {}

  /// For a file that has no graphs to decode with; empty if the toolkit has no such command.
  virtual Command command() const { return {}; }

  /// How a run's folder differs from the export in settings that give the same weights another meaning. `saved` is the
  /// folder's config, and `number` ends the names of files that a later run has set aside.
  virtual std::string changed_settings(const etude::Config& /*saved*/, const std::filesystem::path& /*dir*/,
                                       const std::string& /*number*/) const {
    return "";
  }

  /// The same for the front end and the tokenizer that decoding would use.
  virtual std::string changed_processor(const RunProcessor& /*processor*/, const std::filesystem::path& /*dir*/,
                                        const std::string& /*number*/) const {
    return "";
  }

 protected:
  const ExportedModel& model() const { return *model_; }

 private:
  const ExportedModel* model_;
};

}  // namespace asr
