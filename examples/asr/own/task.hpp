// Trains the program's own model, whose tokens and feature statistics come from the training data.
#pragma once

#include "asr/own/alphabet.hpp"
#include "asr/own/recipe.hpp"
#include "asr/own/trained_with.hpp"
#include "asr/task.hpp"
#include "etude/config/yaml.hpp"

namespace asr {

class OwnTask final : public Task {
 public:
  static constexpr const char* kStateName = TrainedWith::kStateName;

  /// `ranks` is as in ProgramFacts.
  OwnTask(const etude::Config& config, const std::filesystem::path& file, int ranks) : recipe_(config, file, ranks) {}

  Recipe& recipe() override { return recipe_; }
  std::optional<etude::Notice> caveat(bool resumes) const override { return recipe_.check_model_key(resumes); }
  ModelTraits traits() const override { return {.recomputes = recipe_.architecture.model.recompute}; }

  etude::SpeechDataset open(const std::vector<etude::CorpusSpec>& corpora,
                            etude::SpeechDatasetOptions options) const override {
    options.count_frontend_frames = true;
    return {corpora, std::make_shared<etude::Fbank>(recipe_.architecture.fbank), options};
  }

  etude::SpeechPipeline prepare(const etude::SpeechDataset& train,
                                const std::optional<etude::CheckpointState>& resumed) override {
    const nlohmann::json saved =
        resumed && resumed->states.contains(kStateName) ? resumed->states.at(kStateName) : nlohmann::json();
    alphabet_ = alphabet_of(train);
    // Weights that were trained on transcripts that were not normalised have other tokens, and keep them.
    const nlohmann::json written = alphabet_.tokens(/*as_written=*/true).symbols();
    const auto has_written = [&](const etude::PretrainedOptions& start) {
      return TrainedWith(start.path).tokens() == written;
    };
    const bool as_written =
        alphabet_.has_two_forms() &&
        (saved.is_null() ? std::ranges::any_of(recipe_.pretrained, has_written) : saved.at("tokens") == written);
    // A resumed run's weights were trained with the saved statistics, whatever the data or the machine gives now.
    // A dry run has not checked that those statistics fit the front end.
    profile_ = {
        alphabet_.tokens(as_written),
        saved.is_null() || recipe_.no_forward_run ? train.cmvn() : etude::Cmvn{saved.at("mean"), saved.at("std")},
        as_written};
    torch::manual_seed(recipe_.fit.seed);
    model_ = AsrModel(recipe_.architecture.model, profile_->tokens);
    etude::freeze(model_, recipe_.freeze);
    return {.encode = [this](const etude::Utterance& utterance) { return profile_->encode(utterance.target); },
            .pad_id = etude::AlphabetTokenizer::kBlank,
            .normalize = profile_->cmvn,
            .min_frames = AsrModelImpl::min_frames,
            .augment = recipe_.augment,
            .pad_multiple = recipe_.pad_multiple,
            .name = as_written ? "etude-asr, as written" : "etude-asr"};
  }

  UnknownTokens review(const etude::SpeechDataset& dataset, bool training,
                       std::vector<etude::Notice>& notices) override {
    if (training && profile_->as_written) {
      notices.push_back({.kind = etude::NoticeKind::warning,
                         .message = "the transcripts are not normalised, since the weights have tokens for their "
                                    "characters as they were written"});
    }
    const Alphabet alphabet = training ? alphabet_ : alphabet_of(dataset);
    if (const std::optional<std::string> warning = alphabet.controls_warning(); warning && !profile_->as_written) {
      notices.push_back({.kind = etude::NoticeKind::warning, .message = recipe_.data_name(training) + ": " + *warning});
    }
    return alphabet.unknown_to(profile_->tokens);
  }

  /// A head that was trained on another alphabet of the same size would fit, and give other letters.
  etude::LoadReport load_weights(const etude::PretrainedOptions& options) override {
    etude::LoadReport report = etude::load_pretrained(model_, options);
    const TrainedWith origin(report.path);
    const nlohmann::json theirs = origin.tokens();
    if (std::ranges::count(report.loaded, "head.weight") > 0 && theirs.is_array() &&
        theirs != profile_->tokens.symbols()) {
      throw etude::InputError(report.path + " was trained on other characters than these transcripts have, as " +
                              origin.tokens_file().string() +
                              " shows: start with a new output layer, by ++excludes=head");
    }
    if (!options.ignore_init_mismatch && origin.has_architecture()) {
      const std::string changed =
          changes(origin.architecture().hidden_settings(), recipe_.architecture.hidden_settings());
      if (!changed.empty()) {
        throw etude::InputError(report.path + " was trained with other settings: " + changed +
                                ". Undo that, or set ignore_init_mismatch to true");
      }
    }
    return report;
  }

  etude::ModuleView module() const override { return etude::ModuleView(model_); }

  etude::Summary fit(const etude::World& world, const Loaders& data, Opening opening) override {
    const nlohmann::json config = recipe_.effective_config();
    FolderContent content{
        .dir = recipe_.output_dir,
        .files = profile_->files(),
        .state = {{"model", values_of(config, {"/frontend_conf", "/encoder_conf", "/head", "/transducer_conf"})},
                  {"training",
                   values_of(config, {"/specaug_conf", "/model_conf", "/optim_conf", "/scheduler",
                                      "/train_conf/use_bf16", "/train_conf/use_fp16", "/dataset_conf/pad_multiple"})},
                  {"tokens", profile_->tokens.symbols()},
                  {"mean", profile_->cmvn.mean},
                  {"std", profile_->cmvn.deviation}},
        .meaning_key = "model",
        .ignored_keys = recipe_.rest.ignored_keys(),
        .weights = recipe_.output_dir,
        .opening = std::move(opening)};
    if (recipe_.architecture.model.ignore_case_and_punctuation) {
      content.state["model"][kIgnoreCaseKey] = "true";  // it changes the ranking
      content.opening.notices.push_back({.message = kIgnoresCase});
    }
    content.files["config.yaml"] = etude::to_yaml(config);
    return run_trainer(model_, recipe_, world, data, RunFolder<OwnTask>(std::move(content)));
  }

 private:
  static Alphabet alphabet_of(const etude::SpeechDataset& dataset) {
    Alphabet all;
    dataset.for_each_corpus([&](const etude::Corpus& corpus) {
      all.add_saved(corpus.cached("etude-asr's alphabet", [&] {
        Alphabet own;
        corpus.for_each([&](const etude::Utterance& utterance) { own.add(utterance); });
        return own.saved();
      }));
    });
    return all;
  }

  OwnRecipe recipe_;
  Alphabet alphabet_;
  std::optional<DataProfile> profile_;
  AsrModel model_{nullptr};
};

}  // namespace asr
