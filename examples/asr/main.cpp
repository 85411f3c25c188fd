// etude-asr: prepares data for, trains and decodes a speech recogniser: its own Conformer, or an exported one.
#include <CLI/CLI.hpp>
#include <exception>
#include <filesystem>
#include <iostream>
#include <string>

#include "asr/commands.hpp"
#include "asr/console.hpp"
#include "etude/config/secrets.hpp"
#include "etude/parallel/launch.hpp"
#include "support/heap.hpp"
#include "support/malloc_allocator.hpp"
#ifdef ETUDE_WITH_FFMPEG
#include "etude/speech/ffmpeg.hpp"
#endif

namespace {

void add_corpus_options(CLI::App& command, etude::CorpusOptions& options) {
  command.add_option("--index-dir", options.index_dir, "Where indexes are kept [.etude-index, beside each corpus]");
  command.add_flag("--use-features", options.use_features, "Take stored features where there is audio too");
  command
      .add_option("--text-column", options.text_columns,
                  "A table's column of transcripts; repeat it for several tables")
      ->allow_extra_args(false);
}

CLI::App* add_convert(CLI::App& app, asr::ConvertArguments& arguments) {
  CLI::App* convert = app.add_subcommand("convert", "Write a run's weights into the file that a runtime serves");
  convert->add_option("--model-dir", arguments.model_dir, "The output_dir of a training run")->required();
  convert->add_option("--weights", arguments.weights,
                      "A weights file, or its name in the model's folder [the recommended weights]");
  convert->add_option("--exported-model", arguments.exported_model, "The run's .pt2 file, if it has moved");
  CLI::App* target = convert->add_option_group("Target")->require_option(1);
  CLI::Option* into = target->add_option("--into", arguments.into,
                                         "A served ONNX or TorchScript file; repeat it for each of a model's");
  target->add_option("--to", "ggml: a new file of Whisper for whisper.cpp")->check(CLI::IsMember({"ggml"}));
  convert->add_option("--init-param", arguments.init_params, "The run's init_param, if it has moved")->needs(into);
  convert->add_option("-o,--output", arguments.output, "The file to write, or the folder for several")->required();
  return convert;
}

/// A command's status, if all that the command has printed has arrived.
int if_printed(int status) {
  if (!std::cout.flush()) {
    throw etude::Error("the output could not be written: check where it goes, and the free space there");
  }
  return status;
}

int run_command(int argc, char** argv) {
  CLI::App app("Trains and runs a speech recogniser: its own Conformer, or a model from etude-export.", "etude-asr");
  app.set_version_flag("--version", etude::kVersion);
  app.require_subcommand(1);
  app.failure_message([](const CLI::App* /*app*/, const CLI::Error& error) {
    return etude::cut_at_secret(error.what()) + "\nRun with --help for more information.\n";
  });

  std::string corpus;
  std::string source;
  std::string out;
  CLI::App* prepare = app.add_subcommand("prepare", "Write train.jsonl, dev.jsonl and test.jsonl for a corpus");
  prepare->add_option("CORPUS", corpus, "The corpus's name")->required()->check(CLI::IsMember({"an4"}));
  prepare->add_option("SOURCE_DIR", source, "The corpus's folder")->required();
  prepare->add_option("OUT_DIR", out, "Where to write the manifests")->required();

  asr::TrainArguments training{.command = etude::own_command(argc, argv)};
  CLI::App* train = app.add_subcommand("train", "Train a model from a recipe");
  train->add_option("--config", training.config, "The recipe, in YAML")->required();
  train->add_option("--nproc", training.nproc, "Train on this many ranks on this machine [1]")
      ->check(CLI::Range(1, 4096));
  train->add_flag("--dry-run", training.dry_run, "Walk the data without the model, and report on it");
  train->add_option("OVERRIDES", training.overrides, "Changes to the recipe, such as ++train_conf.max_epoch=5");

  asr::DecodeArguments decoding;
  CLI::App* decode = app.add_subcommand("decode", "Transcribe recordings, and score those that have a transcript");
  CLI::Option* model_dir = decode->add_option("--model-dir", decoding.model_dir, "The output_dir of a training run");
  decode
      ->add_option("--weights", decoding.weights,
                   "A weights file, or its name in the model's folder [the recommended weights]")
      ->needs(model_dir);
  decode->add_option("--exported-model", decoding.exported_model,
                     "The run's .pt2 file, if it has moved; without --model-dir, a file to decode with as it is");
  decode->add_flag("--json", decoding.json, "Print one JSON object with cer, wer and hypotheses");
  decode->add_option("--show", decoding.show, "Print only this many transcripts, evenly spaced");
  asr::SearchOptions& search = decoding.search;
  CLI::Option* lm = decode->add_option("--lm", search.lm, "Search with an n-gram model of this manifest's transcripts");
  const auto add_for_lm = [&](const char* name, auto& value, const char* help, const CLI::Range& range) {
    decode->add_option(name, value, help)->capture_default_str()->check(range)->needs(lm);
  };
  add_for_lm("--lm-order", search.lm_order, "Its n, in characters", CLI::Range(1, 32));
  add_for_lm("--lm-weight", search.lm_weight, "What its log-probabilities are multiplied by", CLI::Range(0.0, 5.0));
  add_for_lm("--token-bonus", search.token_bonus, "Added to a score for each character", CLI::Range(-10.0, 10.0));
  decode
      ->add_option("--beam-size", decoding.beam_size,
                   "The hypotheses of an attention decoder [greedy], or with --lm [32]")
      ->check(CLI::Range(1, 1024));
  decode->add_option("--ctc-weight", decoding.ctc_weight, "The CTC head's share in a decoder's beam [the toolkit's]")
      ->check(CLI::Range(0.0, 1.0));
  decode->add_option("--language", decoding.language, "Whisper's language for utterances that name none");
  decode->add_option("--window", decoding.window_seconds, "Cut longer recordings into windows of at most these seconds")
      ->check(CLI::Range(0.5, 3600.0));
  decode->add_flag_function(
      "--ignore-case-and-punctuation,!--keep-case-and-punctuation",
      [&](std::int64_t count) { decoding.ignore_case_and_punctuation = count > 0; },
      "How to score [as the run's validation did]");
  decode->add_option("MANIFEST_OR_AUDIO", decoding.inputs, "Manifests, Kaldi folders, shards, or audio files")
      ->required();
  add_corpus_options(*decode, decoding.corpus);

  asr::ConvertArguments converting;
  const CLI::App* convert = add_convert(app, converting);

  asr::IndexArguments indexing;
  CLI::App* index = app.add_subcommand("index", "Index corpora ahead of training, and list what is unreadable");
  index->add_option("CORPUS", indexing.corpora, "Anything that train_data_set_list may name")->required();
  add_corpus_options(*index, indexing.options);
  index->add_option("--workers", indexing.options.num_workers, "The threads that read")
      ->capture_default_str()
      ->check(CLI::Range(0, 1024));

  std::string run_dir;
  bool json = false;
  CLI::App* inspect = app.add_subcommand("inspect", "List a run's checkpoints with their scores, and verify them");
  inspect->add_option("DIR", run_dir, "The output_dir of a training run")->required();
  inspect->add_flag("--json", json, "Print one JSON list");

  std::vector<std::string> run_dirs;
  std::string page = "report.html";
  CLI::App* report =
      app.add_subcommand("report", "Write one HTML page with the curves, checkpoints and warnings of runs");
  report->add_option("DIR", run_dirs, "The output_dir of each run")->required();
  report->add_option("-o,--output", page, "The file to write")->capture_default_str();

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? if_printed(0) : asr::kBadInput;
  }
  if (*train) {
    return asr::train(training);  // whose result is in its folder, whatever becomes of the console
  }
  if (*prepare) {
    return if_printed(asr::prepare_an4(source, out));
  }
  if (*report) {
    return if_printed(asr::report(run_dirs, page));
  }
  if (*convert) {
    return if_printed(asr::convert(converting));
  }
  if (*index) {
    return if_printed(asr::index(indexing));
  }
  return if_printed(*inspect ? asr::inspect(run_dir, json) : asr::decode(decoding));
}

}  // namespace

int main(int argc, char** argv) {
#ifdef ETUDE_WITH_FFMPEG
  etude::use_ffmpeg();
#endif
  support::keep_freed_memory();
  support::MallocAllocator::install();
  try {
    return run_command(argc, argv);
  } catch (const std::exception& error) {
    const bool about_files = dynamic_cast<const std::filesystem::filesystem_error*>(&error) != nullptr;
    const std::string fix = about_files ? "; check the folder's permissions and free space" : "";
    asr::print_error(etude::message_of(error) + fix);
    return dynamic_cast<const etude::InputError*>(&error) != nullptr ? asr::kBadInput : asr::kFailed;
  }
}
