// etude's rounds of `recipes`. training.py is the peers' side.
#include <etude/etude.hpp>
#include <filesystem>
#include <fstream>

#include "bench/contest.hpp"
#include "bench/recipes/job.hpp"
#include "bench/recipes/plain_conformer.hpp"
#include "support/heap.hpp"
#include "support/resident.hpp"
#include "support/stopwatch.hpp"
#include "support/tensor_bytes.hpp"

namespace bench {
namespace {

/// speech, speech_lengths, text and text_lengths.
using RecipeBatch = std::vector<torch::Tensor>;

std::vector<RecipeBatch> batches_of(const RecipeJob& job, const Heat& heat) {
  std::vector<RecipeBatch> batches;
  for (const std::vector<int>& round : heat.rounds) {
    for (const int number : round) {
      const etude::WeightsFile file(c10::str(job.folder, "/batches/", number, ".safetensors"));
      batches.push_back(
          {file.read("speech"), file.read("speech_lengths"), file.read("text"), file.read("text_lengths")});
    }
  }
  return batches;
}

etude::StepOutput step_of(etude::ExportedModule& model, const RecipeBatch& batch) { return model->step(batch); }

etude::StepOutput step_of(plain::Conformer& model, const RecipeBatch& batch) {
  return {.loss = model(batch[0], batch[1], batch[2], batch[3]), .weight = batch[0].size(0)};
}

/// Answers at each round's end, and holds the run up until the next round. A `fit` for each round would need a warm-up
/// for each, since `fit` makes its optimizer's state anew.
class RoundKeeper {
 public:
  explicit RoundKeeper(const Heat& heat) : rounds_(heat.rounds) {}

  /// The present round's figures.
  nlohmann::json figures;

  bool warming_up() const { return round_ == 0; }

  void on_update_end(etude::Run& /*run*/) {
    if (++updates_ < rounds_.at(round_).size()) {
      return;
    }
    figures["ms"] = 1000 * watch_.seconds() / static_cast<double>(updates_);
    figures["peak_mb"] = support::memory_figure("VmHWM") / 1e6;
    if (!answer_and_wait(figures)) {
      throw etude::Error("the bench has ended before its last round");
    }
    ++round_;
    updates_ = 0;
    watch_ = {};
  }

 private:
  std::vector<std::vector<int>> rounds_;
  std::size_t round_ = 0;
  std::size_t updates_ = 0;
  support::Stopwatch watch_;
};

template <class Model>
void run_heat(const Model& model, bool kernels, const RecipeJob& job, const Heat& heat) {
  const std::vector<RecipeBatch> batches = batches_of(job, heat);
  const support::TensorBytes& tensors = support::TensorBytes::install();
  RoundKeeper keeper(heat);
  const auto step = [&](Model& module, const RecipeBatch& batch) {
    const std::int64_t before = tensors.held();
    etude::StepOutput output = step_of(module, batch);
    if (keeper.warming_up()) {
      keeper.figures["kept_mb"] = static_cast<double>(tensors.held() - before) / 1e6;
      keeper.figures["train_loss"] = output.loss.item<double>();
    }
    return output;
  };
  const auto validation_step = [](Model& module, const RecipeBatch& batch) {
    etude::manual_seed(0);  // Paraformer's sampler draws numbers in evaluation too
    return step_of(module, batch);
  };
  etude::Trainer trainer{etude::with_loss(model, step, validation_step),
                         etude::Adam{{.lr = job.lr}},
                         etude::ConstantLr{},
                         etude::OneDevicePolicy{torch::kCPU},
                         etude::AmpPolicy{{.dtype = heat.bf16 ? torch::kBFloat16 : torch::kFloat}},
                         etude::KernelPolicy{{.enabled = kernels}},
                         std::ref(keeper)};
  keeper.figures["loss"] = trainer.validate(std::vector<RecipeBatch>(1, batches.front())).metrics.at("loss");
  support::trim_heap();
  support::reset_peak_memory();
  // A skipped update ends the run, since it would be timed without its optimizer's step.
  trainer.fit(batches, {.max_epoch = 1, .grad_clip = job.grad_clip, .log_interval = 0, .max_skipped_in_a_row = 1});
}

}  // namespace

void serve_recipe(bool kernels, const std::filesystem::path& job_file) {
  const RecipeJob job = nlohmann::json::parse(std::ifstream(job_file));
  const std::filesystem::path folder = job.folder;
  support::TensorBytes::install();
  support::keep_freed_memory();
  for (const Heat& heat : job.heats) {
    torch::set_num_threads(heat.threads);
    if (folder.filename() == kPlainConformer) {
      const plain::Conformer model;
      etude::load_pretrained(model, {.path = folder / "weights.pt", .strict = true});
      run_heat(model, kernels, job, heat);
    } else {
      run_heat(etude::load_exported(folder / "model.pt2"), kernels, job, heat);
    }
  }
}

}  // namespace bench
