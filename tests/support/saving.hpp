// Runs that save, and ways to look at what they left.
#pragma once

#include "support/testing.hpp"

struct etude::detail::ProbedCheckpoints {
  static CheckpointPolicy make(const CheckpointOptions& options, const StageProbe& probe) { return {options, probe}; }
};

namespace testing {

/// A callback with state of each kind.
struct Counter {
  static constexpr const char* state_name = "Counter";
  std::int64_t epochs_begun = 0;
  double lowest = kInf;
  Tensor sum = torch::zeros({2}, torch::kDouble);
  std::function<void()> on_save = [] {};

  void on_epoch_begin(etude::Run& /*run*/) { ++epochs_begun; }
  void on_update_end(etude::Run& run) const { sum.add_(run.updates()); }
  etude::State save_state() const {
    on_save();
    return {{{"epochs_begun", epochs_begun}, {"lowest", lowest}}, {{"sum", sum}}};
  }
  void load_state(const etude::State& state) {
    epochs_begun = state.values.at("epochs_begun");
    lowest = state.values.at("lowest");
    sum.copy_(state.tensors.at("sum"));
  }
};

/// Like Rig, with checkpoints and logs in `saving.dir`.
struct SavingRig {
  etude::CheckpointOptions saving{};
  etude::AnyOptimizer optimizer = etude::AdamW{{.lr = 0.01}};
  etude::AnyScheduler scheduler = etude::WarmupLr{{.warmup_steps = 4}};
  etude::AmpOptions amp{.dtype = torch::kFloat};
  torch::Device device = torch::kCPU;
  AfterUpdate after{};
  etude::detail::StageProbe probe = [](std::string_view) {};
  std::optional<etude::AnyParallelPolicy> parallel{};
  Recorder log{};
  Counter counter{};
  etude::KernelPolicy kernels{{.enabled = false}};

  template <class Model, class... Arguments>
  etude::Summary fit(const std::shared_ptr<Model>& model, const etude::FitOptions& options, Arguments&&... data) {
    return etude::Trainer{model,
                          etude::AnyOptimizer(std::ref(optimizer)),
                          etude::AnyScheduler(std::ref(scheduler)),
                          etude::detail::ProbedCheckpoints::make(saving, probe),
                          parallel.value_or(etude::DdpPolicy{etude::World(device)}),
                          etude::AmpPolicy{amp},
                          std::ref(kernels),
                          etude::JsonReporter{{.dir = saving.dir}},
                          std::ref(after),
                          std::ref(log),
                          std::ref(counter)}
        .fit(std::as_const(data)..., options);
  }

  /// The warnings so far, a line each.
  std::string warnings() const {
    std::string text;
    for (const etude::Notice& notice : log.notices) {
      text += notice.kind == etude::NoticeKind::warning ? notice.message + "\n" : "";
    }
    return text;
  }
};

inline AfterUpdate preempt_at(std::int64_t update) {
  return {[update](etude::Run& run) {
    if (run.updates() == update) {
      run.request_preemption();
    }
  }};
}

/// Regression batches with noise from the loader's generator.
inline etude::Loader<Batch> noisy_loader(std::int64_t utterances, std::int64_t batch_size = 3,
                                         std::int64_t workers = 0) {
  const auto make = [](const etude::Indices& indices, etude::Rng& rng) {
    std::vector<double> values;
    Batch batch;
    for (const std::size_t index : indices) {
      for (int i = 1; i <= 4; ++i) {
        values.push_back(std::sin(static_cast<double>((index + 1) * i * i)) + rng.uniform(-0.1, 0.1));
      }
      batch.keys.push_back("u" + std::to_string(index));
    }
    batch.x = torch::tensor(values, torch::kFloat).view({-1, 4});
    batch.y = batch.x.sum(1, /*keepdim=*/true).sin();
    return batch;
  };
  return {etude::BatchSampler(std::vector<std::int64_t>(utterances, 1), {.batch_size = batch_size}),
          make,
          {.num_workers = workers}};
}

inline etude::NamedTensors weights_in(const fs::path& path) {
  const etude::WeightsFile file(path);
  etude::NamedTensors tensors;
  for (const auto& [name, shape] : file.shapes()) {
    tensors.emplace_back(name, file.read(name));
  }
  return tensors;
}

inline etude::NamedTensors by_name(etude::NamedTensors tensors) {
  std::ranges::sort(tensors, {}, &etude::NamedTensors::value_type::first);
  return tensors;
}

/// The update at which each checkpoint was saved. All must be whole.
inline std::vector<std::int64_t> saved_updates(const fs::path& dir) {
  std::vector<std::int64_t> updates;
  for (const etude::CheckpointInfo& info : etude::inspect_checkpoints(dir)) {
    CHECK(info.problem.empty());
    updates.push_back(info.updates);
  }
  return updates;
}

/// The log's rows, without what depends on the clock or on what the GPU's allocator has held before.
inline std::vector<nlohmann::json> timeless_rows(const fs::path& dir) {
  std::vector<nlohmann::json> rows;
  for (const nlohmann::json& row : read_rows(dir / "metrics.jsonl")) {
    nlohmann::json& kept = rows.emplace_back();
    for (const auto& item : row.items()) {
      if (item.key().find("second") == std::string::npos && !item.key().starts_with("gpu_")) {
        kept[item.key()] = item.value();
      }
    }
  }
  return rows;
}

/// Two runs left the same weights, best weights, log and counts.
inline void check_same_run(const fs::path& a, const fs::path& b) {
  for (const char* file : {"model.pt", "model.pt.best"}) {
    CHECK(gap(weights_in(a / file), weights_in(b / file)) == 0);
  }
  CHECK(timeless_rows(a) == timeless_rows(b));
  for (const char* key : {"status", "updates", "skipped_updates", "utterances", "epochs"}) {
    CHECK(nlohmann::json::parse(read_file(a / "summary.json")).at(key) ==
          nlohmann::json::parse(read_file(b / "summary.json")).at(key));
  }
}

}  // namespace testing
