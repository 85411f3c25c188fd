// The schedulers that `scheduler` can name. The builders are templates, so that only their users compile every
// scheduler.
#pragma once

#include "etude/config/detail/fitted_lr.hpp"
#include "etude/config/detail/keys/readers.hpp"
#include "etude/optim/several.hpp"

namespace etude::detail {

/// The values that some schedulers take from the rest of a config, unless their own section says otherwise.
struct ScheduleContext {
  /// The run's `max_update`, for a schedule that needs its length.
  std::int64_t max_update = 0;
  /// The validation metric for ReduceLROnPlateau.
  std::string metric = "loss";
};

using BuildScheduler = std::function<AnyScheduler(const Section&)>;

template <class Part, class Options>
BuildScheduler scheduler_builder(const Options& defaults) {
  return [defaults](const Section& section) -> AnyScheduler { return build_part<Part>(section, defaults); };
}

/// For a schedule whose default warm-up is for a long run. It is fitted to the run, unless the config gives its
/// lengths.
template <class Part, class Options>
BuildScheduler warmup_builder() {
  return [](Section section) -> AnyScheduler {
    const bool has_lengths =
        section.has("warmup_steps") || (std::same_as<Part, LinearLr> && section.has("total_steps"));
    const bool fitted = section.get("fit_to_run", !has_lengths);
    AnyScheduler schedule = build_part<Part>(section, Options{});
    return fitted ? AnyScheduler(FittedLr(std::move(schedule))) : std::move(schedule);
  };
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
  BuildScheduler build = warmup_builder<WarmupLr, WarmupLrOptions>();
  config.choose("scheduler", build,
                {{"warmuplr", build},
                 {"noamlr", warmup_builder<NoamLr, NoamLrOptions>()},
                 {"custom_lambdalr", warmup_builder<LinearLr, LinearLrOptions>()},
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

/// The scheduler that `scheduler` names, with `scheduler_conf`; or a scheduler for each item of `optimizers`.
template <class = void>
AnyScheduler scheduler_from(Section& config, const ScheduleContext& context = {}) {
  std::vector<AnyScheduler> parts;
  for (Section& item : config.sections("optimizers")) {
    parts.push_back(one_scheduler_from(item, context));
  }
  return parts.empty() ? one_scheduler_from(config, context) : AnyScheduler(Schedulers(std::move(parts)));
}

}  // namespace etude::detail
