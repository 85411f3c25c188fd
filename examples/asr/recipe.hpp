// What a training config says, whatever the model.
#pragma once

#include <algorithm>
#include <filesystem>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "asr/corpora.hpp"
#include "etude/checkpoint/inspect.hpp"
#include "etude/config/training_config.hpp"
#include "etude/speech/dataset.hpp"

namespace asr {

inline etude::ProgramFacts with_corpora(etude::ProgramFacts program) {
  program.reads_corpora = true;
  return program;
}

/// What the key `graphed` says: nothing, false, true, or names of submodules.
enum class Graphs : std::uint8_t { automatic, none, whole, parts };

struct Recipe : etude::TrainingConfig {
  Recipe(etude::Config config, const etude::ProgramFacts& program, std::int64_t default_pad_multiple)
      : TrainingConfig(std::move(config), with_corpora(program)),
        pad_multiple(default_pad_multiple),
        ranks(program.ranks) {
    if (train_corpora.empty()) {
      rest.require<std::filesystem::path>("train_data_set_list");
    }
    data.corpus = with_readers(data.corpus);
    dataset_rest.read_within("pad_multiple", pad_multiple, 1, 4096);
    dataset_rest.read_within("feature_cache_gb", feature_cache_gb, 0.0, 1e6);
    dataset_rest.read_within("max_unknown_share", max_unknown_share, 0.0, 1.0);
    // A config for one of FunASR's models may have keys that only FunASR reads. Those keys are listed, not refused.
    if (rest.has("model")) {
      rest.tolerate_unknown();
      dataset_rest.tolerate_unknown();
    }
    checkpoints.handle_signals = true;
    console.command_for = [input = valid_data_set_list.value_or("AUDIO.wav"),
                           whole = checkpoints.export_excludes.empty()](const std::filesystem::path& weights) {
      // A file that lacks a part cannot be decoded with, but the folder's latest checkpoint can.
      return std::vector<std::string>{"etude-asr",   "decode",
                                      "--model-dir", weights.parent_path(),
                                      "--weights",   whole ? weights.filename() : weights.parent_path(),
                                      input};
    };
    if (wandb.follower.empty()) {
      wandb.follower = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../share/etude/follow.py";
    }
  }

  /// A dry run goes on past any number of unreadable recordings, to list them.
  etude::SpeechDatasetOptions dataset_options(bool training,
                                              const std::optional<etude::CheckpointState>& resumed) const {
    etude::SpeechDatasetOptions options{
        .data = data,
        .feature_cache_gb = feature_cache_gb,
        .max_unreadable = no_forward_run ? std::numeric_limits<std::int64_t>::max() : fit.max_unreadable};
    if (resumed) {
      options.stored_run = training ? resumed->train_data : resumed->valid_data;
    }
    if (!training) {
      options.data.data_split_num = 1;
      options.data.epochs = {};
    }
    return options;
  }

  /// Whether the config has a value at this JSON pointer, so that the value is the user's and no default.
  bool gives(const std::string& pointer) const {
    const nlohmann::json::json_pointer place(pointer);
    return resolved.contains(place) && !resolved.at(place).is_null();
  }

  /// Collective. The checkpoint that the run goes on from. A stored run keeps the criteria that it was ranked by,
  /// unless the config names some.
  std::optional<etude::CheckpointState> take_resume_point(const etude::World& world) {
    etude::CheckpointOptions wanted = checkpoints;
    if (!gives("/train_conf/avg_keep_nbest_models_type") && !gives("/train_conf/best_model_criterion")) {
      wanted.criteria.clear();
    }
    std::optional<etude::CheckpointState> resumed = etude::find_resume_point(wanted, world);
    if (resumed && wanted.criteria.empty()) {
      checkpoints.criteria = resumed->criteria;
    }
    return resumed;
  }

  /// Whether the model puts its whole step under `graphed`. GpuDefaults decides whether graphs are then captured.
  bool has_whole_graph() const { return graphs == Graphs::automatic || graphs == Graphs::whole; }

  /// For messages about a data set.
  std::string data_name(bool training) const {
    return (training ? train_data_set_list : valid_data_set_list).value_or("the mixture");
  }

  /// The config to save: without secrets, and without the keys that had no effect, since any such key may be a secret
  /// too. `kept` are dotted keys that only the model's own loader reads. Call it once all keys have been read.
  nlohmann::json effective_config(const std::vector<std::string>& kept = {}) const {
    std::vector<std::string> ignored = rest.ignored_keys();
    std::erase_if(ignored, [&](const std::string& key) { return std::ranges::count(kept, key) > 0; });
    nlohmann::json config = resolved;
    erase_keys(config, "", ignored);
    return config;
  }

  /// Fewer distinct shapes let LibTorch reuse its convolution plans.
  std::int64_t pad_multiple;
  double feature_cache_gb = 4;
  /// The share of the training transcripts' tokens that may be unknown to the model.
  double max_unknown_share = 0.1;
  /// As in ProgramFacts.
  int ranks;
  Graphs graphs = Graphs::automatic;

 protected:
  void read_graphed() {
    if (rest.has("graphed")) {
      graphs = rest.get("graphed", false) ? Graphs::whole : Graphs::none;
    }
  }

 private:
  static void erase_keys(nlohmann::json& section, const std::string& prefix, const std::vector<std::string>& keys) {
    for (auto item = section.begin(); section.is_object() && item != section.end();) {
      erase_keys(*item, prefix + item.key() + ".", keys);
      item = std::ranges::count(keys, prefix + item.key()) > 0 ? section.erase(item) : std::next(item);
    }
  }
};

}  // namespace asr
