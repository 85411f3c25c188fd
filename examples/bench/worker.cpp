// etude's side of the workloads that run in processes of their own. peers.py is the other side.
#include <iostream>

#include "bench/contest.hpp"
#include "bench/speech.hpp"
#include "support/heap.hpp"
#include "support/resident.hpp"
#include "support/tensor_bytes.hpp"

namespace bench {
namespace {

namespace fs = std::filesystem;

/// The bench has one trainer type, and so one callback.
struct Probe {
  std::function<void(etude::Run&)> after_update;
  void on_update_end(etude::Run& run) const { after_update(run); }
};

etude::AnyParallelPolicy policy_of(const std::string& variant, const etude::World& world,
                                   const etude::UnitOptions& units) {
  if (variant.starts_with("stage ")) {
    return etude::DeepSpeedLikePolicy(world, {.stage = variant.at(6) - '0', .units = units});
  }
  return etude::DdpPolicy(world);
}

/// All that this rank has sent so far, for data and for agreeing.
std::array<double, 3> traffic_of(const etude::World& world) {
  const etude::detail::Fabric* fabric = etude::detail::fabric_of(world);
  return fabric == nullptr ? std::array<double, 3>{}
                           : std::array{static_cast<double>(fabric->transfers().bytes),
                                        static_cast<double>(fabric->transfers().collectives),
                                        static_cast<double>(fabric->agreements().collectives)};
}

nlohmann::json train_speech(const std::string& variant, const fs::path& dir) {
  const SpeechWork work = nlohmann::json::parse(std::ifstream(dir / "work.json"));
  support::keep_freed_memory();
  torch::set_num_threads(work.threads);
  const etude::World world = etude::World::from_env({.device = torch::Device(work.device)});
  const auto model = work.make_model();
  etude::load_pretrained(model, {.path = dir / "weights.pt", .strict = true});
  const std::int64_t updates = std::ssize(work.lengths) / world.size();
  etude::detail::Stopwatch watch;
  std::array<double, 3> before{};
  nlohmann::json figures;
  const Probe probe{[&](etude::Run& run) {
    if (run.every(work.warm_up) && run.updates() == work.warm_up) {
      before = traffic_of(world);
      watch.lap();
    } else if (run.every(updates)) {
      const auto timed = static_cast<double>(updates - work.warm_up);
      figures = {{"ms", 1000 * watch.seconds() / timed}};
      if (const std::array<double, 3> after = traffic_of(world); world.size() > 1) {
        figures.update({{"mb_sent", (after[0] - before[0]) / timed / 1e6},
                        {"collectives", (after[1] - before[1]) / timed},
                        {"agreements", (after[2] - before[2]) / timed}});
      }
    }
  }};
  const etude::Summary summary =
      etude::Trainer{model,
                     etude::AdamW{{.lr = SpeechWork::kRate}},
                     etude::ConstantLr{},
                     policy_of(variant, world, {.types = {"Block"}}),
                     etude::AmpPolicy{{.dtype = work.bf16 ? torch::kBFloat16 : torch::kFloat}},
                     probe}
          .fit(work.read_batches(dir), {.max_epoch = 1, .grad_clip = SpeechWork::kClip, .log_interval = 0});
  figures["loss"] = summary.train.metrics.at("loss");
  return figures;
}

/// 96 x Linear(1024, 1024), which is 100.8M parameters, under AdamW. The peaks are of the process's resident memory.
nlohmann::json measure_memory(const std::string& variant, const fs::path& dir) {
  support::TensorBytes& tensors = support::TensorBytes::install();
  support::return_freed_memory();
  torch::set_num_threads(1);
  const etude::World world = etude::World::from_env({.device = torch::kCPU});
  const etude::AnyParallelPolicy policy = policy_of(variant, world, {});
  const auto step = [](torch::nn::Sequential& layers, const torch::Tensor& x) {
    return etude::StepOutput{layers->forward(x).sum()};
  };
  nlohmann::json figures{{"ms", 0}};
  const auto peak = [] {
    const double bytes = support::memory_figure("VmHWM");
    support::reset_peak_memory();
    return bytes / 1e6;
  };
  for (const std::int64_t updates : {3, 4}) {
    torch::nn::Sequential model;
    for (int i = 0; i < 96; ++i) {
      model->push_back(torch::nn::Linear(1024, 1024));
    }
    const auto parameters = static_cast<double>(etude::summarize(model).parameters);
    const etude::MemoryEstimate estimate = policy.estimate_memory(model, world.size());
    figures["estimate"] = static_cast<double>(estimate.steady()) / parameters;
    figures["estimated_peak"] = static_cast<double>(estimate.steady() + estimate.transient) / parameters;
    const Probe probe{[&](etude::Run& run) {
      figures[std::array{"start_mb", "backward_mb", "backward_mb", "resume_mb"}.at(run.updates() - 1)] = peak();
      if (const auto most = static_cast<double>(tensors.take_peak()); run.updates() == 3) {
        figures["bytes"] = static_cast<double>(tensors.held()) / parameters;
        figures["peak_bytes"] = most / parameters;
      }
    }};
    peak();
    etude::Trainer{etude::with_loss(model, step),
                   etude::AdamW{},
                   etude::ConstantLr{},
                   policy,
                   etude::CheckpointPolicy{{.dir = dir / "exp"}},
                   probe}
        .fit(std::vector(64, torch::ones({4, 1024})), {.accum_grad = 2, .max_update = updates});
    figures["save_and_end_mb"] = std::max(figures.value("save_and_end_mb", 0.0), peak());
  }
  return figures;
}

}  // namespace

int serve_rounds(const std::vector<std::string>& arguments) {
  const auto work = arguments.at(0) == "memory" ? measure_memory : train_speech;
  std::cout << R"({"ready": true})" << std::endl;  // NOLINT(performance-avoid-endl): the bench waits for each line
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << work(arguments.at(1), arguments.at(2)).dump() << std::endl;  // NOLINT(performance-avoid-endl)
  }
  return 0;
}

}  // namespace bench
