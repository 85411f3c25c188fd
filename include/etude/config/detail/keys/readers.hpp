// The readers of a config's keys. A new key goes into this folder's file for its section, such as train_conf_impl.hpp,
// and gets a row in the manual. A `read_options` sets the fields whose keys are there, and leaves the section open.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "etude/amp/amp_policy.hpp"
#include "etude/checkpoint/freeze.hpp"
#include "etude/checkpoint/options.hpp"
#include "etude/checkpoint/pretrained.hpp"
#include "etude/config/dataset.hpp"
#include "etude/config/detail/normalize.hpp"
#include "etude/config/section.hpp"
#include "etude/optim/adam.hpp"
#include "etude/optim/adaptive.hpp"
#include "etude/optim/asgd.hpp"
#include "etude/optim/cyclic_lr.hpp"
#include "etude/optim/deepspeed_lr.hpp"
#include "etude/optim/muon.hpp"
#include "etude/optim/rprop.hpp"
#include "etude/optim/sgd.hpp"
#include "etude/optim/warmup_lr.hpp"
#include "etude/parallel/ddp_policy.hpp"
#include "etude/parallel/fsdp_policy.hpp"
#include "etude/report/json_reporter.hpp"
#include "etude/report/profiler.hpp"
#include "etude/report/tensorboard_reporter.hpp"

namespace etude {
struct ParallelChoice;
}

namespace etude::detail {

// top_impl.hpp: the keys that are in no section.
void read_options(Section& section, PretrainedOptions& options);
void read_options(Section& section, FreezeOptions& options);
void read_options(Section& section, ProfilerOptions& options);
std::vector<PretrainedOptions> pretrained_options_from(Section& top);

// train_conf_impl.hpp
void read_options(Section& section, FitOptions& options);
void read_options(Section& section, EarlyStopping& options);
void read_options(Section& section, RegressionGuard& options);
void read_options(Section& section, RunningAverage& options);
void read_options(Section& section, GraphOptions& options);
void read_options(Section& section, GradNoise& options);
void read_options(Section& section, LossScalerOptions& options);
void read_options(Section& section, MirrorOptions& options);
FitOptions fit_options_from(Section& train_conf, std::uint64_t seed);
AmpPolicy amp_from(Section& train_conf);
/// `ranking` is the criterion where `train_conf` names none.
CheckpointOptions checkpoint_options_from(Section& train_conf, const std::filesystem::path& output_dir,
                                          const FitOptions& fit, bool validates,
                                          const Criterion& ranking = {"acc", Better::higher});

// dataset_conf_impl.hpp
void read_options(Section& section, DataOptions& options);
void read_options(Section& section, SamplerOptions& options);
void read_options(Section& section, LengthLimits& options);
void read_options(Section& section, LoaderOptions& options);

// optim_conf_impl.hpp
void read_options(Section& section, ParamGroup& options);
void read_options(Section& section, AdamOptions& options);
void read_options(Section& section, AdamWOptions& options);
void read_options(Section& section, MuonOptions& options);
void read_options(Section& section, SgdOptions& options);
void read_options(Section& section, AdadeltaOptions& options);
void read_options(Section& section, AdagradOptions& options);
void read_options(Section& section, AdamaxOptions& options);
void read_options(Section& section, FairseqAdamOptions& options);
void read_options(Section& section, RmspropOptions& options);
void read_options(Section& section, AsgdOptions& options);
void read_options(Section& section, RpropOptions& options);

// scheduler_conf_impl.hpp
void read_options(Section& section, WarmupLrOptions& options);
void read_options(Section& section, LinearLrOptions& options);
void read_options(Section& section, DeepSpeedLrOptions& options);
void read_options(Section& section, NoamLrOptions& options);
void read_options(Section& section, TriStageLrOptions& options);
void read_options(Section& section, StepLrOptions& options);
void read_options(Section& section, MultiStepLrOptions& options);
void read_options(Section& section, ExponentialLrOptions& options);
void read_options(Section& section, CosineLrOptions& options);
void read_options(Section& section, CosineRestartsLrOptions& options);
void read_options(Section& section, CyclicLrOptions& options);
void read_options(Section& section, OneCycleLrOptions& options);
void read_options(Section& section, PlateauLrOptions& options);

// parallel_conf_impl.hpp
void read_options(Section& section, UnitOptions& options);
void read_options(Section& section, DdpOptions& options);
void read_options(Section& section, FsdpOptions& options);
void read_options(Section& section, DeepSpeedOptions& options);

/// The keys that choose the parallel policy, from the top of the config or else from `train_conf`.
struct ParallelKeys {
  bool use_fsdp;
  bool use_deepspeed;
  std::string deepspeed_config;
  Section parallel_conf;
};

ParallelKeys parallel_keys_from(const Config& config);
ParallelChoice parallel_from(const NormalConfig& normal);

// fields_impl.hpp: the structs whose field names are not keys of a config.
void read_options(Section& section, AmpOptions& options);
void read_options(Section& section, CheckpointOptions& options);
void read_options(Section& section, Criterion& options);
void read_options(Section& section, JsonOptions& options);
void read_options(Section& section, TensorBoardOptions& options);

template <class Options>
concept ReadableOptions = requires(Section& section, Options& options) { read_options(section, options); };

/// Reads a section over the defaults in `options`, and refuses any other key.
template <class Options>
void read_whole(Section section, Options& options) {
  read_options(section, options);
  section.finish();
}

/// Reads a whole section into `options`, and builds an optimizer or a scheduler from them.
template <class Part, class Options>
Part build_part(Section section, Options options) {
  read_options(section, options);
  section.finish();
  return section.checked([&] { return Part(options); });
}

}  // namespace etude::detail
