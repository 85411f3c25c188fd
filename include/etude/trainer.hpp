// The epoch loop.
#pragma once

#include <concepts>
#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>

#include "etude/loop/evaluation.hpp"
#include "etude/loop/session.hpp"

namespace etude {

/// Trains a model with an optimizer and a scheduler. Policies, callbacks and reporters follow in any order.
template <class Model, class Optim, class Scheduler, class... Policies>
class Trainer {
  // A misuse gives one static_assert; the `if constexpr` below keep further errors from burying it.
  static constexpr bool kUsable = detail::check_slots<Model, Optim, Scheduler, Policies...>();
  static_assert(kUsable || !kUsable);

 public:
  Trainer(Model model, Optim optimizer, Scheduler scheduler, Policies... policies)
      : model_(std::move(model)),
        optimizer_(std::move(optimizer)),
        scheduler_(std::move(scheduler)),
        policies_(std::move(policies)...) {}

  /// Trains, and validates on `valid`. Unless it resumes a checkpoint, it starts from the model's present weights with
  /// a fresh optimizer state.
  template <class Train, class Valid>
    requires(!std::same_as<std::remove_cvref_t<Valid>, FitOptions>)
  Summary fit(Train&& train, Valid&& valid, const FitOptions& options = {}) {
    if constexpr (kUsable && detail::check_source<Train>()) {
      return run_epochs(detail::source_of(train), detail::source_of(valid), options);
    }
    return {};
  }

  /// The same, without validation.
  template <class Train>
  Summary fit(Train&& train, const FitOptions& options = {}) {
    return fit(train, detail::NoData{}, options);
  }

  /// The weighted means of the loss and the stats over `valid`, in evaluation mode.
  template <class Valid>
  Report validate(Valid&& valid) {
    const detail::Parts parts = detail::placed(detail::parts_of(model_, optimizer_, scheduler_, policies_));
    for (const Notice& notice : detail::facts_of("validation", detail::source_of(valid)).notices()) {
      parts.hooks.on_notice(notice);
    }
    Report report = evaluate(parts, detail::source_of(valid), /*seed=*/0);
    parts.hooks.on_report(report);
    return report;
  }

  /// What the trainer was built from.
  Model& model() { return model_; }
  Optim& optimizer() { return optimizer_; }
  Scheduler& scheduler() { return scheduler_; }
  template <class Policy>
  Policy& policy() {
    return std::get<Policy>(policies_);
  }

 private:
  template <class Train, class Valid>
  Summary run_epochs(Train& train, Valid& valid, const FitOptions& options) {
    detail::Session run(detail::parts_of(model_, optimizer_, scheduler_, policies_), options);
    run.begin(detail::facts_of("training", train), detail::facts_of("validation", valid));
    while (run.has_epochs_left()) {
      detail::Feed feed(train, run.begin_epoch());
      run.expect_batches(feed.size());
      while (run.may_update() && feed.more()) {
        update(run, feed);
        if (run.validation_due() && feed.more()) {  // the epoch's end has a validation of its own
          validate_in(run, valid);
        }
        run.reach(feed.more() ? detail::Moment::update : detail::Moment::last_update);
      }
      if (run.interrupted() || feed.more()) {
        break;
      }
      run.report_epoch();
      validate_in(run, valid);
      run.end_epoch();
    }
    if (run.needs_last_validation()) {
      validate_in(run, valid, /*scheduled=*/false);
    }
    return run.finish();
  }

  /// One update, from up to `accum_grad` batches: the epoch's last window may be short.
  template <class Feed>
  void update(detail::Session& run, Feed& feed) {
    run.begin_update();
    for (std::int64_t taken = 0; taken < run.options().accum_grad && feed.more(); ++taken) {
      auto next = feed.take();
      run.accumulate(std::move(next.note), [&] { return detail::train_step(model_, next.batch()); });
    }
    run.end_update();
  }

  template <class Valid>
  void validate_in(detail::Session& run, Valid& valid, bool scheduled = true) {
    if constexpr (!std::same_as<Valid, detail::NoData>) {
      run.begin_validation();
      run.end_validation(evaluate(run.parts(), valid, run.options().seed), scheduled);
    }
  }

  template <class Valid>
  Report evaluate(const detail::Parts& parts, Valid& valid, std::uint64_t seed) {
    detail::Evaluation pass(parts, seed);
    if constexpr (detail::check_source<Valid>()) {
      for (detail::Feed feed(valid, pass.feed_plan()); feed.more();) {
        auto next = feed.take();
        pass.add(std::move(next.note), [&] { return detail::validation_step(model_, next.batch()); });
      }
    }
    return pass.finish();
  }

  Model model_;
  Optim optimizer_;
  Scheduler scheduler_;
  std::tuple<Policies...> policies_;
};

}  // namespace etude
