// Ties an output folder to its recipe.
#pragma once

#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "asr/starting_weights.hpp"
#include "etude/config/secrets.hpp"
#include "etude/core/run.hpp"
#include "etude/formats/files.hpp"

namespace asr {

using Keys = std::vector<std::string>;
/// The content of each file, by its name.
using Files = std::map<std::string, std::string>;

/// Renames a file that is about to get another `text`, with `mark` and a number after its name. A file of that name and
/// content, such as the trainer sets aside with weights, serves as the copy.
inline void keep_copy(const std::filesystem::path& path, const std::string& text, const std::string& mark = ".") {
  const auto content = [](const std::filesystem::path& file) {
    return std::string(std::istreambuf_iterator<char>(std::ifstream(file, std::ios::binary).rdbuf()), {});
  };
  if (!std::filesystem::exists(path) || content(path) == text) {
    return;
  }
  std::filesystem::path copy;
  for (int number = 1; copy.empty() || (std::filesystem::exists(copy) && content(copy) != content(path)); ++number) {
    copy = path.string() + mark + std::to_string(number);
  }
  std::filesystem::rename(path, copy);
}

/// The config's values under these JSON pointers, by dotted key.
inline etude::Facts values_of(const nlohmann::json& config, const Keys& prefixes) {
  const nlohmann::json flat = config.flatten();
  etude::Facts facts;
  for (const auto& item : flat.items()) {
    if (!item.value().is_null() &&
        std::ranges::any_of(prefixes, [&](const std::string& prefix) { return item.key().starts_with(prefix); })) {
      std::string key = item.key().substr(1);
      std::ranges::replace(key, '/', '.');
      facts[key] = item.value().dump();
    }
  }
  return facts;
}

/// How two results of `values_of` differ, in words; empty if they do not. Secrets and ignored keys do not count.
inline std::string changes(const nlohmann::json& before, const nlohmann::json& now, const Keys& ignored_keys = {}) {
  const auto value_of = [](const std::string& text) { return nlohmann::json::parse(text, nullptr, false); };
  nlohmann::json all = before;
  all.update(now);
  all = etude::without_secrets(std::move(all));
  std::ostringstream text;
  for (const auto& item : all.items()) {
    if (std::ranges::any_of(ignored_keys, [&](auto& key) { return (item.key() + ".").starts_with(key + "."); })) {
      continue;
    }
    const std::string was = before.value(item.key(), "absent");
    // One writer has 1 where another has 1.0.
    if (const std::string is = now.value(item.key(), "absent"); was != is && !(value_of(was) == value_of(is))) {
      text << (text.tellp() == 0 ? "" : ", ") << item.key() << " was " << was << " and is " << is;
    }
  }
  return text.str();
}

/// What the pipeline has found before the trainer starts.
struct Opening {
  /// Told when the run begins.
  std::vector<etude::Notice> notices{};
  /// The weights that the config names, which a resume cannot change.
  StartingWeights weights{};
};

/// What a run keeps beside its weights, and what a resume must find unchanged.
struct FolderContent {
  std::filesystem::path dir{};
  /// The files that decoding needs.
  Files files{};
  /// Files of an earlier run that a loader would take for this run's. A fresh run sets them aside.
  Keys stale_files{};
  /// The checkpoint's values. Under `meaning_key` are the settings that change the model's meaning without changing a
  /// shape, and under "training" the settings that a resume may change, with a warning. Both are from `values_of`.
  nlohmann::json state{};
  std::string meaning_key{};
  Keys ignored_keys{};
  /// The `init_param` by which another run would start from this run's weights.
  std::filesystem::path weights{};
  Opening opening{};
};

/// A callback that writes the files once the trainer has accepted the run. On a resume it checks the settings that the
/// trainer cannot see. Checkpoints keep its state under the name that the `Task` gives.
template <class Task>
class RunFolder {
 public:
  static constexpr const char* state_name = Task::kStateName;

  explicit RunFolder(FolderContent content) : content_(std::move(content)) {}

  void on_fit_begin(etude::Run& run) const {
    if (run.world().rank() != 0) {
      return;
    }
    for (const std::string& name : run.resumed() ? Keys{} : content_.stale_files) {
      keep_copy(content_.dir / name, "");
    }
    for (const auto& [name, text] : content_.files) {
      // A plain number would tie a resume's copy to weights that were set aside.
      keep_copy(content_.dir / name, text, run.resumed() ? ".old" : ".");
      etude::save_text(content_.dir / name, text);
    }
    for (const etude::Notice& notice : content_.opening.notices) {
      run.tell(notice);
    }
  }

  etude::State save_state() const {
    etude::State state{.values = content_.state};
    state.values["start"] = content_.opening.weights;
    return state;
  }

  void load_state(const etude::State& saved) {
    const auto changes_in = [&](const std::string& key) {
      return changes(saved.values.at(key), content_.state.at(key), content_.ignored_keys);
    };
    std::string problem = changes_in(content_.meaning_key);
    if (problem.empty() && content_.state.contains("tokens") &&
        saved.values.at("tokens") != content_.state.at("tokens")) {
      problem = "the transcripts have other characters";
    }
    const StartingWeights began_with = saved.values.value("start", content_.opening.weights);
    content_.opening.weights.require_same(began_with, content_.dir);
    content_.opening.weights = began_with;
    if (!problem.empty()) {
      throw etude::InputError("cannot resume in " + content_.dir.string() + ": " + problem +
                              ". Undo that, or train into a new folder with ++init_param=" + content_.weights.string());
    }
    if (const std::string changed = changes_in("training"); !changed.empty()) {
      content_.opening.notices.push_back(
          {.kind = etude::NoticeKind::warning, .message = "changed since the checkpoint: " + changed});
    }
  }

 private:
  FolderContent content_;
};

}  // namespace asr
