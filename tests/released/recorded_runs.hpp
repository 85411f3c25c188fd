// Short runs whose losses and weights were recorded with commit 5ecd975. The options
// whose defaults have changed since are set to that release's values.
#pragma once

#include <etude/etude.hpp>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace recorded {

using Batch = std::pair<torch::Tensor, torch::Tensor>;

/// It has no matrix product and no transcendental function, whose bits would depend on the processor.
struct Net : torch::nn::Module {
  Net() {
    etude::Rng rng(1);
    for (const char* name : {"a", "b", "c"}) {
      weights.push_back(register_parameter(name, torch::rand({6, 6}, rng.generator()) - 0.5));
    }
  }

  etude::StepOutput forward(const Batch& batch) {
    torch::Tensor x = batch.first - mean;
    if (is_training()) {
      mean.lerp_(batch.first.mean(0), 0.125);
      x = x * torch::rand_like(x).gt(0.25);
    }
    for (const torch::Tensor& weight : weights) {
      x = (x.unsqueeze(1) * weight).sum(2).to(narrow ? torch::kHalf : torch::kFloat).to(torch::kFloat);
      x = x / (1 + x.abs());
    }
    const torch::Tensor errors = x.sum(1) - batch.second;
    return {.loss = errors.square().mean(), .weight = errors.size(0), .stats = {{"largest", errors.abs().max()}}};
  }

  bool narrow = false;
  std::vector<torch::Tensor> weights;
  torch::Tensor mean = register_buffer("mean", torch::zeros({6}));
};

inline std::vector<Batch> make_batches(int count, std::uint64_t seed) {
  etude::Rng rng(seed);
  std::vector<Batch> batches;
  for (int i = 0; i < count; ++i) {
    const at::Generator generator = rng.generator();  // first, since compilers evaluate arguments in different orders
    const torch::Tensor x = torch::rand({rng.integer(1, 9), 6}, generator) * 2 - 1;
    batches.emplace_back(x, x.sum(1));
  }
  return batches;
}

/// Keeps each update's loss and each report's figures.
struct Losses {
  std::vector<double> values{};
  std::int64_t stop_at = -1;

  void on_update_end(etude::Run& run) {
    values.push_back(run.last_update().applied ? run.last_update().loss : -1);
    if (run.updates() == stop_at) {
      run.request_preemption();
    }
  }

  void on_report(const etude::Report& report) {
    values.insert(values.end(), {report.metrics.at("loss"), report.metrics.at("largest"), report.grad_norm.value_or(0),
                                 report.loss_scale.value_or(0), report.weight});
  }
};

struct Settings {
  /// ZeRO's, or 4 for FsdpPolicy.
  int stage = 0;
  bool fp16 = false;
  double ema_decay = 0;
  std::int64_t stop_at = -1;
};

/// The losses, and then the weights and buffers.
inline std::vector<double> train(const etude::World& world, const std::filesystem::path& dir,
                                 const Settings& settings) {
  const auto net = std::make_shared<Net>();
  net->narrow = settings.fp16;
  const etude::UnitOptions units{.max_parameters = 36};
  etude::AnyParallelPolicy parallel = etude::DdpPolicy(world, {.bucket_mb = 2e-4, .share_buffers_each_update = false});
  if (settings.stage == 4) {
    parallel = etude::FsdpPolicy(world, {.units = units, .share_buffers_each_update = false});
  } else if (settings.stage > 0) {
    parallel = etude::DeepSpeedLikePolicy(
        world, {.stage = settings.stage, .units = units, .share_buffers_each_update = false});
  }
  const etude::AmpOptions amp{settings.fp16 ? torch::kHalf : torch::kFloat,
                              {.init_scale = 1 << 18, .growth_interval = 3}};
  Losses losses{.stop_at = settings.stop_at};
  etude::Trainer{net,
                 etude::AdamW{{.lr = 0.05}},
                 etude::WarmupLr{{.warmup_steps = 4}},
                 parallel,
                 etude::AmpPolicy{amp},
                 etude::CheckpointPolicy{{.dir = dir, .keep_best = 0}},
                 std::ref(losses)}
      .fit(make_batches(15, 2), make_batches(3, 3),
           {.max_epoch = 3,
            .accum_grad = 2,
            .grad_clip = 0.5,
            .seed = 5,
            .validate_interval = 5,
            .log_interval = 3,
            .running_average = {.ema_decay = settings.ema_decay, .buffers = false}});
  for (const auto& [name, tensor] : etude::ModuleView(net).state_dict()) {
    const torch::Tensor flat = tensor.detach().to(torch::kDouble).flatten();
    losses.values.insert(losses.values.end(), flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel());
  }
  return losses.values;
}

/// The run that tests/released/fixtures/sharded holds, stopped after four updates on two ranks.
inline constexpr Settings kSaved{.stage = 3, .fp16 = true, .ema_decay = 0.75};

/// Every run for this number of ranks, by name.
inline std::map<std::string, std::vector<double>> all_runs(const etude::World& world,
                                                           const std::filesystem::path& dir) {
  std::map<std::string, Settings> runs{{"ddp", {}}, {"fp16", {.fp16 = true}}, {"ema", {.ema_decay = 0.75}}};
  if (world.size() > 1) {
    runs.insert({{"stage 1", {1}}, {"stage 2", {2}}, {"stage 3", {3}}, {"fsdp", {4}}});
  }
  std::map<std::string, std::vector<double>> results;
  for (const auto& [name, settings] : runs) {
    results[name] = train(world, dir / name, settings);
  }
  Settings stopped = kSaved;
  stopped.stop_at = 4;
  results["stopped"] = train(world, dir / "resumed", stopped);
  results["resumed"] = train(world, dir / "resumed", kSaved);
  return results;
}

}  // namespace recorded
