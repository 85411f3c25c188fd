// What etude-asr chooses on a GPU where the config is silent: the batches' shapes, CUDA graphs and 16-bit weights.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "asr/recipe.hpp"

namespace asr {

/// What the choices need to know about a model.
struct ModelTraits {
  /// Why more padding would make the loss wrong; empty if the model is given the lengths, and heeds them.
  std::string why_no_padding{};
  /// Whether the step has no read of the device's values, as far as can be told without running it.
  bool can_be_captured = true;
  bool recomputes = false;
  /// Whether the front end gives every recording the same number of frames.
  bool has_one_length = false;
  /// Whether the residual stream stays in fp32 when the matrices and embeddings are in 16 bits.
  bool takes_working_dtype = true;
  /// Whether layers are skipped at random. Each such layer then has its own graphs, and the rest runs eagerly.
  bool skips_layers = false;
};

/// The batches follow from the data's keys, the model and the device on which the run began, and never from the ranks
/// or the policy. So every layout gives the same result, and all ranks choose alike without a word.
class GpuDefaults {
 public:
  /// Sets the recipe's sampler. Call it before the data is opened.
  GpuDefaults(Recipe& recipe, ModelTraits model, const etude::World& world,
              const std::optional<etude::CheckpointState>& resumed)
      : recipe_(recipe), model_(std::move(model)), world_(world) {
    const bool wants_graphs = world.device().is_cuda() && recipe.has_whole_graph();
    if (resumed) {
      take_up(resumed->train_data);
    } else if (wants_graphs) {
      choose_shapes();
    }
    has_few_shapes_ = rounds_frames_ || recipe.data.sampler.num_shapes > 0 || model_.has_one_length;
    rounds_targets_ = rounds_frames_ || (wants_graphs && has_few_shapes_ && model_.can_be_captured);
  }

  etude::SpeechPipeline padded(etude::SpeechPipeline pipeline) const {
    pipeline.round_frames = rounds_frames_;
    pipeline.round_targets = rounds_targets_;
    return pipeline;
  }

  /// Sets the recipe's graphs and parallel policy, and adds a notice of all that was chosen.
  void finish(const etude::ModuleView& module, std::vector<etude::Notice>& notices) {
    std::vector<std::string> chosen;
    if (rounds_frames_) {
      const std::int64_t shapes = recipe_.data.sampler.num_shapes;
      chosen.push_back(shapes > 0 ? c10::str("batches of ", shapes, " lengths") : "padding to few lengths");
    }
    if (world_.device().is_cuda() && recipe_.has_whole_graph()) {
      chosen.push_back(choose_graphs(module));
    }
    if (world_.device().is_cuda() && choose_working_dtype()) {
      chosen.emplace_back("working weights in bf16");
    }
    std::string text;
    for (const std::string& choice : chosen) {
      text += (text.empty() ? "chosen for the GPU: " : "; ") + choice;
    }
    if (!text.empty()) {
      notices.push_back({.message = text});
    }
  }

 private:
  /// On speech of 2 to 15 s, so many shapes leave 5% of padding.
  static constexpr std::int64_t kShapes = 16;
  /// Each size of batch has a few lengths of transcripts, and a few of frames.
  static constexpr std::int64_t kMaxGraphs = 128;
  /// A graph of the step hands on all gradients at its end, so the ranks' traffic cannot overlap backward. With more
  /// trained values than this for each batch of an update, that costs more than the graph saves.
  static constexpr std::int64_t kMostValuesToSend = std::int64_t{1} << 28U;

  /// Whether the config's batches have few shapes once they are padded, and so stay as they are. In sorted batches,
  /// the length follows from the number of utterances. A front end of one length makes a short utterance cost as much
  /// as a long one, so regrouping the short ones into large batches would take far more memory.
  bool keeps_batches() const {
    const etude::SamplerOptions& sampler = recipe_.data.sampler;
    return sampler.batch_type == etude::BatchType::example || model_.has_one_length ||
           (sampler.batch_type == etude::BatchType::length && sampler.sort_size > 0);
  }

  /// Why any other batches cannot be regrouped; empty if they can.
  std::string why_not_regrouped() const {
    const etude::SamplerOptions& sampler = recipe_.data.sampler;
    for (const auto& [applies, why] :
         {std::pair{sampler.batch_type == etude::BatchType::token, "batch_type is token"},
          {!sampler.shuffle, "shuffle is off"},
          {recipe_.gives("/dataset_conf/sort_size"), "sort_size is 0"},
          {recipe_.data.data_split_num > 1, "each slice of data_split_num would have its own shapes"}}) {
      if (applies) {
        return why;
      }
    }
    return "";
  }

