// `etude-asr decode`
#include <algorithm>
#include <cctype>
#include <functional>
#include <iomanip>
#include <iostream>
#include <set>

#include "asr/commands.hpp"
#include "asr/corpora.hpp"
#include "asr/exported/processor.hpp"
#include "asr/own/alphabet.hpp"
#include "asr/own/beam_search.hpp"
#include "asr/own/trained_with.hpp"
#include "etude/checkpoint/pretrained.hpp"
#include "etude/core/world.hpp"
#include "etude/data/manifest.hpp"
#include "etude/data/read_manifest.hpp"
#include "etude/report/printable.hpp"
#include "etude/speech/dataset.hpp"

namespace asr {
namespace {

namespace fs = std::filesystem;

/// A recording that is named directly has its path as its key.
std::vector<etude::Utterance> read_inputs(const DecodeArguments& arguments) {
  etude::CorpusOptions options = arguments.corpus;
  options.require_target = false;
  options.on_progress = etude::ProgressBar();
  std::vector<etude::Utterance> utterances;
  for (const std::string& input : arguments.inputs) {
    std::string extension = fs::path(input).extension().string();
    std::ranges::transform(extension, extension.begin(), [](unsigned char c) { return std::tolower(c); });
    static const std::set<std::string> manifests{".jsonl", ".json", ".gz", ".list", ".scp", ".txt", ".tar"};
    if (manifests.contains(extension) || fs::is_directory(input)) {
      for_each_utterance(input, options, [&](const etude::Utterance& utterance) { utterances.push_back(utterance); });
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

fs::path weights_path(const DecodeArguments& arguments) {
  if (!arguments.weights.empty() && fs::exists(arguments.weights)) {
    return arguments.weights;
  }
  return arguments.model_dir / (arguments.weights.empty() ? "model.pt" : arguments.weights);
}

void print_json(const std::vector<etude::Utterance>& utterances, const std::vector<std::string>& hypotheses,
                const etude::ErrorCounts& errors) {
  nlohmann::json by_key = nlohmann::json::object();
  for (std::size_t i = 0; i < utterances.size(); ++i) {
    by_key[utterances[i].key] = hypotheses[i];
  }
  // With no references the rates are not finite, which JSON writes as null.
  std::cout << json_line({{"cer", errors.cer()}, {"wer", errors.wer()}, {"hypotheses", by_key}});
}

void print_text(const std::vector<etude::Utterance>& utterances, const std::vector<std::string>& hypotheses,
                const etude::ErrorCounts& errors, std::size_t show) {
  show = std::min(show, utterances.size());
  for (std::size_t turn = 0; turn < show; ++turn) {
    const std::size_t i = turn * utterances.size() / show;
    std::cout << etude::printable(utterances[i].key) << '\n';
    if (utterances[i].has_target) {
      std::cout << "  reference   " << etude::printable(etude::collapse_spaces(utterances[i].target)) << '\n';
    }
    std::cout << "  hypothesis  " << hypotheses[i] << '\n';
  }
  if (errors.characters > 0) {
    std::cout << std::fixed << std::setprecision(2) << "CER " << errors.cer() << "% (" << errors.character_errors
              << " of " << errors.characters << ")  WER " << errors.wer() << "% (" << errors.word_errors << " of "
              << errors.words << ")\n";
  }
}

/// Transcribes and scores. `normalize` brings a transcript to the form that the model writes.
void transcribe_all(const DecodeArguments& arguments, const std::vector<etude::Utterance>& utterances,
                    const std::function<std::string(const etude::Utterance&)>& transcribe,
                    const std::function<std::string(const std::string&)>& normalize) {
  const torch::NoGradGuard no_grad;
  std::vector<std::string> hypotheses;
  etude::ErrorCounts errors;
  for (etude::ProgressTask task(etude::ProgressBar(), "decoding"); const etude::Utterance& utterance : utterances) {
    hypotheses.push_back(transcribe(utterance));
    if (utterance.has_target) {
      errors.add(normalize(utterance.target), normalize(hypotheses.back()));
    }
    task.advance(1, std::ssize(utterances));
  }
  if (arguments.json) {
    print_json(utterances, hypotheses, errors);
  } else {
    print_text(utterances, hypotheses, errors, arguments.show);
  }
}

std::optional<BeamSearch> search_of(const DecodeArguments& arguments, const DataProfile& profile) {
  const SearchOptions& options = arguments.search;
  if (options.lm.empty()) {
    return std::nullopt;
  }
  NgramModel language(profile.tokens.size(), options.lm_order);
  etude::CorpusOptions reading = arguments.corpus;
  reading.on_progress = etude::ProgressBar();
  for_each_utterance(options.lm, reading,
                     [&](const etude::Utterance& utterance) { language.add(profile.encode(utterance.target)); });
  return BeamSearch(std::move(language), options);
}

void require_greedy(const SearchOptions& options, const std::string& model) {
  if (!options.lm.empty()) {
    throw etude::InputError("--lm is for etude-asr's own CTC model, and this is " + model + ": decode without it");
  }
}

void decode_own(const DecodeArguments& arguments) {
  const TrainedWith origin(weights_path(arguments), arguments.model_dir);
  const Architecture architecture = origin.architecture();
  const DataProfile profile = origin.profile();
  const std::vector<etude::Utterance> utterances = read_inputs(arguments);
  if (architecture.model.transducer) {
    require_greedy(arguments.search, "a transducer");
  }
  const std::optional<BeamSearch> search = search_of(arguments, profile);
  const torch::Device device = etude::World().device();
  AsrModel model(architecture.model, profile.tokens);
  etude::load_pretrained(model, {.path = weights_path(arguments), .strict = true});
  model->to(device);
  model->eval();

  Alphabet alphabet;
  std::ranges::for_each(utterances, [&](const etude::Utterance& utterance) { alphabet.add(utterance); });
  if (const std::optional<std::string> warning = alphabet.unknown_warning(profile.tokens); warning && !arguments.json) {
    std::cerr << "warning: " << *warning << '\n';
  }
  const etude::Fbank fbank(architecture.fbank);
  const auto transcribe = [&](const etude::Utterance& utterance) {
    etude::Rng rng(0);
    const etude::Padded speech = etude::pad({profile.cmvn(etude::compute_features(utterance, fbank, rng))}, 0, 16);
    if (!search) {
      return model->transcribe(speech.to(device)).front();
    }
    const torch::Tensor probabilities = model->logits(speech.to(device))[0].to(torch::kCPU, torch::kDouble).softmax(1);
    const std::size_t count = SubsamplingImpl::frames_after(speech.sizes[0]) * profile.tokens.size();
    return profile.tokens.decode((*search)({probabilities.data_ptr<double>(), count}));
  };
  transcribe_all(arguments, utterances, transcribe,
                 [](const std::string& text) { return etude::normalize_text(text).text; });
}

/// The config of the weights, if they are an exported model's. Weights that were set aside have a numbered config, and
/// the files that it names. Other weights have the folder's own copies of those files.
std::optional<etude::Config> exported_config(const DecodeArguments& arguments) {
  const fs::path numbered = arguments.model_dir / ("config.yaml" + weights_path(arguments).extension().string());
  const fs::path path = fs::exists(numbered) ? numbered : arguments.model_dir / "config.yaml";
  etude::Config config = fs::exists(path) ? etude::load_yaml(path) : etude::Config{};
  if (!arguments.exported_model.empty()) {
    config.values["exported_model"] = arguments.exported_model.string();
  }
  if (!etude::Section(config).has("exported_model")) {
    return std::nullopt;
  }
  if (const fs::path list = arguments.model_dir / "configuration.json";
      fs::exists(list) && path.extension() == ".yaml") {
    etude::Section names = etude::Section(etude::load_yaml(list)).section("file_path_metas");
    for (const char* part : {"frontend_conf", "tokenizer_conf"}) {
      etude::Section section = names.section(part);
      for (const std::string& key : section.unread()) {
        config.values[part][key] = (arguments.model_dir / section.require<std::string>(key)).string();
      }
    }
  }
  return config;
}

void decode_exported(const DecodeArguments& arguments, const etude::Config& given) {
  require_greedy(arguments.search, "an exported one");
  etude::Section config(given);
  config.tolerate_unknown();
  const auto path = config.require<fs::path>("exported_model");
  if (!fs::exists(path)) {
    throw etude::InputError("there is no " + path.string() +
                            ", which decoding needs: name the run's file with --exported-model");
  }
  ExportedModel model(path);
  if (!model.has_ctc()) {
    throw etude::InputError("this " + model.name + " has no CTC head, which etude-asr decodes with: load " +
                            arguments.model_dir.string() + " in Python, with " +
                            (model.family == Family::funasr ? "FunASR's AutoModel" : "from_pretrained"));
  }
  const Processor processor(config, model);
  const std::vector<etude::Utterance> utterances = read_inputs(arguments);
  const torch::Device device = etude::World().device();
  etude::load_pretrained(model.module, {.path = weights_path(arguments), .strict = true});
  model.module->to(device);
  model.module->eval();

  const auto transcribe = [&](const etude::Utterance& utterance) {
    etude::Rng rng(0);
    const etude::Padded speech = etude::pad({etude::compute_features(utterance, *processor.frontend(), rng)});
    try {
      return model.transcribe(speech.to(device), processor.tokenizer()).front();
    } catch (const etude::InputError& error) {
      throw etude::InputError(utterance.where() + ": " + error.what());
    }
  };
  transcribe_all(arguments, utterances, transcribe,
                 [&](const std::string& text) { return processor.tokenizer().normalize(text); });
}

}  // namespace

int decode(const DecodeArguments& arguments) {
  if (const std::optional<etude::Config> config = exported_config(arguments)) {
    decode_exported(arguments, *config);
  } else {
    decode_own(arguments);
  }
  return 0;
}

}  // namespace asr
