// Schedulers from JSON, by FunASR's and DeepSpeed's names. The builders are templates, so that only their users
// compile them all.
#pragma once

#include "etude/config/options.hpp"
#include "etude/optim/cyclic_lr.hpp"
#include "etude/optim/deepspeed_lr.hpp"
#include "etude/optim/several.hpp"
#include "etude/optim/warmup_lr.hpp"

namespace etude {

/// Sets the fields of WarmupLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, WarmupLrOptions& options);

/// Sets the fields of LinearLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, LinearLrOptions& options);

/// Sets the fields of DeepSpeedLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, DeepSpeedLrOptions& options);

/// Sets the fields of NoamLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, NoamLrOptions& options);

/// Sets the fields of TriStageLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, TriStageLrOptions& options);

/// Sets the fields of StepLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, StepLrOptions& options);

/// Sets the fields of MultiStepLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, MultiStepLrOptions& options);

/// Sets the fields of ExponentialLrOptions whose keys are in the section. Throws InputError for a value that it
/// refuses.
void read_options(Section& section, ExponentialLrOptions& options);

/// Sets the fields of CosineLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, CosineLrOptions& options);

/// Sets the fields of CosineRestartsLrOptions whose keys are in the section. Throws InputError for a value that it
/// refuses.
void read_options(Section& section, CosineRestartsLrOptions& options);

/// Sets the fields of CyclicLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, CyclicLrOptions& options);

/// Sets the fields of OneCycleLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, OneCycleLrOptions& options);

/// Sets the fields of PlateauLrOptions whose keys are in the section. Throws InputError for a value that it refuses.
void read_options(Section& section, PlateauLrOptions& options);

/// What some schedulers take from the rest of a config, unless their own section says otherwise.
struct ScheduleContext {
  /// The run's `max_update`, for a schedule that needs its length.
  std::int64_t max_update = 0;
  /// The validation metric for ReduceLROnPlateau.
  std::string metric = "loss";
};

namespace detail {

using BuildScheduler = std::function<AnyScheduler(const Section&)>;

template <class Part, class Options>
BuildScheduler scheduler_builder(const Options& defaults) {
  return [defaults](const Section& section) -> AnyScheduler { return build_part<Part>(section, defaults); };
}

template <class = void>
AnyScheduler one_scheduler_from(Section& config, const ScheduleContext& context) {
  const auto constant = [](const Section& section) -> AnyScheduler {
    section.finish();
    return ConstantLr{};
  };
  const auto refuse_lambda = [&](const Section& /*section*/) -> AnyScheduler {
    config.fail("scheduler", "cannot be 'lambdalr', whose function no config can hold: pass an etude::LambdaLr in C++");
  };
  BuildScheduler build = scheduler_builder<WarmupLr>(WarmupLrOptions{});
  config.choose("scheduler", build,
                {{"warmuplr", build},
                 {"noamlr", scheduler_builder<NoamLr>(NoamLrOptions{})},
                 {"custom_lambdalr", scheduler_builder<LinearLr>(LinearLrOptions{})},
                 {"tri_stage", scheduler_builder<TriStageLr>(TriStageLrOptions{.max_update = context.max_update})},
                 {"steplr", scheduler_builder<StepLr>(StepLrOptions{})},
                 {"multisteplr", scheduler_builder<MultiStepLr>(MultiStepLrOptions{})},
                 {"exponentiallr", scheduler_builder<ExponentialLr>(ExponentialLrOptions{})},
                 {"lambdalr", refuse_lambda},
                 {"CosineAnnealingLR", scheduler_builder<CosineLr>(CosineLrOptions{})},
                 {"CosineAnnealingWarmRestarts", scheduler_builder<CosineRestartsLr>(CosineRestartsLrOptions{})},
                 {"cycliclr", scheduler_builder<CyclicLr>(CyclicLrOptions{})},
                 {"onecyclelr", scheduler_builder<OneCycleLr>(OneCycleLrOptions{.total_steps = context.max_update})},
                 {"ReduceLROnPlateau", scheduler_builder<PlateauLr>(PlateauLrOptions{.metric = context.metric})},
                 {"WarmupLR", scheduler_builder<DeepSpeedLr>(DeepSpeedLrOptions{})},
                 {"WarmupDecayLR", scheduler_builder<DeepSpeedLr>(DeepSpeedLrOptions{.decay = LrDecay::linear})},
                 {"WarmupCosineLR", scheduler_builder<DeepSpeedLr>(DeepSpeedLrOptions{.decay = LrDecay::cosine})},
                 {"constant", constant}});
  return build(config.section("scheduler_conf"));
}

}  // namespace detail

/// The scheduler that `scheduler` names, with `scheduler_conf`; or that of each item of `optimizers`. Throws InputError
/// for an unknown key or a bad value.
template <class = void>
AnyScheduler scheduler_from(Section& config, const ScheduleContext& context = {}) {
  std::vector<AnyScheduler> parts;
  for (Section& item : config.sections("optimizers")) {
    parts.push_back(detail::one_scheduler_from(item, context));
  }
  return parts.empty() ? detail::one_scheduler_from(config, context) : AnyScheduler(Schedulers(std::move(parts)));
}

}  // namespace etude

#ifndef ETUDE_COMPILED
#include "etude/config/detail/schedulers_impl.hpp"
#endif
