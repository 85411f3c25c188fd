// Trains a model from etude-export, into a folder that the model's own toolkit loads.
#pragma once

#include "asr/exported/checksum.hpp"
#include "asr/exported/load_into.hpp"
#include "asr/exported/own_export.hpp"
#include "asr/exported/recipe.hpp"
#include "asr/exported/targets.hpp"
#include "asr/exported/validation_scores.hpp"
#include "asr/task.hpp"
#include "etude/config/yaml.hpp"

namespace asr {

class ExportedTask final : public Task {
 public:
  static constexpr const char* kStateName = kExportedStateName;

  /// `ranks` is as in ProgramFacts.
  ExportedTask(const etude::Config& config, int ranks)
      : config_(config),
        ranks_(ranks),
        model_(path_in(config)),
        recipe_(config, model_, ranks),
        scores_(model_, recipe_.processor.parts, recipe_.ignore_case_and_punctuation) {
    etude::freeze(model_.module, recipe_.freeze);
    model_.module->recompute(recipe_.recompute);
    model_.module->graphed(recipe_.graphed);
    if (!etude::can_decode(model_.module)) {
      recipe_.console.command_for = recipe_.toolkit->command();
    }
  }

  Recipe& recipe() override { return recipe_; }

  ModelTraits traits() const override {
    return {.why_no_padding = model_.hears_padding ? "this model takes padding for sound" : "",
            .can_be_captured = !model_.module->reads_values(),
            .recomputes = !recipe_.recompute.empty(),
            .has_one_length = model_.limits.has_one_length(),
            .takes_working_dtype = recipe_.toolkit->takes_working_dtype(),
            .skips_layers = model_.module->skips_layers()};
  }

  etude::SpeechDataset open(const std::vector<etude::CorpusSpec>& corpora,
                            etude::SpeechDatasetOptions options) const override {
    if (etude::has_earlier_rules(options.stored_run)) {
      options.data.limits = ExportedRecipe(config_, model_, ranks_, Inheritance::released).data.limits;
    }
    return {corpora, recipe_.processor.parts.frontend(), std::move(options)};
  }

  etude::SpeechPipeline prepare(const etude::SpeechDataset& train,
                                const std::optional<etude::CheckpointState>& resumed) override {
    resumes_ = resumed.has_value();
    released_ = resumed && etude::has_earlier_rules(resumed->train_data);
    if (released_) {
      ExportedRecipe stored(config_, model_, ranks_, Inheritance::released);
      recipe_.optimizer = std::move(stored.optimizer);
      recipe_.scheduler = std::move(stored.scheduler);
      recipe_.resolved = std::move(stored.resolved);
    } else {
      adapt_earlier_export();
    }
    content_ = describe_folder();
    // The tokens follow from the settings and the files that make the model's meaning.
    std::string settings = c10::str(content_.state.at("meaning").dump(), recipe_.toolkit->has_tags(), released_,
                                    model_.module->metadata().dump());
    for (const auto& [name, bytes] : model_.module->files()) {
      settings += checksum_of(bytes);
    }
    tokens_name_ = "etude-asr " + checksum_of(settings);
    recipe_.toolkit->prepare(content_, prompts_in(train), resumes_);
    return {.encode = targets(),
            .pad_id = model_.pad_id,
            .min_frames = std::bind_front(&InputLimits::frames_for, model_.limits),
            .spec_augment = recipe_.spec_augment,
            .pad_multiple = recipe_.pad_multiple,
            .name = tokens_name_,
            .max_frames = model_.limits.frames.high,
            .max_tokens = model_.limits.tokens.high,
            .inputs = recipe_.inputs};
  }

  UnknownTokens review(const etude::SpeechDataset& dataset, bool training,
                       std::vector<etude::Notice>& /*notices*/) override {
    if (!training) {
      prompts_in(dataset);
      if (!released_) {  // a stored run may rank by a word error rate
        scores_.check_words(dataset);
      }
    }
    UnknownTokens total;
    dataset.for_each_corpus([&](const etude::Corpus& corpus) {
      const UnknownTokens own = cached(corpus, "the unknown tokens", [&] {
        UnknownTokens found;
        corpus.for_each(
            [&](const etude::Utterance& each) { count_unknown(each, recipe_.processor.tokenizer(), found); });
        return found;
      });
      total = {total.all + own.all, total.unknown + own.unknown, total.unknown > 0 ? total.examples : own.examples};
    });
    return total;
  }

  std::optional<std::string> pretrained_weights() const override {
    return model_.is_pretrained ? std::optional(checksum_of(module())) : std::nullopt;
  }

  etude::LoadReport load_weights(const etude::PretrainedOptions& options) override {
    return load_start_into(model_, options);
  }

  etude::ModuleView module() const override { return etude::ModuleView(model_.module); }

