#include <etude/etude.hpp>

using Batch = std::pair<torch::Tensor, torch::Tensor>;

struct Classifier : torch::nn::Module {
  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(8, 2));

  etude::StepOutput forward(const Batch& batch) {
    const auto& [inputs, labels] = batch;
    const torch::Tensor logits = layer(inputs);
    return {.loss = torch::cross_entropy_loss(logits, labels),
            .weight = labels.size(0),
            .stats = {{"acc", logits.argmax(1).eq(labels).to(torch::kFloat).mean()}}};
  }
};

int main() {
  std::vector<Batch> train;
  for (int size = 1; size <= 64; ++size) {  // batches of any size weigh in rightly
    const torch::Tensor inputs = torch::randn({size, 8});
    train.emplace_back(inputs, inputs.sum(1).gt(0).to(torch::kLong));
  }
  etude::Trainer trainer{std::make_shared<Classifier>(), etude::AdamW{{.lr = 0.1}},
                         etude::WarmupLr{{.warmup_steps = 10}}, etude::AmpPolicy{{.dtype = torch::kBFloat16}},
                         etude::ConsoleReporter{}};
  trainer.fit(train, {.max_epoch = 3, .accum_grad = 4, .grad_clip = 5.0});
}
