// The keys at the top of a config.
#pragma once

#include "etude/config/detail/dotted_keys.hpp"
#include "etude/config/detail/keys/values.hpp"
#include "etude/config/secrets.hpp"
#include "etude/config/training_config.hpp"

namespace etude {
namespace detail {

inline void refuse_unsupported(Section& top) {
  const std::string mirror = "is not supported: to keep a run in object storage, set train_conf.mirror.remote";
  const std::string narrow =
      "would round the weights themselves: set train_conf.use_bf16 or use_fp16, and parallel_conf.working_dtype";
  for (const auto& [key, why] : {std::pair{"oss_bucket", mirror},
                                 {"use_pai", mirror},
                                 {"fp16", narrow},
                                 {"bf16", narrow},
                                 {"init", "is not supported: initialise the weights in the model's constructor"}}) {
    if (top.has(key) && top.raw(key) != false) {
      top.fail(key, why);
    }
  }
}

inline JoinOptions join_options_from(Section& top) {
  JoinOptions options;
  if (const auto name = top.get<std::string>("device", ""); top.has("device")) {
    try {
      World(options.device.emplace(name));
    } catch (const c10::Error&) {
      top.fail("device", "cannot be '" + name + "': choose from cpu, cuda and cuda:N");
    } catch (const InputError& error) {
      top.fail("device", std::string("cannot be used: ") + error.what());
    }
  }
  if (top.has("dist_timeout")) {
    top.read_within("dist_timeout", options.timeout_seconds.emplace(), 0.1, 1e6);
  }
  return options;
}

/// The corpora under a key: one path, or a list of paths and of objects with a `path`, a `name` and a `weight`.
inline std::vector<CorpusSpec> corpora_from(Section& section, const std::string& key) {
  if (!section.has(key)) {
    return {};
  }
  if (!section.raw(key).is_array()) {
    return {{section.require<std::filesystem::path>(key)}};
  }
  std::vector<CorpusSpec> corpora;
  for (const nlohmann::json& item : section.raw(key)) {
    try {
      Section own({.values = item.is_object() ? item : nlohmann::json{{"path", item}}});
      corpora.push_back({own.require<std::filesystem::path>("path"), own.get<std::string>("name", ""),
                         own.get<std::optional<double>>("weight", std::nullopt)});
      own.finish();
    } catch (const InputError& error) {
      section.fail(key,
                   concat("has an item, ", without_secrets(item).dump().substr(0, 200), ", in which ", error.what()));
    }
  }
  if (corpora.empty()) {
    section.fail(key, "is an empty list: name a corpus in it");
  }
  return corpora;
}

inline std::vector<ScopeRule> scope_map_of(Section& section) {
  const std::vector<std::string> items = items_of(section, "scope_map");
  if (items.size() % 2 != 0 && items != std::vector<std::string>{""}) {
    section.fail("scope_map", "must be pairs of a prefix in the file and one in the model; write None for no prefix");
  }
  std::vector<ScopeRule> rules;
  for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
    rules.push_back({items[i], items[i + 1]});
  }
  return rules;
}

ETUDE_INLINE void read_options(Section& section, PretrainedOptions& options) {
  options.path = section.require<std::filesystem::path>("path");
  options.scope_map = scope_map_of(section);
  section.read("excludes", options.excludes);
  section.read("ignore_init_mismatch", options.ignore_init_mismatch);
  section.read("strict", options.strict);
  section.read("src", options.src);
  section.read("dst", options.dst);
  section.read("file_excludes", options.file_excludes);
}

/// One item for each file that `init_param` names.
ETUDE_INLINE std::vector<PretrainedOptions> pretrained_options_from(Section& top) {
  const std::vector<ScopeRule> scope_map = scope_map_of(top);
  const std::vector<std::string> excludes = patterns_of(top, "excludes");
  const bool ignore_mismatch = top.get("ignore_init_mismatch", false);
  std::vector<PretrainedOptions> all;
  for (const std::string& text : top.get("init_param", std::vector<std::string>{})) {
    if (!says_none(text)) {
      PretrainedOptions& options = all.emplace_back(top.checked([&] { return parse_init_param(text); }));
      options.scope_map = scope_map;
      options.excludes = excludes;
      options.ignore_init_mismatch = ignore_mismatch;
    }
  }
  return all;
}

ETUDE_INLINE void read_options(Section& section, FreezeOptions& options) {
  options.freeze_param = patterns_of(section, "freeze_param");
  section.read("lora_only", options.lora_only);
  section.choose("lora_bias", options.lora_bias,
                 {{"none", LoraBias::none}, {"all", LoraBias::all}, {"lora_only", LoraBias::lora_only}});
}

ETUDE_INLINE void read_options(Section& section, ProfilerOptions& options) {
  section.read("path", options.path);
  section.read("first_update", options.first_update);
  section.read("updates", options.updates);
  section.read("record_shapes", options.record_shapes);
}

}  // namespace detail

