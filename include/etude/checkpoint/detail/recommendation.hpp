// Chooses among a run's weights-only files, and keeps `model.pt.recommended` on the winner.
#pragma once

#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <optional>
#include <string>
#include <vector>

#include "etude/checkpoint/detail/run_files.hpp"
#include "etude/checkpoint/options.hpp"
#include "etude/core/detail/ranking.hpp"
#include "etude/formats/detail/zip.hpp"

namespace etude::detail {

/// Whether an exported file has the empty record of this name.
inline bool has_mark(const std::filesystem::path& path, const std::string& mark) {
  try {
    const InputFile file(path);
    return ZipDirectory(file).find(mark).has_value();
  } catch (const InputError&) {
    return false;
  }
}

/// Whether one export is a link to the other, or a copy. An archive ends with its mark and its tensors' checksums.
inline bool is_same_export(const std::filesystem::path& a, const std::filesystem::path& b) {
  const auto end_of = [](const std::filesystem::path& path) {
    const InputFile file(path);
    const std::uint64_t bytes = std::min(file.size(), std::uint64_t{1} << 20U);
    return std::pair(file.size(), file.read(file.size() - bytes, bytes, "its end"));
  };
  try {
    return end_of(a) == end_of(b);
  } catch (const InputError&) {
    return false;
  }
}

/// Gives an export a further name, in one step: by a hard link, or by a copy where the file system has no links.
inline void link_export(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::error_code code;
  if (std::filesystem::equivalent(from, to, code)) {
    return;
  }
  const std::filesystem::path partial = to.string() + ".tmp";
  remove_path(partial);
  std::filesystem::create_hard_link(from, partial, code);
  if (code) {
    copy_path(from, partial);
    File(partial, O_RDONLY).sync();
  }
  rename_path(partial, to);
}

/// The files that compete. Of equals the first that was added wins.
class Recommendation {
 public:
  explicit Recommendation(Ranking ranking) : ranking_(std::move(ranking)) {}

  void add(const std::string& file, const Metrics& scores) {
    candidates_.push_back({file, scores, score_in(scores, ranking_.criterion.metric)});
  }

  /// The winner's file; empty if there is no candidate. The latest weights win as long as they have no score.
  std::string winner() const {
    const Candidate* best = nullptr;
    for (const Candidate& next : candidates_) {
      if (best == nullptr || ranking_.beats(next.scores, best->scores) ||
          (next.file == kLatestWeights && !next.score)) {
        best = &next;
      }
    }
    return best != nullptr ? best->file : "";
  }

  /// Puts the winner under the name `model.pt.recommended`, or removes that name.
  void publish(const std::filesystem::path& dir) const {
    if (candidates_.empty()) {
      remove_path(dir / kRecommendedWeights);
    } else {
      link_export(dir / winner(), dir / kRecommendedWeights);
    }
  }

  /// The scores, if there was a choice. It is a warning if the pretrained weights have won.
  std::optional<Notice> notice() const {
    std::vector<std::string> scores;
    scores.reserve(candidates_.size());
    for (const auto& [file, all, score] : candidates_) {
      scores.push_back(score ? concat(std::setprecision(4), *score, " for ", file) : "none for " + file);
    }
    if (scores.size() < 2) {
      return std::nullopt;
    }
    const std::string list = concat("validation's ", ranking_.criterion.metric, " is ", list_of(scores));
    if (winner() != kInitialWeights) {
      return Notice{.message = concat(list, ", so ", winner(), " is recommended")};
    }
    return Notice{.kind = NoticeKind::warning,
                  .message = concat("training has not beaten the pretrained weights, so the run hands those on: ", list,
                                    ". Try a lower learning rate, or more data")};
  }

 private:
  struct Candidate {
    std::string file;
    Metrics scores;
    std::optional<double> score;
  };

  Ranking ranking_;
  std::vector<Candidate> candidates_;
};

}  // namespace etude::detail
