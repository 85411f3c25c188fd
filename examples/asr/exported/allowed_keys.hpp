// What a run takes from an exported file's config. The file is data, so it chooses only what is listed here: never a
// program, an account, a reporter, a mirror, a device or a place to write to.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "asr/run_folder.hpp"

namespace asr {

/// The keys of a FunASR config that the export has built the model from.
inline const Keys kExportedKeys{"model",        "model_conf", "encoder",        "encoder_conf",      "decoder",
                                "decoder_conf", "predictor",  "predictor_conf", "normalize",         "normalize_conf",
                                "ctc",          "ctc_conf",   "seaco_decoder",  "seaco_decoder_conf"};

/// The keys that only FunASR reads, when it loads the trained model and decodes with it.
inline const Keys kLoaderKeys{
    // Its constructors.
    "ctc_weight", "interctc_weight", "lsm_weight", "length_normalized_loss", "share_embedding", "ignore_id", "blank_id",
    "sos", "eos", "predictor_weight", "predictor_bias", "sampling_ratio", "tokenizer_conf.split_with_space",
    "tokenizer_conf.unk_symbol", "frontend_conf.filter_length_min", "frontend_conf.filter_length_max", "inner_dim",
    "NO_BIAS", "train_decoder", "seaco_weight", "seaco_lsm_weight", "use_decoder_embedding",
    // Its decoding.
    "beam_size", "decoding_ctc_weight", "penalty", "nbest", "maxlenratio", "minlenratio", "pred_timestamp", "language",
    "use_itn", "text_norm", "ban_emo_unk", "output_timestamp", "chunk_size", "encoder_chunk_look_back",
    "decoder_chunk_look_back", "clas_scale"};

/// The other keys at the top that a run inherits.
inline const Keys kInheritedKeys{
    // The model's input.
    "frontend", "frontend_conf", "tokenizer", "tokenizer_conf", "specaug", "specaug_conf", "dataset",
    // The updates.
    "optim", "optim_conf", "optimizers", "scheduler", "scheduler_conf", "seed", "freeze_param", "lora_only",
    "lora_bias", "recompute", "graphed"};

/// The keys that only an LLMASR has. The export has built that model and its decoding from them.
inline const Keys kLlmKeys{"audio_encoder", "audio_encoder_conf", "audio_adaptor",  "audio_adaptor_conf", "llm",
                           "llm_conf",      "max_new_tokens",     "length_penalty", "num_beams",          "prompt"};

/// The keys that a run inherits in `train_conf`. ESPnet's trainer has them at the top.
inline const Keys kInheritedTrainKeys{
    // The updates.
    "max_epoch", "max_update", "accum_grad", "grad_clip", "grad_clip_type", "grad_noise", "use_bf16", "use_fp16",
    "use_amp", "loss_scaler", "running_average", "seed",
    // Validation, and the choice of weights.
    "log_interval", "validate_interval", "save_checkpoint_interval", "patience", "early_stopping",
    "early_stopping_patience", "early_stopping_criterion", "val_scheduler_criterion", "best_model_criterion",
    "avg_keep_nbest_models_type", "keep_nbest_models", "avg_nbest_model", "nbest_averaging_interval"};

/// The keys that a run inherits in `dataset_conf`.
inline const Keys kInheritedDatasetKeys{
    // The batches.
    "batch_sampler", "batch_type", "batch_size", "batch_size_sample_max", "sort_size", "shuffle", "length_jitter",
    "keep_oversized", "num_shapes", "pad_multiple", "float_pad_value", "num_workers", "data_split_num",
    // The utterances.
    "index_ds", "preprocessor_speech", "preprocessor_speech_conf", "preprocessor_text", "preprocessor_text_conf",
    "seaco_id"};

/// The filters in `dataset_conf`. They were chosen for other data, so only a run of release 544e3c4 has inherited them.
inline const Keys kLengthKeys{"min_source_length", "max_source_length", "min_target_length", "max_target_length",
                              "max_token_length"};

/// The keys of `frontend_conf` and `tokenizer_conf` that name files.
inline const Keys kFileKeys{"token_list", "seg_dict", "seg_dict_file", "bpemodel", "non_linguistic_symbols",
                            "cmvn_file"};

/// Which rules a run takes its export's config by. A stored run keeps the rules that it began with.
enum class Inheritance : std::uint8_t { present, released };

/// The classes that `etude-export` builds. FunASR's other classes download models, or evaluate their options as Python.
inline const Keys kPlainClasses{
    // Models.
    "BiCifParaformer", "Branchformer", "Conformer", "ContextualParaformer", "EBranchformer", "Paraformer",
    "ParaformerStreaming", "SANM", "SeacoParaformer", "SenseVoiceSmall", "Transformer",
    // Encoders.
    "BranchformerEncoder", "ChunkConformerEncoder", "ConformerEncoder", "EBranchformerEncoder", "SANMEncoder",
    "SANMEncoderChunkOpt", "SANMEncoderChunkOptExport", "SANMEncoderExport", "SenseVoiceEncoderSmall",
    "TransformerEncoder",
    // Decoders.
    "ContextualParaformerDecoder", "ContextualParaformerDecoderExport", "DynamicConvolution2DTransformerDecoder",
    "DynamicConvolutionTransformerDecoder", "FsmnDecoder", "FsmnDecoderSCAMAOpt",
    "LightweightConvolution2DTransformerDecoder", "LightweightConvolutionTransformerDecoder", "ParaformerDecoderSAN",
    "ParaformerDecoderSANExport", "ParaformerSANDecoder", "ParaformerSANMDecoder", "ParaformerSANMDecoderExport",
    "ParaformerSANMDecoderOnlineExport", "ParaformerSANMDecoder_v2_community", "TransformerDecoder",
    // Other parts.
    "CifPredictor", "CifPredictorV2", "CifPredictorV2Export", "CifPredictorV3", "CifPredictorV3Export", "PifPredictor",
    "GlobalMVN", "UtteranceMVN", "SpecAug", "SpecAugLFR", "WavFrontend", "WavFrontendOnline", "wav_frontend",
    "CharTokenizer", "SentencepiecesTokenizer"};

/// Whether the config is an LLMASR as `etude-export` builds it, and `name` is one of that model's classes.
inline bool is_llm_class(const nlohmann::json& config, const nlohmann::json& name) {
  const etude::Facts values = values_of(config, {"/model", "/audio_"});
  const auto is = [&](const char* key, const nlohmann::json& value) {
    return values.contains(key) && values.at(key) == value.dump();
  };
  return is("model", "LLMASR") && is("audio_adaptor", "Linear") &&
         (is("audio_encoder_conf.hub", "ms") || is("audio_encoder_conf.hub", "hf")) &&
         (name == "LLMASR" || name == "WhisperFrontend" || name == "HuggingfaceTokenizer");
}

/// Refuses an inherited config with any other class, since FunASR builds those classes when it loads the run's folder.
inline void require_plain_classes(const nlohmann::json& config, const std::string& file) {
  for (const nlohmann::json& section : {config, config.value("model_conf", nlohmann::json())}) {
    for (const char* part : {"model", "encoder", "decoder", "seaco_decoder", "predictor", "normalize", "specaug",
                             "frontend", "tokenizer"}) {
      const nlohmann::json name = section.is_object() ? section.value(part, nlohmann::json()) : nullptr;
      if (!name.is_null() && !is_llm_class(config, name) &&
          (!name.is_string() || std::ranges::count(kPlainClasses, name.get<std::string>()) == 0)) {
        throw etude::InputError(file + " has " + name.dump() + " as its " + part +
                                ", which is no class that etude-export builds: export the model yourself");
      }
    }
  }
}

/// Takes out the keys whose models FunASR downloads and runs when it loads an LLMASR's folder.
inline void erase_sources(nlohmann::json& config) {
  for (const std::string section : {"", "/model_conf"}) {  // the model's constructor gets either
    for (const char* key : {"/audio_encoder", "/audio_encoder_conf/init_param_path", "/llm_conf/init_param_path",
                            "/tokenizer_conf/init_param_path"}) {
      if (const nlohmann::json::json_pointer source(section + key); config.contains(source)) {
        config[source.parent_pointer()].erase(source.back());
      }
    }
  }
}

/// The part of an exported FunASR config that a run inherits.
inline nlohmann::json inherited_config(const nlohmann::json& exported, Inheritance rules) {
  nlohmann::json values = nlohmann::json::object();
  const auto copy = [](const nlohmann::json& from, const Keys& keys, nlohmann::json& to) {
    for (const std::string& key : keys) {
      if (from.contains(key)) {
        to[key] = from.at(key);
      }
    }
  };
  for (const Keys* keys : {&kExportedKeys, &kLoaderKeys, &kInheritedKeys, &kLlmKeys, &kInheritedTrainKeys}) {
    copy(exported, *keys, values);
  }
  copy(exported.value("dataset_conf", nlohmann::json()), kInheritedDatasetKeys, values["dataset_conf"]);
  if (rules == Inheritance::released) {
    copy(exported.value("dataset_conf", nlohmann::json()), kLengthKeys, values["dataset_conf"]);
  }
  copy(exported.value("train_conf", nlohmann::json()), kInheritedTrainKeys, values["train_conf"]);
  // The export has packed these files, and its copies serve where a config names none.
  for (const std::string& key : kFileKeys) {
    for (const char* section : {"tokenizer_conf", "frontend_conf"}) {
      if (values.contains(section) && values[section].contains(key) && values[section][key].is_string()) {
        values[section].erase(key);
      }
    }
  }
  erase_sources(values);
  return values;
}

/// Takes out of an inherited config the ranking, which was chosen for a trainer without error rates.
inline void erase_ranking(nlohmann::json& inherited) {
  for (const char* key : {"avg_keep_nbest_models_type", "best_model_criterion"}) {
    inherited.erase(key);
    if (inherited["train_conf"].is_object()) {
      inherited["train_conf"].erase(key);
    }
  }
}

/// Lets an inherited warm-up be fitted to the run, unless the user's `given` options say how long the warm-up is.
inline void fit_inherited_warmup(nlohmann::json& inherited, const nlohmann::json& given) {
  const nlohmann::json name = inherited.value("scheduler", nlohmann::json());
  const bool warms_up = name.is_null() || name == "warmuplr" || name == "noamlr" || name == "custom_lambdalr";
  if (warms_up && inherited.value("scheduler_conf", nlohmann::json()).is_object() && !given.contains("warmup_steps") &&
      !given.contains("total_steps")) {
    inherited["scheduler_conf"]["fit_to_run"] = true;
  } else if (inherited.contains("scheduler_conf") && inherited["scheduler_conf"].is_object()) {
    inherited["scheduler_conf"].erase("fit_to_run");
  }
}

/// Takes out of an inherited config the options of an optimizer or a scheduler that the user's config has replaced.
inline void adapt_updates(nlohmann::json& inherited, const nlohmann::json& given) {
  for (const auto& [part, otherwise] :
       {std::pair<std::string, std::string>{"optim", "adam"}, {"scheduler", "warmuplr"}}) {
    const nlohmann::json name = inherited.value(part, nlohmann::json(otherwise));
    if (given.contains("optimizers") || given.value(part, name) != name) {
      inherited.erase(part);
      inherited.erase(part + "_conf");
    }
  }
  fit_inherited_warmup(inherited, given.value("scheduler_conf", nlohmann::json()));
  if (inherited.contains("optimizers")) {
    for (nlohmann::json& item : inherited["optimizers"]) {
      if (item.is_object()) {
        fit_inherited_warmup(item, {});
      }
    }
  }
}

}  // namespace asr