  void choose_shapes() {
    if (recipe_.gives("/dataset_conf/num_shapes")) {
      why_no_shapes_ = "num_shapes is 0";
    } else if (!model_.why_no_padding.empty()) {
      why_no_shapes_ = model_.why_no_padding;
    } else if (!keeps_batches()) {
      why_no_shapes_ = why_not_regrouped();
    }
    rounds_frames_ = why_no_shapes_.empty() && model_.can_be_captured;
    if (rounds_frames_ && !keeps_batches()) {
      recipe_.data.sampler.num_shapes = kShapes;
    }
  }

  /// On any device, a stored run goes on with the batches that it began with.
  void take_up(const etude::Facts& stored) {
    why_no_shapes_ = "the run began with batches of many shapes";
    rounds_frames_ = stored.contains(etude::kRoundFramesFact);
    if (rounds_frames_ && stored.contains("num_shapes") && !recipe_.gives("/dataset_conf/num_shapes") &&
        !keeps_batches() && why_not_regrouped().empty()) {
      const std::string& text = stored.at("num_shapes");
      std::from_chars(text.data(), text.data() + text.size(), recipe_.data.sampler.num_shapes);
    }
  }

  std::string why_no_graphs(const etude::ModuleView& module) const {
    if (!model_.can_be_captured) {
      return "the model reads the device's values on the host";
    }
    if (model_.recomputes) {
      return "recompute is set";
    }
    if (!model_.skips_layers && !recipe_.rest.section("train_conf").get("kernels", true)) {
      return "the losses wait for the device without etude's kernels";
    }
    if (recipe_.parallel.policy_for(world_).stage() == 3) {
      return "the parallel policy shards the weights";
    }
    std::int64_t trained = 0;
    for (const auto& [name, weight] : module.parameters()) {
      trained += weight.requires_grad() ? weight.numel() : 0;
    }
    if (!model_.skips_layers && std::max(world_.size(), recipe_.ranks) > 1 &&
        trained / recipe_.fit.accum_grad > kMostValuesToSend) {
      return "so many gradients are better sent while backward runs";
    }
    return has_few_shapes_ ? "" : why_no_shapes_;
  }

  std::string choose_graphs(const etude::ModuleView& module) {
    etude::GraphOptions& graphs = recipe_.fit.graphs;
    const auto choose = [&](const std::string& key, auto& field, auto value) {
      field = recipe_.gives("/train_conf/graphs/" + key) ? field : value;
    };
    choose("max_graphs", graphs.max_graphs, kMaxGraphs);
    if (graphs.max_graphs == 0) {
      return "no CUDA graphs, since graphs.max_graphs is 0";
    }
    if (recipe_.graphs == Graphs::automatic) {
      if (const std::string why = why_no_graphs(module); !why.empty()) {
        graphs.max_graphs = 0;
        return "no CUDA graphs, since " + why;
      }
      choose("eager_calls", graphs.eager_calls, 2);
      choose("required", graphs.required, false);
    }
    return model_.skips_layers ? "CUDA graphs of each layer that may be skipped" : "CUDA graphs of the step";
  }

  /// Autocast rounds the matrices to bf16 at each use anyway. The optimizer goes on stepping fp32 weights.
  bool choose_working_dtype() {
    std::optional<etude::DdpOptions>& ddp = recipe_.parallel.ddp;
    if (!ddp || !model_.takes_working_dtype || !recipe_.optimizer.elementwise() ||
        recipe_.gives("/parallel_conf/working_dtype") || !recipe_.rest.section("train_conf").get("use_bf16", false)) {
      return false;
    }
    ddp->working_dtype = torch::kBFloat16;
    recipe_.parallel.policy_for = [options = *ddp](const etude::World& world) -> etude::AnyParallelPolicy {
      return etude::DdpPolicy(world, options);
    };
    return true;
  }

  Recipe& recipe_;
  ModelTraits model_;
  etude::World world_;
  bool rounds_frames_ = false;
  bool rounds_targets_ = false;
  bool has_few_shapes_ = false;
  std::string why_no_shapes_;
};

}  // namespace asr
