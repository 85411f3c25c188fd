// Runs as a service makes them: with a stop token, and with or without files.
#pragma once

#include <stop_token>

#include "support/ranks.hpp"

namespace testing {

/// Counts each start that a callback is told of, and saves the counts.
struct Starts {
  static constexpr const char* state_name = "Starts";
  std::array<int, 3> counts{};

  void on_epoch_begin(etude::Run& /*run*/) { ++counts[0]; }
  void on_update_begin(etude::Run& /*run*/) { ++counts[1]; }
  void on_validation_begin(etude::Run& /*run*/) { ++counts[2]; }
  etude::State save_state() const { return {.values = {{"counts", counts}}}; }
  void load_state(const etude::State& state) { counts = state.values.at("counts"); }
};

/// It saves if `saving` is given.
struct ServiceRig {
  std::optional<etude::CheckpointOptions> saving{};
  etude::AnyParallelPolicy parallel = etude::DdpPolicy{etude::World(torch::kCPU)};
  etude::AnyOptimizer optimizer = etude::AdamW{{.lr = 0.01}};
  etude::KernelPolicy kernels{{.enabled = false}};
  AfterUpdate after{};
  std::stop_source stop{};
  Recorder log{};
  Starts starts{};

  template <class Train, class Valid>
  etude::Summary fit(const std::shared_ptr<Net>& model, const Train& train, const Valid& valid,
                     const etude::FitOptions& options) {
    const auto run = [&](auto... policies) {
      return etude::Trainer{model,
                            etude::AnyOptimizer(std::ref(optimizer)),
                            etude::ConstantLr{},
                            parallel,
                            std::ref(kernels),
                            std::ref(after),
                            std::ref(log),
                            std::ref(starts),
                            std::move(policies)...}
          .fit(train, valid, options, stop.get_token());
    };
    return saving ? run(etude::CheckpointPolicy{*saving}) : run();
  }
};

using Sets = std::vector<etude::NamedData<std::vector<Batch>>>;

/// The sets "own", of two batches, and "general", of one batch of three rows.
inline Sets two_sets() { return {{"own", make_batches({4, 4}, 2)}, {"general", make_batches({3}, 3)}}; }

}  // namespace testing
