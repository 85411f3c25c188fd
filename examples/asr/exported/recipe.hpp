// A config for an exported model, read whole before any work starts.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "asr/exported/inputs.hpp"
#include "asr/exported/toolkits.hpp"
#include "asr/recipe.hpp"
#include "asr/scores.hpp"

namespace asr {

/// Adam's own default of 0.001 suits an adapter, but ruins a pretrained model within a few updates.
inline etude::Config with_fine_tuning_rate(etude::Config config, const ExportedModel& model, Inheritance rules) {
  const auto given = [&](const char* key) { return config.values.value(key, nlohmann::json()); };
  const nlohmann::json options = given("optim_conf");
  const bool is_adam = given("optim").is_null() || given("optim") == "adam" || given("optim") == "adamw";
  const bool lacks_rate = options.is_null() || (options.is_object() && options.value("lr", nlohmann::json()).is_null());
  if (rules == Inheritance::present && model.learning_rate && is_adam && lacks_rate && given("optimizers").is_null()) {
    config.values["optim_conf"]["lr"] = *model.learning_rate;
  }
  return config;
}

/// An earlier export of a model with a decoder has no error rate.
inline etude::Criterion ranking_of(const ExportedModel& model) {
  if (model.has_error_rates()) {
    return {"cer"};
  }
  return model.has_stat("acc") ? etude::Criterion{"acc", etude::Better::higher} : etude::Criterion{};
}

class ExportedRecipe : public Recipe {
 public:
  /// `ranks` is as in ProgramFacts. The model must outlive the recipe.
  ExportedRecipe(const etude::Config& config, const ExportedModel& model, int ranks,
                 Inheritance rules = Inheritance::present)
      : ExportedRecipe(config, model, ranks, rules, toolkit_of(model)) {}

  /// The config to save with the weights.
  nlohmann::json saved_config(const ExportedModel& model) const {
    nlohmann::json config = effective_config(kLoaderKeys);
    config["exported_model"] = std::filesystem::absolute(model.path).lexically_normal().string();
    return toolkit->saved_config(std::move(config));
  }

  std::unique_ptr<Toolkit> toolkit;
  RunProcessor processor;
  /// Submodules, by name. The whole model's name is empty.
  std::vector<std::string> recompute;
  std::vector<std::string> graphed;
  std::optional<etude::SpecAugment> spec_augment;
  etude::ExtraInputs inputs;
  /// By default, as the model's description says.
  std::optional<bool> ignore_case_and_punctuation;

 private:
  ExportedRecipe(const etude::Config& config, const ExportedModel& model, int ranks, Inheritance rules,
                 std::unique_ptr<Toolkit> own_toolkit)
      : Recipe(own_toolkit->with_inherited(with_fine_tuning_rate(config, model, rules), rules),
               {.ranking = ranking_of(model), .ranks = ranks},
               /*default_pad_multiple=*/1),
        toolkit(std::move(own_toolkit)),
        processor(toolkit->processor(rest)),
        recompute(submodules_at("recompute")) {
    if (rest.has("graphed") && !rest.raw("graphed").is_boolean()) {
      graphs = Graphs::parts;
      graphed = submodules_at("graphed");
    } else {
      read_graphed();
      graphed = graphs == Graphs::whole || (graphs == Graphs::automatic && recompute.empty()) ? Keys{""} : Keys{};
    }
    rest.has("exported_model");
    rest.read(kIgnoreCaseKey, ignore_case_and_punctuation);
    toolkit->read_keys(*this, config);
    if (model.limits.has_one_length()) {
      read_one_length(model, rules);
    }
    read_specaug(model);
    inputs = inputs_for({model, processor.tokenizer(), dataset_rest});
    dataset_rest.ignore({"int_pad_value"});  // the model says what it ignores
    dataset_rest.finish();
    rest.finish();
  }

  std::vector<std::string> submodules_at(const std::string& key) {
    if (rest.has(key) && rest.raw(key) == true) {
      rest.fail(key, "must name submodules of an exported model, as in [encoder.encoders.*]");
    }
    return rest.has(key) && rest.raw(key) != false ? rest.get(key, std::vector<std::string>{}) : Keys{};
  }

  void read_one_length(const ExportedModel& model, Inheritance rules) {
    if (data.sampler.batch_type != etude::BatchType::example) {
      dataset_rest.fail("batch_type",
                        "must be example for " + model.name + ", which pads every recording to the same length");
    }
    // FunASR's limits would leave out recordings of 21 to 30 s.
    const etude::LengthLimits none;
    data.limits.max_source_length = dataset_rest.get("max_source_length", none.max_source_length);
    data.limits.max_token_length = dataset_rest.get("max_token_length", none.max_token_length);
    if (rules == Inheritance::released) {
      data.limits.max_target_length = std::min(data.limits.max_target_length, model.limits.tokens.high);
    }
  }

  void read_specaug(const ExportedModel& model) {
    if (!rest.has("specaug")) {
      rest.ignore({"specaug_conf"});
      return;
    }
    bool stacked = false;
    rest.choose("specaug", stacked, {{"SpecAug", false}, {"SpecAugLFR", true}});
    if (model.input_size == 1) {
      rest.fail("specaug", "needs a spectrogram, but " + model.name + " takes the waveform: remove it");
    }
    etude::Section conf = rest.section("specaug_conf");
    etude::SpecAugmentOptions options;
    read_options(conf, options);
    if (!stacked && conf.has("lfr_rate")) {
      conf.fail("lfr_rate", "is for SpecAugLFR: remove it, or set specaug to that");
    }
    conf.finish();
    spec_augment = conf.checked([&] { return etude::SpecAugment(options); });
  }
};

}  // namespace asr
