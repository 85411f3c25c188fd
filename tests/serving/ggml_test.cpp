// The layout that whisper.cpp's loader reads. scripts/runtimes runs whisper.cpp itself.
#include "etude/serving/ggml.hpp"

#include "support/testing.hpp"

namespace testing {
namespace {

/// A multilingual Whisper of width 2, with one layer on each side.
struct NarrowWhisper {
  NarrowWhisper() {
    nlohmann::json& vocabulary = tokenizer["model"]["vocab"];
    for (int id = 0; id < 50257; ++id) {
      vocabulary[id == 0 ? "Ġa" : std::to_string(id)] = id;
    }
    const std::map<int, std::string> marks{{50257, "endoftext"}, {50258, "startoftranscript"}, {50259, "en"},
                                           {50358, "translate"}, {50359, "transcribe"},        {50363, "notimestamps"}};
    for (const auto& [id, mark] : marks) {
      tokenizer["added_tokens"].push_back({{"id", id}, {"content", "<|" + mark + "|>"}});
    }
    add("decoder.embed_tokens.weight", {51865, 2});
    weights[0].tied_names = {"proj_out.weight"};
    add("decoder.embed_positions.weight", {6, 2});
    add("encoder.embed_positions.weight", {1500, 2});
    add_layer("encoder.conv1", {2, 80, 3});
    add_layer("encoder.conv2", {2, 2, 3});
    for (const std::string side : {"encoder", "decoder"}) {
      add_layer(side + ".layer_norm", {2});
      add_layer(side + ".layers.0.final_layer_norm", {2});
      add_layer(side + ".layers.0.fc1", {8, 2});
      add_layer(side + ".layers.0.fc2", {2, 8});
    }
    for (const std::string name :
         {"encoder.layers.0.self_attn", "decoder.layers.0.self_attn", "decoder.layers.0.encoder_attn"}) {
      add_layer(name + "_layer_norm", {2});
      add(name + ".k_proj.weight", {2, 2});
      for (const char* part : {".q_proj", ".v_proj", ".out_proj"}) {
        add_layer(name + part, {2, 2});
      }
    }
  }

  void add(const std::string& name, at::IntArrayRef shape) {
    weights.push_back({.name = "model." + name, .after = torch::randn(shape), .changed = true, .branches = {"model"}});
  }

  void add_layer(const std::string& name, at::IntArrayRef shape) {
    add(name + ".weight", shape);
    add(name + ".bias", {shape[0]});
  }

  etude::detail::GgmlWriter writer() const { return {config, {{"n_fft", 400}}, tokenizer}; }

  nlohmann::json config{
      {"vocab_size", 51865}, {"d_model", 2},        {"num_mel_bins", 80},           {"max_target_positions", 6},
      {"encoder_layers", 1}, {"decoder_layers", 1}, {"encoder_attention_heads", 1}, {"decoder_attention_heads", 2}};
  nlohmann::json tokenizer;
  etude::TunedWeights weights;
};

std::string int32_bytes(const std::vector<std::int32_t>& values) {
  return {reinterpret_cast<const char*>(values.data()), 4 * values.size()};
}

TEST_CASE("a ggml file has whisper.cpp's layout, or the model is refused") {
  const TempDir dir;
  NarrowWhisper model;
  const etude::detail::GgmlWriter writer = model.writer();
  const auto write = [&] {
    return writer.write(model.weights, etude::detail::File(dir / "a.bin", O_WRONLY | O_CREAT));
  };
  CHECK(write().size() == 11 + 15 + 24);
  const std::string bytes = read_file(dir / "a.bin");
  const auto has = [&](const std::string& part) { return bytes.find(part) != std::string::npos; };
  CHECK(bytes.substr(0, 56) == "lmgg" + int32_bytes({51865, 1500, 2, 1, 1, 6, 2, 2, 1, 80, 1, 80, 201}));
  CHECK(etude::detail::number_at<float>(bytes, 60) == Approx(0.02486259));  // in OpenAI's mel_filters.npz
  CHECK(bytes.substr(56 + (4 * 80 * 201), 15) == int32_bytes({50257, 2}) + " a" + int32_bytes({1}) + "1");
  CHECK(has(int32_bytes({3, 20, 1, 3, 80, 2}) + "encoder.conv1.weight"));
  CHECK(has(int32_bytes({2, 18, 0, 1, 2}) + "encoder.conv1.bias"));
  CHECK(has(int32_bytes({2, 28, 0, 2, 6}) + "decoder.positional_embedding"));
  const Tensor last = model.weights[model.weights.size() - 2].after.to(torch::kHalf);
  CHECK(has(int32_bytes({2, 38, 1, 2, 2}) + "decoder.blocks.0.cross_attn.out.weight" +
            std::string(static_cast<const char*>(last.const_data_ptr()), 8)));

  model.add("decoder.layers.0.self_attn.k_proj.bias", {2});
  CHECK_THAT(refusal_of(write), ContainsSubstring("no place for model.decoder.layers.0.self_attn.k_proj.bias"));
  model.weights[0].after[5][1] = 70000;
  CHECK_THAT(refusal_of(write), ContainsSubstring("embed_tokens.weight' reaches 70000"));
  model.weights[0].tied_names.clear();
  model.weights.push_back({.name = "proj_out.weight", .after = torch::zeros({51865, 2})});
  CHECK_THAT(refusal_of(write), ContainsSubstring("proj_out.weight differs"));

  const auto refusal = [&] { return refusal_of([&] { model.writer(); }); };
  model.config["vocab_size"] = 51866;
  CHECK_THAT(refusal(), ContainsSubstring("its token 50359 is not <|translate|>"));
  model.tokenizer["added_tokens"].push_back({{"id", 51865}, {"content", "<|noise|>"}});
  CHECK_THAT(refusal(), ContainsSubstring("added tokens '<|noise|>'"));
  model.config["activation_function"] = "relu";
  CHECK_THAT(refusal(), ContainsSubstring("activation_function is \"relu\""));
}

}  // namespace
}  // namespace testing
