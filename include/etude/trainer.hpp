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
    if constexpr (kUsable && detail::check_training_source<Train>()) {
      detail::Team team(detail::parts_of(model_, optimizer_, scheduler_, policies_));
      return team.together([&] {
        detail::Session run(team, options, detail::facts_of("training", train), detail::facts_of("validation", valid));
        return run_epochs(run, team, detail::source_of(train), detail::source_of(valid));
      });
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
    detail::Team team(detail::parts_of(model_, optimizer_, scheduler_, policies_));
    return team.together([&] {
      const detail::DataFacts facts = detail::facts_of("validation", valid).pooled(team.world);
      facts.announce(team.mail);
      detail::start_validation(team);
      Report report = evaluate(detail::Evaluation(team, /*seed=*/0, facts.dealing), detail::source_of(valid));
      team.finish_engine();
      team.mail.publish(report);
      return report;
    });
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
  Summary run_epochs(detail::Session& run, detail::Team& team, Train& train, Valid& valid) {
    run.begin();
    while (run.has_epochs_left()) {
      detail::Feed feed(train, run.begin_epoch());
      run.expect_batches(feed.size(), feed.more());
      while (run.may_update() && run.more()) {
        update(run, feed);
        run.agree(feed.more());
        if (run.validation_due() && run.more()) {  // the epoch's end has a validation of its own
          validate_in(run, team, valid);
        }
        run.reach(run.more() ? detail::Moment::update : detail::Moment::last_update);
      }
      if (run.interrupted() || run.more()) {
        break;
      }
      run.report_epoch(feed.drain());
      validate_in(run, team, valid);
      run.end_epoch();
    }
    if (run.needs_last_validation()) {
      validate_in(run, team, valid, /*scheduled=*/false);
    }
    return run.finish();
  }

  /// One update, from up to `accum_grad` batches of this rank's: at an epoch's end it may have fewer, or none.
  template <class Feed>
  void update(detail::Session& run, Feed& feed) {
    run.begin_update();
    for (std::int64_t taken = 0; taken < run.options().accum_grad && run.takes(feed.more()); ++taken) {
      const auto next = std::make_shared<decltype(feed.take())>(feed.take());
      run.accumulate(std::move(next->note), [this, next] { return detail::train_step(model_, next->batch()); });
    }
    run.end_update();
  }

  template <class Valid>
  void validate_in(detail::Session& run, detail::Team& team, Valid& valid, bool scheduled = true) {
    if constexpr (!std::same_as<Valid, detail::NoData>) {
      const detail::Dealing dealing = run.begin_validation();
      Report report = evaluate(detail::Evaluation(team, run.options().seed, dealing), valid);
      run.end_validation(std::move(report), scheduled);
    }
  }

  template <class Valid>
  Report evaluate(detail::Evaluation pass, Valid& valid) {
    if constexpr (detail::check_source<Valid>()) {
      for (detail::Feed feed(valid, pass.feed_plan()); pass.goes_on(feed.more());) {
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
