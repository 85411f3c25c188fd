// All that a FunASR config says about training.
#pragma once

#include <ATen/Context.h>
#include <torch/utils.h>

#include <algorithm>
#include <functional>
#include <optional>

#include "etude/config/dataset.hpp"
#include "etude/config/detail/keys/optim.hpp"
#include "etude/config/detail/keys/scheduler.hpp"
#include "etude/config/options.hpp"
#include "etude/config/secrets.hpp"
#include "etude/kernels/kernel_policy.hpp"
#include "etude/report/console_reporter.hpp"
#include "etude/report/wandb_reporter.hpp"

namespace etude {

/// Replaces each `${a.b}` in a value by the value of that key. Throws InputError if there is no such key, or keys refer
/// to each other in a circle.
void interpolate(Config& config);

/// LibTorch's global settings, with FunASR's defaults.
struct BackendOptions {
  /// The number of threads for an operator.
  int ncpu = std::min(torch::get_num_threads(), 4);
  /// Whether to use cuDNN; by default, LibTorch's setting.
  std::optional<bool> cudnn_enabled{};
  /// Whether cuDNN times its algorithms for each new shape; by default, LibTorch's setting.
  std::optional<bool> cudnn_benchmark{};
  /// Allow only cuDNN's deterministic algorithms.
  bool cudnn_deterministic = true;
  /// Let fp32 matrix products use TensorFloat-32.
  bool enable_tf32 = true;
  /// Let attention use cuDNN, as LibTorch prefers to on an H100. cuDNN builds a plan for each new shape, which is slow.
  bool cudnn_attention = false;

  /// Applies the settings to the whole process.
  void apply(at::Device device) const {
    torch::set_num_threads(ncpu);
    if (at::Context& context = at::globalContext(); device.is_cuda()) {
      context.setUserEnabledCuDNN(cudnn_enabled.value_or(context.userEnabledCuDNN()));
      context.setBenchmarkCuDNN(cudnn_benchmark.value_or(context.benchmarkCuDNN()));
      context.setDeterministicCuDNN(cudnn_deterministic);
      context.setAllowTF32CuBLAS(enable_tf32);
      context.setSDPUseCuDNN(cudnn_attention);
    }
  }
};

/// The facts that TrainingConfig needs about the program.
struct ProgramFacts {
  /// The program's own keys that would be taken for misspellings of the trainer's, at the top or in `dataset_conf`.
  std::vector<std::string> own_keys{};
  /// The criterion by which checkpoints are ranked where the config names none.
  Criterion ranking{"acc", Better::higher};
  /// The number of ranks that the program is about to start; with 0, the number that a launcher has set.
  int ranks = 0;
  /// Whether the program trains from `train_corpora`, as SpeechDataset can. Only then may `train_data_set_list` be a
  /// mixture, and `dataset_conf` have the keys of indexed corpora.
  bool reads_corpora = false;
};

/// The parallel policy that a config asks for with `use_deepspeed` and `deepspeed_config`, with `use_fsdp`, or with
/// neither. The policy's further options are in `parallel_conf`.
struct ParallelChoice {
  /// Builds the policy on these ranks.
  std::function<AnyParallelPolicy(const World&)> policy_for{};
  /// The policy's options, if the config asks for neither DeepSpeed nor FSDP.
  std::optional<DdpOptions> ddp{};
};

/// Each of the trainers' keys is honoured, refused, or listed in `notices` as having no effect. The other keys at the
/// top and in `dataset_conf` are the program's, unless they look like misspellings.
class TrainingConfig {
  detail::NormalConfig normal_;  // first, since the members below are read from it