ETUDE_INLINE void TrainingConfig::read_top(bool reads_corpora) {
  detail::refuse_unsupported(rest);
  if (reads_corpora) {
    train_corpora = detail::corpora_from(rest, "train_data_set_list");
    train_data_set_list = train_corpora.size() == 1 ? std::optional(train_corpora[0].path) : std::nullopt;
  } else {
    rest.read("train_data_set_list", train_data_set_list);
  }
  rest.read("valid_data_set_list", valid_data_set_list);
  rest.read("guard_data_set_list", guard_data_set_list);
  if (guard_data_set_list && !valid_data_set_list) {
    rest.fail("guard_data_set_list", "only turns weights down: give a valid_data_set_list too, to rank them by");
  }
  rest.read("output_dir", output_dir);
  join = detail::join_options_from(rest);
  rest.read_within("ncpu", backend.ncpu, 1, 4096);
  rest.read("cudnn_enabled", backend.cudnn_enabled);
  rest.read("cudnn_benchmark", backend.cudnn_benchmark);
  rest.read("cudnn_deterministic", backend.cudnn_deterministic);
  rest.read("enable_tf32", backend.enable_tf32);
  rest.read("cudnn_attention", backend.cudnn_attention);
  pretrained = detail::pretrained_options_from(rest);
  detail::read_options(rest, freeze);
  rest.ignore({"hub", "model_revision", "trust_remote_code", "backend", "log_level", "debug", "ngpu",
               "unused_parameters", "dist_backend", "dist_init_method", "dist_launcher"});
  // parallel_keys_from reads these keys, or normalize has moved them. They are listed for the suggestions.
  for (const char* key : {"use_fsdp", "use_deepspeed", "deepspeed_config", "parallel_conf", "max_epoch", "max_update",
                          "accum_grad", "grad_clip"}) {
    rest.has(key);
  }
}

ETUDE_INLINE void TrainingConfig::read_profile() {
  const Section profile = rest.section("profile");
  profiler = {.path = output_dir / "trace.json", .updates = rest.has("profile") ? 3 : 0};
  detail::read_whole(profile, profiler);
  profile.checked([&] { return Profiler(profiler); });
}

ETUDE_INLINE std::vector<Notice> TrainingConfig::notices() const {
  std::vector<Notice> all;
  if (!rest.ignored_keys().empty()) {
    all.push_back({.message = "these keys have no effect here: " + detail::list_of(rest.ignored_keys(), 99)});
  }
  const nlohmann::json model = detail::value_at(normal_.config, "model");
  if (model.is_string() && !normal_.config.values.contains("model_conf") && pretrained.empty()) {
    all.push_back({.kind = NoticeKind::warning,
                   .message = "FunASR would download or load " + model.dump() +
                              ", which etude does not: to start from its weights, set init_param"});
  }
  return all;
}

}  // namespace etude
