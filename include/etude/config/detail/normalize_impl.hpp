// The definitions for etude/config/detail/normalize.hpp, and `interpolate`, which is its first step.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "etude/config/detail/dotted_keys.hpp"
#include "etude/config/detail/normalize.hpp"
#include "etude/config/training_config.hpp"

namespace etude {
namespace detail {

class Interpolator {
 public:
  explicit Interpolator(const Config& config) : config_(config) {}

  nlohmann::json resolved(nlohmann::json value, const std::string& path, int depth) {
    spend(16 + (value.is_string() ? std::ssize(value.get_ref<std::string&>()) : 0), path, depth);
    if (value.is_structured()) {
      for (const auto& item : value.items()) {
        item.value() = resolved(std::move(item.value()), concat(path, path.empty() ? "" : ".", item.key()), depth + 1);
      }
    }
    return value.is_string() && !is_secret(path) ? filled(value, path, depth) : value;
  }

 private:
  [[noreturn]] void fail(const std::string& path, const std::string& problem) const {
    throw InputError(concat(origin_of(config_, path), ": ", path, " ", problem));
  }

  void spend(std::int64_t bytes, const std::string& path, int depth) {
    budget_ -= bytes;
    if (depth > 128 || budget_ < 0) {
      fail(path, "refers to itself, or grows past 64 MiB: check its ${...}");
    }
  }

  /// Each key is resolved once, so that references which double at each step reach the limit quickly.
  nlohmann::json referred_to(const std::string& key, const nlohmann::json& target, int depth) {
    if (const auto found = known_.find(key); found != known_.end()) {
      spend(found->second.second, key, depth);
      return found->second.first;
    }
    const std::int64_t before = budget_;
    nlohmann::json value = resolved(without_secrets(target), key, depth);
    known_[key] = {value, before - budget_};
    return value;
  }

  /// A value that is one reference keeps the type of the key that it refers to.
  nlohmann::json filled(const std::string& text, const std::string& path, int depth) {
    std::string result;
    std::size_t done = 0;
    for (std::size_t open = text.find("${"); open != std::string::npos && text.find('}', open) != std::string::npos;
         open = text.find("${", done)) {
      const std::string key = text.substr(open + 2, text.find('}', open) - open - 2);
      const nlohmann::json target = value_at(config_, key);
      if (target.is_null() || (is_secret(key) && !target.is_boolean())) {
        fail(path,
             "refers to ${" + key + "}, which is no key of the config, or is a secret: write the value in its place");
      }
      nlohmann::json value = referred_to(key, target, depth + 1);
      if (key.size() + 3 == text.size()) {
        return value;
      }
      result += text.substr(done, open - done) + (value.is_string() ? value.get<std::string>() : value.dump());
      done = open + key.size() + 3;
    }
    return result + text.substr(done);
  }

  const Config& config_;
  /// The value of each key that has been referred to, and its cost in bytes.
  std::map<std::string, std::pair<nlohmann::json, std::int64_t>> known_;
  std::int64_t budget_ = std::int64_t{64} << 20U;
};

/// ESPnet's trainer has these keys at the top, where FunASR's has them in `train_conf`.
inline void move_espnet_keys(Config& config) {
  Section({config.values, config.origins}).section("train_conf");  // refuses a value that is not a section
  for (const std::string key :
       {"max_epoch", "max_update", "patience", "resume", "accum_grad", "grad_clip", "grad_clip_type", "grad_noise",
        "use_amp", "train_dtype", "use_tensorboard", "log_interval", "keep_nbest_models", "nbest_averaging_interval",
        "best_model_criterion", "early_stopping_criterion", "val_scheduler_criterion", "no_forward_run", "use_wandb"}) {
    if (!config.values.contains(key)) {
      continue;
    }
    if (const nlohmann::json inner = value_at(config, "train_conf." + key);
        !inner.is_null() && inner != config.values[key]) {
      Section({config.values, config.origins}).fail(key, "differs from train_conf." + key + ": keep one");
    }
    config.values["train_conf"][key] = nlohmann::json(config.values[key]);
    config.origins["train_conf." + key] = origin_of(config, key);
    config.values.erase(key);
  }
}

/// The part of the normal form that needs nothing from outside the config.
inline Config resolve(Config config) {
  interpolate(config);
  move_espnet_keys(config);
  return config;
}

ETUDE_INLINE NormalConfig normalize(Config config, std::optional<DeepSpeedFile> deepspeed, int ranks) {
  NormalConfig normal{.config = resolve(std::move(config)), .deepspeed = std::move(deepspeed)};
  normal.resolved = without_secrets(normal.config.values);
  if (normal.deepspeed) {
    move_settings(*normal.deepspeed, normal.config, ranks);
  }
  return normal;
}

ETUDE_INLINE NormalConfig load_normal_form(Config config, int ranks) {
  std::optional<DeepSpeedFile> deepspeed;
  // The file's path may hold a reference.
  if (const ParallelKeys keys = parallel_keys_from(resolve(config)); keys.use_deepspeed) {
    deepspeed = keys.deepspeed_config.empty() ? DeepSpeedFile{.options = {}} : read_deepspeed(keys.deepspeed_config);
    ranks = count_ranks(*deepspeed, ranks);
  }
  return normalize(std::move(config), std::move(deepspeed), ranks);
}

}  // namespace detail

ETUDE_INLINE void interpolate(Config& config) {
  config.values = detail::Interpolator(config).resolved(config.values, "", 0);
}

}  // namespace etude
