// One call to `fit` or `validate`, as all ranks make it: it ends on all of them, or fails on all of them.
#pragma once

#include <c10/core/InferenceMode.h>

#include <exception>
#include <memory>
#include <optional>
#include <utility>

#include "etude/loop/mail.hpp"
#include "etude/loop/parts.hpp"
#include "etude/loop/roster.hpp"
#include "etude/loop/script_fusion.hpp"
#include "etude/loop/unreadable.hpp"

namespace etude::detail {

/// A trainer's parts, and what they share for the length of the call.
struct Team : Parts {
  explicit Team(Parts parts) : Parts(std::move(parts)), mail(world, hooks), roster(optimizer, scheduler) {
    if (peers_of(world) != nullptr) {
      peers_of(world)->enter();
    }
  }
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  ~Team() {
    engine.reset();
    if (peers_of(world) != nullptr) {
      peers_of(world)->leave();
    }
  }

  /// Runs `work`. If it throws on any rank, it throws on all, and the module is made whole again as far as it can be.
  template <class Work>
  auto together(const Work& work) {
    try {
      auto result = work();
      mail.gather(Topic::end);
      flush(world);
      return result;
    } catch (...) {
      wind_up(std::current_exception());
      tell_of(std::current_exception());
      throw;
    }
  }

  void set_engine(std::unique_ptr<Engine> made) {
    engine = std::move(made);
    if (engine->traits().weights_move) {
      no_fusion_.emplace(*this);
    }
  }

  /// Makes the module an ordinary one again, if an engine has it. All ranks call it together.
  void finish_engine() {
    if (engine) {
      gather(world, Topic::weights);  // a rank that has failed says so here, where the others can hear it
      engine->finish();
      no_fusion_.reset();
    }
  }

  c10::InferenceMode trainable{false};  // a host that serves models may call from inside InferenceMode
  Mail mail;
  Roster roster;
  UnreadableList unreadable;
  std::unique_ptr<Engine> engine;

 private:
  void tell_of(const std::exception_ptr& failure) const noexcept {
    try {
      hooks.on_fit_failure(failure);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report
    }
  }

  void wind_up(const std::exception_ptr& failure) const noexcept {
    try {
      if (peers_of(world) != nullptr) {
        peers_of(world)->share_failure(failure);
      }
      const std::vector<nlohmann::json> standings = gather(world, Topic::end, engine ? engine->standing() : nullptr);
      if (engine) {
        engine->catch_up(standings);
        engine->finish();
      }
      flush(world);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure is the one to report
    }
  }

  std::optional<NoScriptFusion> no_fusion_;
};

}  // namespace etude::detail
