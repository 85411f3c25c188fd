// What each contender of `recipes` is to do on one model. It is a file, so that the peers read the same.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "support/heap.hpp"

namespace bench {

/// The rounds at one precision and number of threads. Each heat starts from the same weights.
struct Heat {
  bool bf16 = false;
  int threads = 1;
  /// The numbers of each round's batches. The first round is the warm-up, and has one batch.
  std::vector<std::vector<int>> rounds{};
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Heat, bf16, threads, rounds)
};

struct RecipeJob {
  /// The folder that prepare.py has filled. Its name is the model's.
  std::string folder{};
  /// A folder for what FunASR's trainer writes.
  std::string scratch{};
  std::vector<Heat> heats{};
  /// About the rate of a recipe's first updates. A higher rate could wreck Whisper's weights on random transcripts.
  double lr = 1e-5;
  double grad_clip = 5;
  int trim_threshold = support::kTrimThreshold;
  int mmap_threshold = support::kMmapThreshold;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(RecipeJob, folder, scratch, heats, lr, grad_clip, trim_threshold, mmap_threshold)
};

/// The model that is written in C++. The others are exported.
inline constexpr const char* kPlainConformer = "plain-conformer";

/// How many batches batches.py writes after the warm-up's.
inline constexpr int kTimedBatches = 48;

}  // namespace bench
