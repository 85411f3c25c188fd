// Trains a model from etude-export, into a folder that the model's own toolkit loads.
#pragma once

#include <iostream>

#include "asr/exported/hugging_face.hpp"
#include "asr/task.hpp"
#include "etude/config/yaml.hpp"

namespace asr {

class ExportedTask final : public Task {
 public:
  static constexpr const char* kStateName = "etude-asr-exported";

  /// `ranks` is as in ProgramFacts.
  ExportedTask(const etude::Config& config, const TrainArguments& arguments, int ranks)
      : model_(path_in(config)), recipe_(config, model_, ranks) {
    etude::freeze(model_.module, recipe_.freeze);
    model_.module->recompute(recipe_.recompute);
    model_.module->graphed(recipe_.graphed);
    if (!model_.has_ctc()) {
      recipe_.console.command_for = std::bind_front(&ExportedTask::command_for_python, this, arguments);
    }
  }

  Recipe& recipe() override { return recipe_; }

  etude::SpeechDataset open(const std::vector<etude::CorpusSpec>& corpora,
                            etude::SpeechDatasetOptions options) const override {
    return {corpora, recipe_.processor.frontend(), std::move(options)};
  }

  etude::SpeechPipeline prepare(const etude::SpeechDataset& /*train*/,
                                const std::optional<etude::CheckpointState>& resumed) override {
    resumes_ = resumed.has_value();
    content_ = describe_folder();
    // The tokens follow from the settings and the files that make the model's meaning.
    std::string settings = c10::str(content_.state.at("meaning").dump(), recipe_.has_tags, model_.vocab_size);
    for (const auto& [name, bytes] : model_.module->files()) {
      settings += checksum_of(bytes);
    }
    tokens_name_ = "etude-asr " + checksum_of(settings);
    return {.encode = std::bind_front(&ExportedTask::encode, this),
            .pad_id = model_.pad_id,
            .spec_augment = recipe_.spec_augment,
            .pad_multiple = recipe_.pad_multiple,
            .name = tokens_name_};
  }

  UnknownTokens review(const etude::SpeechDataset& dataset, bool /*training*/,
                       std::vector<etude::Notice>& /*notices*/) override {
    UnknownTokens total;
    dataset.for_each_corpus([&](const etude::Corpus& corpus) {
      const UnknownTokens own = nlohmann::json::parse(corpus.cached(
          "the unknown tokens of " + tokens_name_, [&] { return json_line(nlohmann::json(count_unknown(corpus))); }));
      total = {total.all + own.all, total.unknown + own.unknown, total.unknown > 0 ? total.examples : own.examples};
    });
    return total;
  }

  etude::LoadReport load_weights(const etude::PretrainedOptions& options) override {
    return etude::load_pretrained(model_.module, options);
  }

  etude::ModuleView module() const override { return etude::ModuleView(model_.module); }

  etude::Summary fit(const etude::World& world, const Loaders& data, Opening opening) override {
    if (model_.lacks_terms() && recipe_.fit.accum_grad * world.size() > 1) {
      const std::string problem = model_.path.string() +
                                  " lacks the terms of its loss, so an update differs from one on its batches joined. "
                                  "Export the model again, with `etude-export funasr CONFIG " +
                                  model_.path.string() + "`";
      if (!resumes_) {
        throw etude::InputError(problem);
      }
      opening.notices.push_back({.kind = etude::NoticeKind::warning, .message = problem});
    }
    opening.notices.push_back({.message = "the model is the " + model_.name + " in " + model_.path.string()});
    content_.opening = std::move(opening);
    const auto step = [this](etude::ExportedModule&, const etude::SpeechBatch& batch) { return model_.step(batch); };
    const auto validation_step = [this](etude::ExportedModule&, const etude::SpeechBatch& batch) {
      return model_.validation_step(batch, recipe_.processor.tokenizer());
    };
    etude::Summary summary = run_trainer(etude::with_loss(model_.module, step, validation_step), recipe_, world, data,
                                         RunFolder<ExportedTask>(content_));
    if (summary.status != etude::Status::preempted && world.rank() == 0 && model_.family != Family::funasr) {
      write_hf_weights(recipe_, model_);
      std::cout << "wrote " << (recipe_.output_dir / model_.weights_file).string() << " from " << recipe_.hf_weights
                << '\n';
    }
    return summary;
  }

 private:
  static std::filesystem::path path_in(etude::Config config) {
    etude::interpolate(config);
    return etude::Section(config).require<std::filesystem::path>("exported_model");
  }

  /// FNV-1a
  static std::string checksum_of(const std::string& bytes) {
    std::uint64_t sum = 0xcbf29ce484222325ULL;
    for (const char byte : bytes) {
      sum = (sum ^ static_cast<unsigned char>(byte)) * 0x100000001b3ULL;
    }
    return std::to_string(sum);
  }

  /// SenseVoice's language, emotion, event and style, from the manifest's fields.
  static etude::TokenIds tags_of(const etude::Utterance& utterance, const etude::Tokenizer& tokenizer) {
    etude::Section fields({utterance.extras()});
    etude::TokenIds ids;
    for (const auto& [field, otherwise] : {std::pair{"text_language", "<|zh|>"},
                                           {"emo_target", "<|NEUTRAL|>"},
                                           {"event_target", "<|Speech|>"},
                                           {"with_or_wo_itn", "<|woitn|>"}}) {
      const auto tag = fields.get<std::string>(field, otherwise);
      const etude::TokenIds tokens = tokenizer.encode(tag);
      if (tokens.size() != 1 || tokens.front() == tokenizer.unknown_id()) {
        fields.fail(field,
                    "is '" + tag + "', which is not one of the tokenizer's tokens: set it to a tag like " + otherwise);
      }
      ids.push_back(tokens.front());
    }
    return ids;
  }

