// 100 x Linear(16, 16) under AdamW with clipping, on one thread. peers.py has the same model, weights and batch.
#include <etude/etude.hpp>

#include "bench/contest.hpp"

namespace bench {
namespace {

constexpr int kUpdates = 200;
constexpr double kRate = 1e-4;
constexpr double kClip = 5;
constexpr const char* kBare = "forward and backward alone";

struct Chain : torch::nn::Module {
  Chain() {
    const torch::NoGradGuard no_grad;
    for (int i = 0; i < 100; ++i) {
      layers.emplace_back(register_module(std::to_string(i), torch::nn::Linear(16, 16)));
      // Near the identity, so that neither activations nor gradients fade into denormal numbers.
      layers.back()->weight.copy_(torch::eye(16) + 0.01 * (torch::arange(256).square() + i).sin().view({16, 16}));
      layers.back()->bias.zero_();
    }
  }

  etude::StepOutput forward(const torch::Tensor& batch) {
    torch::Tensor x = batch;
    for (torch::nn::Linear& layer : layers) {
      x = layer(x);
    }
    return {.loss = x.square().mean(), .weight = batch.size(0)};
  }

  std::vector<torch::nn::Linear> layers;
};

/// `train` makes a round's updates on a fresh model.
Contender timed(const std::string& name,
                const std::function<void(const std::shared_ptr<Chain>&, const std::vector<torch::Tensor>&)>& train) {
  return {name, [train]() -> nlohmann::json {
            const auto model = std::make_shared<Chain>();
            const std::vector<torch::Tensor> batches(kUpdates, torch::arange(8 * 16).cos().view({8, 16}));
            const support::Stopwatch watch;
            train(model, batches);
            const double ms = 1000 * watch.seconds() / kUpdates;
            return {{"ms", ms}, {"loss", model->forward(batches[0]).loss.item<double>()}};
          }};
}

void with_etude(const std::shared_ptr<Chain>& model, const std::vector<torch::Tensor>& batches) {
  etude::Trainer{model, etude::AdamW{{.lr = kRate}}, etude::ConstantLr{}, etude::OneDevicePolicy{torch::kCPU}}.fit(
      batches, {.max_epoch = 1, .grad_clip = kClip});
}

void with_libtorch(const std::shared_ptr<Chain>& model, const std::vector<torch::Tensor>& batches) {
  const std::vector<torch::Tensor> parameters = model->parameters();
  torch::optim::AdamW optimizer(parameters, kRate);
  for (const torch::Tensor& batch : batches) {
    optimizer.zero_grad();
    model->forward(batch).loss.backward();
    torch::nn::utils::clip_grad_norm_(parameters, kClip);
    optimizer.step();
  }
}

void without_updates(const std::shared_ptr<Chain>& model, const std::vector<torch::Tensor>& batches) {
  const std::vector<torch::Tensor> parameters = model->parameters();
  for (const torch::Tensor& batch : batches) {
    model->forward(batch).loss.backward();
    for (const torch::Tensor& parameter : parameters) {
      parameter.mutable_grad().reset();
    }
  }
}

}  // namespace

nlohmann::ordered_json overhead(const Settings& settings) {
  torch::set_num_threads(1);
  std::vector contenders{timed("etude", with_etude), timed("plain LibTorch", with_libtorch),
                         timed(kBare, without_updates)};
  if (!settings.python.empty()) {
    contenders.push_back(peer(settings, "PyTorch by hand", {"overhead by hand"}));
    contenders.push_back(peer(settings, "FunASR", {"overhead"}));
  }
  nlohmann::ordered_json results = contest(contenders, settings.rounds);
  results[kBare].erase("loss");  // it learns nothing
  results[kBare].erase("loss_gap");
  return results;
}

}  // namespace bench
