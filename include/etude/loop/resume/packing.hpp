// Counters, running means and reports as a checkpoint stores them. The keys are part of its format.
#pragma once

#include <nlohmann/json.hpp>

#include "etude/core/batch.hpp"
#include "etude/core/run.hpp"
#include "etude/loop/metrics/meter.hpp"

namespace etude::detail {

// Each `fields` calls `visit(key, field)`. One list serves both directions, so that the two cannot drift apart.

void fields(Mean& mean, const auto& visit) {
  visit("sum", mean.sum);
  visit("weight", mean.weight);
}

void fields(Reject& reject, const auto& visit) {
  visit("key", reject.key);
  visit("reason", reject.reason);
  visit("count", reject.count);
}

void fields(BestScore& best, const auto& visit) {
  visit("metric", best.metric);
  visit("better", best.better);
  visit("value", best.value);
}

void fields(RegressionGuard& guard, const auto& visit) {
  visit("metric", guard.metric);
  visit("better", guard.better);
  visit("margin", guard.margin);
}

void fields(ModuleWeights& weights, const auto& visit) {
  visit("source", weights.source);
  visit("updates", weights.updates);
  visit("scores", weights.scores);
}

void fields(Timing& timing, const auto& visit) {
  visit("data", timing.data);
  visit("forward", timing.forward);
  visit("backward", timing.backward);
  visit("optimizer", timing.optimizer);
}

void fields(Meter& meter, const auto& visit) {
  visit("means", meter.means);
  visit("weight", meter.weight);
  visit("utterances", meter.utterances);
  visit("frames", meter.frames);
  visit("padded_frames", meter.padded_frames);
  visit("grad_norm", meter.grad_norm);
  visit("timing", meter.timing);
  visit("seconds", meter.seconds);
  visit("scaled_terms", meter.scaled_terms);
  visit("logged", meter.logged);
  visit("hours", meter.hours);
}

void fields(Progress& progress, const auto& visit) {
  visit("epochs", progress.epochs);
  visit("batches", progress.batches);
  visit("batches_in_epoch", progress.batches_in_epoch);
  visit("updates", progress.updates);
  visit("skipped_updates", progress.skipped_updates);
  visit("utterances", progress.utterances);
}

void fields(Update& update, const auto& visit) {
  visit("applied", update.applied);
  visit("loss", update.loss);
  visit("grad_norm", update.grad_norm);
  visit("rate", update.rate);
  visit("loss_scale", update.loss_scale);
}

void fields(Report& report, const auto& visit) {
  visit("span", report.span);
  visit("epoch", report.epoch);
  visit("updates", report.updates);
  visit("skipped_updates", report.skipped_updates);
  visit("metrics", report.metrics);
  visit("weight", report.weight);
  visit("utterances", report.utterances);
  visit("frames", report.frames);
  visit("padded_frames", report.padded_frames);
  visit("seconds", report.seconds);
  visit("timing", report.timing);
  visit("rates", report.rates);
  visit("grad_norm", report.grad_norm);
  visit("loss_scale", report.loss_scale);
  visit("hours", report.hours);
}

/// A class of the loop's own lists its fields in a member.
template <class T, class Visit>
auto fields(T& value, const Visit& visit) -> decltype(value.fields(visit)) {
  value.fields(visit);
}

struct AnyVisit {
  void operator()(const char* /*key*/, auto& /*field*/) const {}
};

template <class T>
concept HasFields = requires(T& value) { fields(value, AnyVisit{}); };

template <class T>
concept ListWithFields = HasFields<typename T::value_type>;

template <class T>
nlohmann::json pack(T& value) {
  nlohmann::json packed = nlohmann::json::object();
  if constexpr (HasFields<T>) {
    fields(value, [&](const char* key, auto& field) { packed[key] = pack(field); });
  } else if constexpr (is_optional<T>) {
    packed = value ? pack(*value) : nullptr;
  } else if constexpr (requires { typename T::mapped_type; }) {
    for (auto& [key, item] : value) {
      packed[key] = pack(item);
    }
  } else if constexpr (ListWithFields<T>) {
    packed = nlohmann::json::array();
    for (auto& item : value) {
      packed.push_back(pack(item));
    }
  } else {
    packed = value;
  }
  return packed;
}

template <class T>
void unpack(const nlohmann::json& packed, T& value) {
  if constexpr (HasFields<T>) {
    fields(value, [&](const char* key, auto& field) {
      if (packed.contains(key)) {  // a field that is newer than the checkpoint keeps its default
        unpack(packed.at(key), field);
      }
    });
  } else if constexpr (is_optional<T>) {
    value.reset();
    if (!packed.is_null()) {
      unpack(packed, value.emplace());
    }
  } else if constexpr (requires { typename T::mapped_type; }) {
    value.clear();
    for (const auto& item : packed.items()) {
      unpack(item.value(), value[item.key()]);
    }
  } else if constexpr (ListWithFields<T>) {
    value.clear();
    for (const nlohmann::json& item : packed) {
      unpack(item, value.emplace_back());
    }
  } else {
    packed.get_to(value);
  }
}

}  // namespace etude::detail