  etude::TokenIds encode(const etude::Utterance& utterance) const {
    const etude::Tokenizer& tokenizer = recipe_.processor.tokenizer();
    etude::TokenIds ids = recipe_.has_tags ? tags_of(utterance, tokenizer) : model_.prefix_ids;
    std::ranges::copy(tokenizer.encode(utterance.target), std::back_inserter(ids));
    std::ranges::copy(model_.suffix_ids, std::back_inserter(ids));
    if (const auto beyond = std::ranges::find_if(ids, [&](auto id) { return id >= model_.vocab_size; });
        beyond != ids.end()) {
      throw etude::InputError(c10::str("the transcript has token ", *beyond, ", but the model has only ",
                                       model_.vocab_size, ": take that token out of it"));
    }
    return ids;
  }

  UnknownTokens count_unknown(const etude::Corpus& corpus) const {
    const etude::Tokenizer& tokenizer = recipe_.processor.tokenizer();
    UnknownTokens found;
    corpus.for_each([&](const etude::Utterance& utterance) {
      const etude::TokenIds ids = tokenizer.encode(utterance.target);
      found.all += std::ssize(ids);
      found.unknown += std::ranges::count(ids, tokenizer.unknown_id().value_or(-1));
      if (found.examples.empty() && found.unknown > 0) {
        found.examples = "the first is at " + utterance.where();
      }
    });
    return found;
  }

  FolderContent describe_folder() const {
    FolderContent content{
        .dir = recipe_.output_dir,
        .files = model_.family == Family::funasr ? recipe_.processor.files() : hugging_face_files(model_),
        .meaning_key = "meaning",
        .ignored_keys = recipe_.rest.ignored_keys(),
        .weights = recipe_.output_dir / "model.pt"};
    nlohmann::json config = recipe_.saved_config(model_);
    content.files["config.yaml"] = etude::to_yaml(config);
    if (model_.family == Family::funasr) {
      nlohmann::json names = recipe_.processor.file_keys();
      names.update({{"config", "config.yaml"}, {"init_param", "model.pt"}});
      content.files["configuration.json"] = nlohmann::json{
          {"framework", "pytorch"},
          {"task", "auto-speech-recognition"},
          {"model", {{"type", "funasr"}}},
          {"file_path_metas", names}}.dump(2);
    } else {
      config["model_conf"] = model_.config;
      content.ignored_keys.insert(content.ignored_keys.end(),
                                  {"model_conf._name_or_path", "model_conf.transformers_version"});
      // from_pretrained would mix an earlier run's files with this run's.
      content.stale_files = {"model.safetensors", "config.json", "adapter_model.safetensors", "adapter_config.json"};
      std::erase_if(content.stale_files, [&](const std::string& name) { return content.files.contains(name); });
    }
    // A file counts by its content, wherever it is.
    config.update(recipe_.processor.file_keys(), /*merge_objects=*/true);
    etude::Facts meaning =
        values_of(config, {"/frontend", "/tokenizer", "/encoder", "/decoder", "/predictor", "/normalize"});
    meaning["model"] = model_.name;
    meaning["the tokens around a transcript"] = nlohmann::json::array({model_.prefix_ids, model_.suffix_ids}).dump();
    if (const auto adapter = content.files.find("adapter_config.json"); adapter != content.files.end()) {
      meaning.merge(values_of(nlohmann::json::parse(adapter->second, nullptr, /*allow_exceptions=*/false),
                              {"/base_model_name_or_path", "/lora_alpha"}));
    }
    for (const auto& [name, bytes] : recipe_.processor.files()) {
      meaning["the checksum of " + name] = checksum_of(bytes);
    }
    content.state = {{"meaning", meaning},
                     {"training", values_of(config, {"/specaug", "/model_conf", "/ctc_conf", "/optim_conf",
                                                     "/scheduler", "/train_conf/use_bf16", "/train_conf/use_fp16",
                                                     "/dataset_conf/pad_multiple"})}};
    return content;
  }

  /// For a model that only Python decodes with. The command that writes Hugging Face's files again reads the saved
  /// config, since the run's own arguments may hold secrets.
  std::vector<std::string> command_for_python(const TrainArguments& arguments,
                                              const std::filesystem::path& weights) const {
    if (model_.family == Family::funasr) {
      return {"python", "-c",
              c10::str("from funasr import AutoModel; print(AutoModel(model=", weights.parent_path(),
                       ", init_param=", weights, R"x().generate("AUDIO.wav")))x")};
    }
    std::vector<std::string> command{arguments.command.front(), "train", "--config",
                                     recipe_.output_dir / "config.yaml"};
    if (arguments.nproc > 1) {
      command.push_back(c10::str("--nproc=", arguments.nproc));
    }
    if (!recipe_.checkpoints.resume) {
      command.emplace_back("++train_conf.resume=true");
    }
    command.push_back("++hf_weights=" + weights.filename().string());
    return command;
  }

  ExportedModel model_;
  ExportedRecipe recipe_;
  bool resumes_ = false;
  FolderContent content_;
  std::string tokens_name_;
};

}  // namespace asr
