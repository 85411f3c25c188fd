// A save of 32 x Linear(1024, 1024), which is 33.6M parameters, under Adam. peers.py has the same model.
#include <etude/etude.hpp>
#include <thread>

#include "bench/contest.hpp"
#include "etude/testing/temp_dir.hpp"
#include "support/heap.hpp"
#include "support/resident.hpp"

namespace bench {
namespace {

/// Asks for a save after updates 2 and 4, each once the writer is idle, and times the gap before the next update.
struct StallTimer {
  std::filesystem::path dir{};
  std::vector<double> stalls{};
  double resident_before = 0;
  support::Stopwatch watch{};

  void on_update_end(etude::Run& run) {
    if (run.updates() == 2) {
      resident_before = support::memory_figure("VmHWM");
    }
    if (run.updates() == 3) {
      while (!std::filesystem::exists(dir / "model.pt")) {  // the last thing that a save writes
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    }
    if (run.updates() % 2 == 0) {
      run.request_save();
    }
    watch = {};
  }

  void on_update_begin(etude::Run& run) {
    if (run.updates() == 2 || run.updates() == 4) {
      stalls.push_back(1000 * watch.seconds());
    }
  }
};

/// A run's first save also has to get the memory for its copy.
nlohmann::json saving_run(bool time_first) {
  const etude::testing::TempDir dir;
  torch::nn::Sequential model;
  for (int i = 0; i < 32; ++i) {
    model->push_back(torch::nn::Linear(1024, 1024));
  }
  const auto step = [](torch::nn::Sequential& layers, const torch::Tensor& x) {
    return etude::StepOutput{.loss = layers->forward(x).sum()};
  };
  StallTimer timer{.dir = dir.path()};
  support::reset_peak_memory();
  etude::Trainer{etude::with_loss(model, step),
                 etude::Adam{},
                 etude::ConstantLr{},
                 etude::OneDevicePolicy{torch::kCPU},
                 etude::CheckpointPolicy{{.dir = dir.path()}},
                 std::ref(timer)}
      .fit(std::vector(5, torch::ones({1, 1024})), {.max_epoch = 1});
  return {{"ms", timer.stalls.at(time_first ? 0 : 1)},
          {"extra_peak_mb", (support::memory_figure("VmHWM") - timer.resident_before) / 1e6},
          {"state_mb", static_cast<double>(etude::inspect_checkpoints(dir.path()).at(0).bytes) / 1e6}};
}

}  // namespace

nlohmann::ordered_json saves(const Settings& settings) {
  support::return_freed_memory();
  torch::set_num_threads(static_cast<int>(std::thread::hardware_concurrency()));
  std::vector<Contender> contenders{{"etude", [] { return saving_run(false); }},
                                    {"etude, a run's first save", [] { return saving_run(true); }}};
  if (!settings.python.empty()) {
    contenders.push_back(peer(settings, "FunASR", {"saves"}));
  }
  return contest(contenders, settings.rounds);
}

}  // namespace bench
