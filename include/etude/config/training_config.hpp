// All that a FunASR config says about training.
#pragma once

#include <ATen/Context.h>
#include <torch/utils.h>

#include "etude/config/checkpoints.hpp"
#include "etude/config/dataset.hpp"
#include "etude/config/optimizers.hpp"
#include "etude/config/parallel.hpp"
#include "etude/config/schedulers.hpp"
#include "etude/kernels/kernel_policy.hpp"
#include "etude/report/console_reporter.hpp"

namespace etude {

/// LibTorch's global settings, with FunASR's defaults.
struct BackendOptions {
  /// The number of threads for an operator.
  int ncpu = std::min(torch::get_num_threads(), 4);
  /// Whether to use cuDNN; by default, as LibTorch has it.
  std::optional<bool> cudnn_enabled{};
  /// Whether cuDNN times its algorithms for each new shape; by default, as LibTorch has it.
  std::optional<bool> cudnn_benchmark{};
  /// Allow only cuDNN's deterministic algorithms.
  bool cudnn_deterministic = true;
  /// Let fp32 matrix products use TensorFloat-32.
  bool enable_tf32 = true;
  /// Let attention use cuDNN, as LibTorch prefers to on an H100. That builds a plan for each new shape, which is slow.
  bool cudnn_attention = false;

  /// Sets them for the whole process.
  void apply(at::Device device) const;
};

/// What TrainingConfig has to know about the program.
struct ProgramFacts {
  /// Its own keys that would be taken for slips of the trainer's, at the top or in `dataset_conf`.
  std::vector<std::string> own_keys{};
  /// What to rank checkpoints by where the config does not say.
  Criterion ranking{"acc", Better::higher};
  /// The number of ranks that it is about to start; with 0, the number that a launcher has set.
  int ranks = 0;
  /// Whether it trains from `train_corpora`, as SpeechDataset can. Only then may `train_data_set_list` be a mixture,
  /// and `dataset_conf` have the keys of indexed corpora.
  bool reads_corpora = false;
};

namespace detail {

/// ESPnet's trainer has these at the top, where FunASR's has them in `train_conf`.
Config with_train_conf(Config config);

Config interpolated(Config config);

}  // namespace detail

/// Each of the trainers' keys is honoured, refused, or listed in `notices` as having no effect. The other keys at the
/// top and in `dataset_conf` are the program's, unless they look like slips.
class TrainingConfig {
  Config config_;  // first, since the members below are read from it

 public:
  /// Throws an InputError, with the file and the line, for a key or a value that it refuses.
  template <class = void>  // as the builders that it calls are
  explicit TrainingConfig(Config config, const ProgramFacts& program = {})
      : config_(detail::with_train_conf(detail::interpolated(std::move(config)))),
        resolved(without_secrets(config_.values)),
        parallel(config_, program.ranks),
        rest(config_),
        dataset_rest(rest.section("dataset_conf")),
        optimizer(optimizer_from(rest)) {
    Section train_conf = rest.section("train_conf");
    read_top(program.reads_corpora);
    train_conf.read("output_dir", output_dir);
    fit = fit_options_from(train_conf, rest.get<std::uint64_t>("seed", 0));
    scheduler =
        scheduler_from(rest, {fit.max_update, detail::criterion_at(train_conf, "val_scheduler_criterion", 2)[1]});
    read_train_conf(train_conf, program.ranking);
    read_options(dataset_rest, data);
    if (program.reads_corpora) {
      read_corpus_options(dataset_rest, data);
    }
    for (Section known : {rest, dataset_rest}) {
      std::ranges::for_each(program.own_keys, [&](const std::string& key) { known.has(key); });
      known.refuse_misspelled();
    }
  }

  /// What to tell the user: call it after reading the program's own keys.
  std::vector<Notice> notices() const;

  /// The config as it is to be saved: with overrides and references resolved, and without secrets.
  nlohmann::json resolved;
  /// The parallel policy, to be built once the ranks have joined.
  ParallelChoice parallel;
  /// The top of the config, for the program to read its own keys from.
  Section rest;
  /// The same for `dataset_conf`.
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
  /// With `reads_corpora`, all that `train_data_set_list` names. That member is then set only if this is one corpus.
  std::vector<CorpusSpec> train_corpora{};
  /// For a ConsoleReporter.
  ConsoleOptions console{};
  /// The kernel policy; on unless `train_conf.kernels` is false.
  KernelPolicy kernels{};

 private:
  void read_top(bool reads_corpora);
  void read_train_conf(Section& train_conf, const Criterion& ranking);
};

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/training_config_impl.hpp"
#endif