  etude::Summary fit(const etude::World& world, const Loaders& data, Opening opening) override {
    if (model_.lacks_terms && recipe_.fit.accum_grad * world.size() > 1) {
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
    if (data.valid && scores_.ignores_case_and_punctuation()) {
      opening.notices.push_back({.message = kIgnoresCase});
    }
    content_.opening = std::move(opening);
    const auto step = [this](etude::ExportedModule&, const etude::SpeechBatch& batch) { return model_.step(batch); };
    const auto validation_step = [this](etude::ExportedModule&, const etude::SpeechBatch& batch) {
      etude::StepOutput output = model_.validation_step(batch);
      scores_.add(batch, output);
      return output;
    };
    etude::Summary summary = run_trainer(etude::with_loss(model_.module, step, validation_step), recipe_, world, data,
                                         RunFolder<ExportedTask>(content_));
    if (summary.status != etude::Status::preempted && world.rank() == 0) {
      recipe_.toolkit->finish(summary);
    }
    return summary;
  }

 private:
  static std::filesystem::path path_in(etude::Config config) {
    etude::interpolate(config);
    return etude::Section(config).require<std::filesystem::path>("exported_model");
  }

  /// Does what `etude-export` now does itself.
  void adapt_earlier_export() const {
    if (model_.has_whisper_prompt) {
      require_known_language(model_, recipe_.processor.tokenizer());
    }
    for (const auto& [name, parameter] : module().parameters()) {
      if (std::ranges::count(model_.unused_parameters, name) > 0) {
        parameter.set_requires_grad(false);
      }
    }
  }

  Targets targets() const { return {&model_, &recipe_.processor.tokenizer(), recipe_.toolkit->has_tags(), released_}; }

  /// A finding about a corpus's transcripts, which is kept beside the corpus's index.
  template <class Find>
  nlohmann::json cached(const etude::Corpus& corpus, const std::string& what, const Find& find) const {
    return nlohmann::json::parse(
        corpus.cached(what + " of " + tokens_name_, [&] { return json_line(nlohmann::json(find())); }));
  }

  /// Whisper's prompts in a data set. Throws InputError for a language that the model lacks.
  std::set<etude::TokenIds> prompts_in(const etude::SpeechDataset& dataset) const {
    std::set<etude::TokenIds> prompts;
    if (model_.has_whisper_prompt) {
      dataset.for_each_corpus([&](const etude::Corpus& corpus) {
        const nlohmann::json own = cached(corpus, "the prompts", [&] { return targets().prompts_in(corpus); });
        prompts.merge(own.get<std::set<etude::TokenIds>>());
      });
    }
    return prompts;
  }

  FolderContent describe_folder() const {
    FolderContent content{.dir = recipe_.output_dir,
                          .meaning_key = "meaning",
                          .ignored_keys = recipe_.rest.ignored_keys(),
                          .weights = recipe_.output_dir};
    nlohmann::json config = recipe_.saved_config(model_);
    content.files["config.yaml"] = etude::to_yaml(config);
    recipe_.toolkit->describe_folder(recipe_.processor, content, config);
    etude::Facts meaning = values_of(
        config, {"/frontend", "/tokenizer", "/encoder", "/decoder", "/seaco_decoder", "/predictor", "/normalize"});
    meaning["model"] = model_.name;
    if (scores_.ignores_case_and_punctuation() != model_.ignores_case_and_punctuation &&
        etude::can_decode(model_.module)) {
      meaning[kIgnoreCaseKey] = scores_.ignores_case_and_punctuation() ? "true" : "false";  // it changes the ranking
    }
    meaning["the tokens around a transcript"] = nlohmann::json::array({model_.prefix_ids, model_.suffix_ids}).dump();
    if (const auto adapter = content.files.find("adapter_config.json"); adapter != content.files.end()) {
      meaning.merge(values_of(nlohmann::json::parse(adapter->second, nullptr, /*allow_exceptions=*/false),
                              {"/base_model_name_or_path", "/lora_alpha"}));
    }
    for (const auto& [name, bytes] : recipe_.processor.files) {
      meaning["the checksum of " + name] = checksum_of(bytes);
    }
    content.state = {{"meaning", meaning},
                     {"training", values_of(config, {"/specaug", "/model_conf", "/ctc_conf", "/optim_conf",
                                                     "/scheduler", "/train_conf/use_bf16", "/train_conf/use_fp16",
                                                     "/dataset_conf/pad_multiple"})}};
    return content;
  }

  etude::Config config_;
  int ranks_;
  ExportedModel model_;
  ExportedRecipe recipe_;
  ValidationScores scores_;
  bool resumes_ = false;
  /// Whether the run resumes one that release 544e3c4 began.
  bool released_ = false;
  FolderContent content_;
  std::string tokens_name_;
};

}  // namespace asr
