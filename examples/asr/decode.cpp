// `etude-asr decode`
#include <algorithm>
#include <cctype>
#include <iomanip>
#include <iostream>
#include <set>

#include "asr/chosen_weights.hpp"
#include "asr/commands.hpp"
#include "asr/corpora.hpp"
#include "asr/exported/recognizer.hpp"
#include "asr/own/recognizer.hpp"
#include "asr/scores.hpp"
#include "etude/report/printable.hpp"

namespace asr {
namespace {

namespace fs = std::filesystem;

/// Whether the run has read stored features at the scale that their files have.
bool has_unscaled_features(const fs::path& model_dir) {
  const std::vector<etude::CheckpointInfo> all = !model_dir.empty() && etude::has_checkpoint(model_dir)
                                                     ? etude::list_checkpoints(model_dir)
                                                     : std::vector<etude::CheckpointInfo>{};
  const auto whole = std::ranges::find(all, "", &etude::CheckpointInfo::problem);
  return whole != all.end() && etude::has_earlier_rules(etude::read_checkpoint_state(whole->path).value().train_data);
}

std::vector<etude::Utterance> read_corpus(const fs::path& path, etude::CorpusOptions options,
                                          const fs::path& model_dir) {
  std::vector<etude::Utterance> utterances;
  const auto add = [&](const etude::Utterance& utterance) { utterances.push_back(utterance); };
  for_each_utterance(path, options, add);
  const auto is_stored = [](const etude::Utterance& utterance) { return utterance.kind != etude::SourceKind::audio; };
  if (std::ranges::any_of(utterances, is_stored) && has_unscaled_features(model_dir)) {
    utterances.clear();
    options.reader_version = 1;
    for_each_utterance(path, options, add);
  }
  return utterances;
}

/// A recording that is named directly has its path as its key.
std::vector<etude::Utterance> read_inputs(const DecodeArguments& arguments) {
  etude::CorpusOptions options = arguments.corpus;
  options.require_target = false;
  options.on_progress = etude::ProgressBar();
  std::vector<etude::Utterance> utterances;
  for (const std::string& input : arguments.inputs) {
    std::string extension = fs::path(input).extension().string();
    std::ranges::transform(extension, extension.begin(), [](unsigned char c) { return std::tolower(c); });
    static const std::set<std::string> manifests{".jsonl", ".json", ".gz",  ".list", ".scp",
                                                 ".txt",   ".tar",  ".csv", ".tsv",  ".parquet"};
    if (manifests.contains(extension) || fs::is_directory(input)) {
      std::ranges::move(read_corpus(input, options, arguments.model_dir), std::back_inserter(utterances));
    } else {
      utterances.push_back({.key = input,
                            .source = input,
                            .has_target = false,
                            .kind = extension == ".npy" ? etude::SourceKind::features : etude::SourceKind::audio});
    }
  }
  std::set<std::string> keys;
  for (etude::Utterance& utterance : utterances) {
    if (!utterance.has_key && keys.contains(utterance.key)) {
      utterance.key = utterance.where();
    }
    if (!keys.insert(utterance.key).second) {
      throw etude::InputError(utterance.where() + ": an earlier input has the key '" + utterance.key +
                              "' too: decode them apart");
    }
  }
  return utterances;
}

Recognizer recognizer_of(const DecodeArguments& arguments, const fs::path& weights) {
  if (arguments.model_dir.empty()) {
    return recognizer_of_export(arguments);
  }
  const std::optional<etude::Config> config = exported_config(arguments, weights);
  return config ? recognizer_of_run(arguments, *config, weights) : own_recognizer(arguments, weights);
}

/// Up to `count` places among `size`.
std::vector<std::size_t> evenly_spaced(std::size_t size, std::size_t count) {
  std::vector<std::size_t> places(std::min(count, size));
  for (std::size_t turn = 0; turn < places.size(); ++turn) {
    places[turn] = turn * size / places.size();
  }
  return places;
}

struct Results {
  std::vector<std::string> hypotheses{};
  etude::ErrorCounts errors{};
  /// Whether the model can write the spaces between the transcripts' words.
  bool has_words = true;
  bool ignores_case_and_punctuation = false;
};

/// `warns` names the utterances that were not decoded whole.
Results transcribe_all(const Recognizer& model, const std::vector<etude::Utterance>& utterances, bool warns) {
  Results results{.ignores_case_and_punctuation = model.ignores_case_and_punctuation};
  etude::ProgressTask task(etude::ProgressBar(), "decoding");
  model.transcribe(utterances, [&](std::size_t index, const etude::Transcript& transcript) {
    const etude::Utterance& utterance = utterances[index];
    results.hypotheses.push_back(transcript.text);
    if (warns && transcript.windows != 1) {
      std::cerr << etude::printable(
          transcript.windows == 0
              ? "warning: " + utterance.key +
                    " is silent, or shorter than the model takes, so its hypothesis is empty\n"
              : c10::str(utterance.key, " is long, and was decoded in ", transcript.windows, " windows\n"));
    }
    if (utterance.has_target) {
      results.errors.add(model.normalize(utterance.target), model.normalize(transcript.plain));
      results.has_words = results.has_words && !joins_words(utterance.target, model.normalize);
    }
    task.advance(1, std::ssize(utterances));
  });
  return results;
}

void print_json(const std::vector<etude::Utterance>& utterances, const Results& results, const fs::path& weights) {
  nlohmann::json by_key = nlohmann::json::object();
  for (std::size_t i = 0; i < utterances.size(); ++i) {
    by_key[utterances[i].key] = results.hypotheses[i];
  }
  // With no references the rates are not finite, which JSON writes as null.
  std::cout << json_line({{"cer", results.errors.cer()},
                          {"wer", results.has_words ? nlohmann::json(results.errors.wer()) : nullptr},
                          {kIgnoreCaseKey, results.ignores_case_and_punctuation},
                          {"hypotheses", by_key},
                          {"weights", weights.string()}});
}

void print_text(const std::vector<etude::Utterance>& utterances, const Results& results, std::size_t show) {
  for (const std::size_t i : evenly_spaced(utterances.size(), show)) {
    std::cout << etude::printable(utterances[i].key) << '\n';
    if (utterances[i].has_target) {
      std::cout << "  reference   " << etude::printable(etude::collapse_spaces(utterances[i].target)) << '\n';
    }
    std::cout << "  hypothesis  " << etude::printable(results.hypotheses[i]) << '\n';
  }
  if (const etude::ErrorCounts& errors = results.errors; errors.characters > 0) {
    std::cout << std::fixed << std::setprecision(2) << "CER " << errors.cer() << "% (" << errors.character_errors
              << " of " << errors.characters << ")";
    if (results.has_words) {
      std::cout << "  WER " << errors.wer() << "% (" << errors.word_errors << " of " << errors.words << ")";
    }
    std::cout << (results.ignores_case_and_punctuation ? ", ignoring case and punctuation\n" : "\n");
  }
}

}  // namespace

int decode(const DecodeArguments& arguments) {
  if (arguments.model_dir.empty() && arguments.exported_model.empty()) {
    throw etude::InputError("--model-dir is required, or --exported-model for a model that no run has trained");
  }
  const fs::path weights =
      arguments.model_dir.empty() ? arguments.exported_model : chosen_weights(arguments.model_dir, arguments.weights);
  const Recognizer model = recognizer_of(arguments, weights);
  const std::vector<etude::Utterance> utterances = read_inputs(arguments);
  if (!arguments.json) {
    std::cerr << "decoding with " << etude::printable(weights.string()) << '\n';
    if (const UnknownTokens tokens = model.unknown_in(utterances); tokens.unknown > 0) {
      std::cerr << "warning: " << etude::printable(tokens.message()) << '\n';
    }
  }
  const Results results = transcribe_all(model, utterances, !arguments.json);
  if (arguments.json) {
    print_json(utterances, results, weights);
  } else {
    print_text(utterances, results, arguments.show);
  }
  return 0;
}

std::vector<SampleTranscript> sample_transcripts(const fs::path& model_dir, const std::string& corpus,
                                                 std::size_t count) {
  const DecodeArguments arguments{.model_dir = model_dir, .inputs = {corpus}};
  const Recognizer model = recognizer_of(arguments, chosen_weights(arguments.model_dir, arguments.weights));
  const std::vector<etude::Utterance> utterances = read_inputs(arguments);
  std::vector<etude::Utterance> chosen;
  for (const std::size_t i : evenly_spaced(utterances.size(), count)) {
    chosen.push_back(utterances[i]);
  }
  std::vector<SampleTranscript> samples;
  model.transcribe(chosen, [&](std::size_t i, const etude::Transcript& transcript) {
    samples.push_back({chosen[i].key, chosen[i].target, transcript.plain});
  });
  return samples;
}

}  // namespace asr
