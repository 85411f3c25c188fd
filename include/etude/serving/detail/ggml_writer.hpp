// The layout of whisper.cpp's files: sizes, mel filters, text tokens, and then the tensors under OpenAI's names.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "etude/core/detail/bytes.hpp"
#include "etude/formats/detail/stored_tensor.hpp"
#include "etude/formats/files.hpp"
#include "etude/serving/conversion_report.hpp"
#include "etude/serving/detail/ggml_vocabulary.hpp"
#include "etude/serving/tuned_weights.hpp"
#include "etude/speech/feature_extractors.hpp"

namespace etude::detail {

class GgmlWriter {
 public:
  /// Takes Hugging Face's config.json, preprocessor_config.json and tokenizer.json.
  GgmlWriter(const nlohmann::json& config, const nlohmann::json& features, const nlohmann::json& tokenizer) {
    const auto size = [&](const char* key) {
      const auto value = config.at(key).get<std::int64_t>();
      if (value < 1 || value > (1 << 20)) {
        refuse_ggml(concat("its ", key, " is ", value));
      }
      return value;
    };
    const std::int64_t width = size("d_model");
    const std::int64_t mels = size("num_mel_bins");
    require(config, {{"activation_function", "gelu"},
                     {"scale_embedding", false},
                     {"encoder_ffn_dim", 4 * width},
                     {"decoder_ffn_dim", 4 * width},
                     {"max_source_positions", kFrames}});
    require(
        features,
        {{"feature_size", mels}, {"sampling_rate", 16000}, {"n_fft", 400}, {"hop_length", 160}, {"chunk_length", 30}});
    const std::vector<std::string> tokens = ggml_vocabulary(tokenizer, size("vocab_size"));
    const at::Tensor filters = slaney_mel_filters(check(WhisperFeatureOptions{.feature_size = mels})).contiguous();
    header_ = numbers({kMagic, size("vocab_size"), kFrames, width, size("encoder_attention_heads"),
                       size("encoder_layers"), size("max_target_positions"), width, size("decoder_attention_heads"),
                       size("decoder_layers"), mels, kMostlyHalf, mels, filters.size(1)});
    header_ += bytes_of(filters);
    header_ += numbers({std::ssize(tokens)});
    for (const std::string& token : tokens) {
      header_ += numbers({std::ssize(token)}) + token;
    }
    add_layer("encoder.conv1", "encoder.conv1", {width, mels, 3});
    add_layer("encoder.conv2", "encoder.conv2", {width, width, 3});
    slots_.push_back({"encoder.embed_positions.weight", "encoder.positional_embedding", {kFrames, width}});
    add_blocks("encoder", size("encoder_layers"), width);
    add_layer("encoder.layer_norm", "encoder.ln_post", {width});
    slots_.push_back(
        {"decoder.embed_positions.weight", "decoder.positional_embedding", {size("max_target_positions"), width}});
    slots_.push_back({kTokens, "decoder.token_embedding.weight", {size("vocab_size"), width}, at::kHalf});
    add_blocks("decoder", size("decoder_layers"), width);
    add_layer("decoder.layer_norm", "decoder.ln", {width});
  }

  /// Gives the tensors that training has changed.
  std::vector<ReplacedTensor> write(const TunedWeights& weights, const File& file) const {
    std::map<std::string, const TunedWeight*> unwritten = by_name(weights);
    std::vector<ReplacedTensor> replaced;
    file.write(header_);
    for (const Slot& slot : slots_) {
      const auto entry = unwritten.extract("model." + slot.weight);
      if (!entry || entry.mapped()->after.sizes() != slot.shape) {
        refuse_ggml(concat("it has no model.", slot.weight, " of the shape ", at::IntArrayRef(slot.shape)));
      }
      write_tensor(slot, *entry.mapped(), file);
      if (entry.mapped()->changed) {
        replaced.push_back({{entry.key()}, slot.tensor, slot.dtype == at::kHalf ? "float16" : "float32"});
      }
    }
    std::erase_if(unwritten, [](const auto& entry) { return entry.second->branches.empty(); });
    if (!unwritten.empty()) {
      refuse_ggml("a ggml file has no place for " + list_of(names_of(unwritten), 5));
    }
    return replaced;
  }