 public:
  /// Throws an InputError, with the file and the line, for a key or a value that is refused.
  template <class = void>  // as the builders of optimizers and schedulers are
  explicit TrainingConfig(Config config, const ProgramFacts& program = {})
      : normal_(detail::load_normal_form(std::move(config), program.ranks)),
        resolved(normal_.resolved),
        parallel(detail::parallel_from(normal_)),
        rest(normal_.config),
        dataset_rest(rest.section("dataset_conf")),
        optimizer(detail::optimizer_from(rest)) {
    Section train_conf = rest.section("train_conf");
    read_top(program.reads_corpora);
    const detail::ScheduleContext context = read_fit(train_conf);
    scheduler = detail::scheduler_from(rest, context);
    read_train_conf(train_conf, program.ranking);
    read_dataset_conf(program.reads_corpora);
    for (Section known : {rest, dataset_rest}) {
      std::ranges::for_each(program.own_keys, [&](const std::string& key) { known.has(key); });
      known.refuse_misspelled();
    }
  }

  /// The notices for the user. Call this after reading the program's own keys.
  std::vector<Notice> notices() const;

  /// The config as it is to be saved: with overrides and references resolved, and without secrets.
  nlohmann::json resolved;
  /// The parallel policy, to be built once the ranks have joined.
  ParallelChoice parallel;
  /// The top of the config, for the program to read its own keys from.
  Section rest;
  /// `dataset_conf`, for the program to read its own keys from.
  Section dataset_rest;
  /// From `optim` and `optim_conf`.
  AnyOptimizer optimizer;
  /// From `scheduler` and `scheduler_conf`.
  AnyScheduler scheduler = ConstantLr{};
  /// The training manifest.
  std::optional<std::filesystem::path> train_data_set_list{};
  /// The validation manifest, if there is one.
  std::optional<std::filesystem::path> valid_data_set_list{};
  /// The run's folder.
  std::filesystem::path output_dir = "exp";
  /// For `World::from_env`.
  JoinOptions join{};
  /// LibTorch's global settings, which the program has to `apply`.
  BackendOptions backend{};
  /// For `Trainer::fit`.
  FitOptions fit{};
  /// The precision policy; fp32 unless the config says otherwise.
  AmpPolicy amp{};
  /// For a CheckpointPolicy.
  CheckpointOptions checkpoints{};
  /// For `load_pretrained`, one for each `init_param`.
  std::vector<PretrainedOptions> pretrained{};
  /// For `etude::freeze`.
  FreezeOptions freeze{};
  /// From `dataset_conf`.
  DataOptions data{};
  /// For a TensorBoardReporter.
  TensorBoardOptions tensorboard{};
  /// For a WandbReporter.
  WandbOptions wandb{};
  /// For a Profiler.
  ProfilerOptions profiler{};
  /// Whether a dry run is asked for.
  bool no_forward_run = false;
  /// With `reads_corpora`, all that `train_data_set_list` names. That path is then set only for a single corpus.
  std::vector<CorpusSpec> train_corpora{};
  /// For a ConsoleReporter.
  ConsoleOptions console{};
  /// The kernel policy; on unless `train_conf.kernels` is false.
  KernelPolicy kernels{};
  /// The manifest that `fit.guard` watches, if there is one. Pass it to `fit` as the second set, named "guard".
  std::optional<std::filesystem::path> guard_data_set_list{};

 private:
  void read_top(bool reads_corpora);
  void read_profile();
  detail::ScheduleContext read_fit(Section& train_conf);
  void read_train_conf(Section& train_conf, const Criterion& ranking);
  void read_dataset_conf(bool reads_corpora);
};

/// Lets `json.get<etude::FitOptions>()` and the like work. Throws InputError for an unknown key or a bad value.
template <detail::ReadableOptions Options>
void from_json(const nlohmann::json& values, Options& options) {
  detail::read_whole(Section({.values = values}), options);
}

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/keys/dataset_conf_impl.hpp"
#include "etude/config/detail/keys/fields_impl.hpp"
#include "etude/config/detail/keys/optim_conf_impl.hpp"
#include "etude/config/detail/keys/parallel_conf_impl.hpp"
#include "etude/config/detail/keys/scheduler_conf_impl.hpp"
#include "etude/config/detail/keys/top_impl.hpp"
#include "etude/config/detail/keys/train_conf_impl.hpp"
#include "etude/config/detail/normalize_impl.hpp"
#endif
