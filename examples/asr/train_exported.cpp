// `etude-asr train` with `exported_model`
#include <iostream>
#include <optional>

#include "asr/exported/folder.hpp"
#include "asr/training.hpp"

namespace asr {
namespace {

/// SenseVoice's language, emotion, event and style, from the manifest's fields.
etude::TokenIds tags_of(const etude::Utterance& utterance, const etude::Tokenizer& tokenizer) {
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

/// It refers to the recipe and the model.
etude::SpeechPipeline pipeline_of(const ExportedRecipe& recipe, const ExportedModel& model) {
  const auto encode = [&](const etude::Utterance& utterance) {
    const etude::Tokenizer& tokenizer = recipe.processor.tokenizer();
    etude::TokenIds ids = recipe.has_tags ? tags_of(utterance, tokenizer) : model.prefix_ids;
    std::ranges::copy(tokenizer.encode(utterance.target), std::back_inserter(ids));
    std::ranges::copy(model.suffix_ids, std::back_inserter(ids));
    if (const auto beyond = std::ranges::find_if(ids, [&](auto id) { return id >= model.vocab_size; });
        beyond != ids.end()) {
      throw etude::InputError(c10::str("the transcript has token ", *beyond, ", but the model has only ",
                                       model.vocab_size, ": take that token out of it"));
    }
    return ids;
  };
  return {.encode = encode,
          .pad_id = model.pad_id,
          .spec_augment = recipe.spec_augment,
          .pad_multiple = recipe.pad_multiple};
}

/// Adds what is doubtful about a data set.
void warn_of(const etude::SpeechDataset& dataset, const etude::Tokenizer& tokenizer,
             std::vector<etude::Notice>& notices) {
  std::int64_t all = 0;
  std::int64_t unknown = 0;
  std::string first;
  dataset.for_each(
      [&](const etude::Utterance& utterance) {
        const etude::TokenIds ids = tokenizer.encode(utterance.target);
        all += std::ssize(ids);
        unknown += std::ranges::count(ids, tokenizer.unknown_id().value_or(-1));
        first = first.empty() && unknown > 0 ? utterance.where() : first;
      },
      /*at_most=*/20000);
  if (unknown > 0) {
    notices.push_back(
        {.kind = etude::NoticeKind::warning,
         .message = c10::str(unknown, " of the transcripts' ", all, " tokens are unknown to the tokenizer, the ",
                             "first at ", first, ". Write the transcripts in its case and punctuation")});
  }
  std::ranges::copy(dataset.notices(), std::back_inserter(notices));
}

/// Only rank 0 looks: NFS would go on telling the other machines that a folder which they had not found is not there.
bool broadcast_resumes(const etude::CheckpointOptions& saving, const etude::World& world) {
  const bool resumes =
      world.rank() == 0 && saving.resume && (!saving.resume_from.empty() || etude::has_checkpoint(saving.dir));
  return etude::Communicator(world).broadcast_object(resumes);
}

/// For a model that only Python decodes with. The command that writes Hugging Face's files again reads the saved
/// config, since the run's own arguments may hold secrets.
std::vector<std::string> command_for_python(const ExportedModel& model, const ExportedRecipe& recipe,
                                            const TrainArguments& arguments, const std::filesystem::path& weights) {
  if (model.family == Family::funasr) {
    return {"python", "-c",
            c10::str("from funasr import AutoModel; print(AutoModel(model=", weights.parent_path(),
                     ", init_param=", weights, R"x().generate("AUDIO.wav")))x")};
  }
  std::vector<std::string> command{arguments.command.front(), "train", "--config", recipe.output_dir / "config.yaml"};
  if (arguments.nproc > 1) {
    command.push_back(c10::str("--nproc=", arguments.nproc));
  }
  if (!recipe.checkpoints.resume) {
    command.emplace_back("++train_conf.resume=true");
  }
  command.push_back("++hf_weights=" + weights.filename().string());
  return command;
}

int fit_exported(ExportedRecipe& recipe, const ExportedModel& model, const etude::World& world) {
  const etude::Tokenizer& tokenizer = recipe.processor.tokenizer();
  const etude::SpeechPipeline pipeline = pipeline_of(recipe, model);
  std::optional<etude::SpeechDataset> valid_set;
  if (recipe.valid_data_set_list) {
    valid_set.emplace(*recipe.valid_data_set_list, recipe.processor.frontend(),
                      recipe.dataset_options(/*training=*/false));
  }
  const etude::SpeechDataset train_set(recipe.train_corpora, recipe.processor.frontend(),
                                       recipe.dataset_options(/*training=*/true));
  Loaders data{train_set.for_training(pipeline), std::nullopt};
  std::vector<etude::Notice> notices = recipe.notices();
  warn_of(train_set, tokenizer, notices);
  if (valid_set) {
    data.valid.emplace(valid_set->for_validation(pipeline));
    warn_of(*valid_set, tokenizer, notices);
  }
  if (recipe.no_forward_run) {
    return world.rank() == 0 ? dry_run(recipe, data, notices) : 0;
  }

  const bool resumes = broadcast_resumes(recipe.checkpoints, world);
  if (model.lacks_terms() && recipe.fit.accum_grad * world.size() > 1) {
    const std::string problem = model.path.string() +
                                " lacks the terms of its loss, so an update differs from one on its batches joined. "
                                "Export the model again, with `etude-export funasr CONFIG " +
                                model.path.string() + "`";
    if (!resumes && recipe.checkpoints.mirror.remote.empty()) {  // a mirror may hold a run to go on with
      throw etude::InputError(problem);
    }
    notices.push_back({.kind = etude::NoticeKind::warning, .message = problem});
  }
  if (!resumes) {
    for (const etude::PretrainedOptions& options : recipe.pretrained) {
      notices.push_back(etude::load_pretrained(model.module, options).notice());
    }
  }
  notices.push_back({.message = "the model is the " + model.name + " in " + model.path.string()});
  const auto step = [&](etude::ExportedModule&, const etude::SpeechBatch& batch) { return model.step(batch); };
  const auto validation_step = [&](etude::ExportedModule&, const etude::SpeechBatch& batch) {
    return model.validation_step(batch, tokenizer);
  };
  const int status = run_trainer(etude::with_loss(model.module, step, validation_step), recipe, world, data,
                                 ExportedFolder(recipe, model, std::move(notices)));
  if (status == 0 && world.rank() == 0 && model.family != Family::funasr) {
    write_hf_weights(recipe, model);
    std::cout << "wrote " << (recipe.output_dir / model.weights_file).string() << " from " << recipe.hf_weights << '\n';
  }
  return status;
}

}  // namespace

int train_exported(const TrainArguments& arguments, const etude::Config& config) {
  etude::Config resolved = config;
  etude::interpolate(resolved);
  std::optional<ExportedModel> model(etude::Section(resolved).require<std::filesystem::path>("exported_model"));
  ExportedRecipe recipe(config, *model, arguments.nproc > 1 ? arguments.nproc : 0);
  recipe.no_forward_run = recipe.no_forward_run || arguments.dry_run;
  etude::freeze(model->module, recipe.freeze);
  model->module->recompute(recipe.recompute);
  model->module->graphed(recipe.graphed);
  if (arguments.nproc > 1 && !etude::is_launched() && !recipe.no_forward_run) {
    model.reset();  // each rank loads its own
    return launch(arguments);
  }
  const etude::World world = etude::World::from_env(recipe.join);
  recipe.backend.apply(world.device());
  if (!model->has_ctc()) {
    recipe.console.command_for = std::bind_front(command_for_python, std::cref(*model), std::cref(recipe), arguments);
  }
  return with_data_options(recipe, world, [&] { return fit_exported(recipe, *model, world); });
}

}  // namespace asr