 private:
  static constexpr std::int64_t kMagic = 0x67676d6c;
  static constexpr std::int64_t kMostlyHalf = 1;
  static constexpr std::int64_t kFrames = 1500;
  static constexpr std::int64_t kMaxLayers = 1024;
  static constexpr const char* kTokens = "decoder.embed_tokens.weight";

  struct Slot {
    std::string weight;
    std::string tensor;
    Shape shape;
    at::ScalarType dtype = at::kFloat;
  };

  /// Settings that whisper.cpp has built in. A setting that is absent has that value by default.
  static void require(const nlohmann::json& settings, const std::map<std::string, nlohmann::json>& fixed) {
    for (const auto& [key, value] : fixed) {
      if (settings.contains(key) && settings.at(key) != value) {
        refuse_ggml(concat("its ", key, " is ", settings.at(key).dump(), ", and not ", value.dump()));
      }
    }
  }

  static std::string numbers(const std::vector<std::int64_t>& values) {
    std::string bytes;
    for (const std::int64_t value : values) {
      bytes += little_endian(static_cast<std::int32_t>(value));
    }
    return bytes;
  }

  /// Without the output layer, for which whisper.cpp takes the token embedding.
  static std::map<std::string, const TunedWeight*> by_name(const TunedWeights& weights) {
    std::map<std::string, const TunedWeight*> named;
    for (const TunedWeight& weight : weights) {
      named[weight.name] = &weight;
      for (const std::string& name : weight.tied_names) {
        named[name] = &weight;
      }
    }
    const std::string tokens = concat("model.", kTokens);
    if (const auto output = named.extract("proj_out.weight");
        output && named.contains(tokens) && !output.mapped()->after.equal(named.at(tokens)->after)) {
      refuse_ggml("its proj_out.weight differs from its " + tokens + ", and a ggml file has one tensor for both");
    }
    return named;
  }

  static void write_tensor(const Slot& slot, const TunedWeight& weight, const File& file) {
    const at::Tensor values = in_file_order(weight.after.to(slot.dtype));
    if (!values.isfinite().all().item<bool>()) {
      throw InputError(concat("'", weight.name, "' reaches ", weight.after.abs().max().item<double>(),
                              ", which a ggml file's 16 bits cannot hold: choose other weights of the run"));
    }
    // ggml lists the innermost dimension first, and has a convolution's bias as a column.
    Shape sizes(slot.shape.rbegin(), slot.shape.rend());
    if (slot.tensor.starts_with("encoder.conv") && sizes.size() == 1) {
      sizes.insert(sizes.begin(), 1);
    }
    file.write(numbers({std::ssize(sizes), std::ssize(slot.tensor), slot.dtype == at::kHalf ? 1 : 0}) + numbers(sizes) +
               slot.tensor);
    file.write(bytes_of(values));
  }

  void add_layer(const std::string& layer, const std::string& name, const Shape& shape) {
    slots_.push_back({layer + ".weight", name + ".weight", shape, shape.size() > 1 ? at::kHalf : at::kFloat});
    if (!name.ends_with(".key")) {
      slots_.push_back({layer + ".bias", name + ".bias", {shape.front()}});
    }
  }

  void add_attention(const std::string& layer, const std::string& name, std::int64_t width) {
    add_layer(layer + "_layer_norm", name + "_ln", {width});
    add_layer(layer + ".q_proj", name + ".query", {width, width});
    add_layer(layer + ".k_proj", name + ".key", {width, width});
    add_layer(layer + ".v_proj", name + ".value", {width, width});
    add_layer(layer + ".out_proj", name + ".out", {width, width});
  }

  void add_blocks(const std::string& side, std::int64_t count, std::int64_t width) {
    if (count > kMaxLayers) {
      refuse_ggml(concat("its ", side, "_layers is ", count));
    }
    for (std::int64_t i = 0; i < count; ++i) {
      const std::string layer = concat(side, ".layers.", i, ".");
      const std::string block = concat(side, ".blocks.", i, ".");
      add_attention(layer + "self_attn", block + "attn", width);
      if (side == "decoder") {
        add_attention(layer + "encoder_attn", block + "cross_attn", width);
      }
      add_layer(layer + "final_layer_norm", block + "mlp_ln", {width});
      add_layer(layer + "fc1", block + "mlp.0", {4 * width, width});
      add_layer(layer + "fc2", block + "mlp.2", {width, 4 * width});
    }
  }

  std::string header_;
  std::vector<Slot> slots_;
};

}  // namespace etude::detail
