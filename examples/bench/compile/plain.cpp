// The quickstart with LibTorch alone, for scripts/compile_time.sh.
#include <ATen/autocast_mode.h>
#include <torch/torch.h>

#include <iostream>

int main() {
  std::vector<std::pair<torch::Tensor, torch::Tensor>> train;
  for (int size = 1; size <= 64; ++size) {
    const torch::Tensor inputs = torch::randn({size, 8});
    train.emplace_back(inputs, inputs.sum(1).gt(0).to(torch::kLong));
  }
  torch::nn::Linear layer(8, 2);
  torch::optim::AdamW optimizer(layer->parameters(), torch::optim::AdamWOptions(0.1));
  for (int epoch = 0; epoch < 3; ++epoch) {
    for (const auto& [inputs, labels] : train) {
      at::autocast::set_autocast_enabled(torch::kCPU, true);
      const torch::Tensor loss = torch::cross_entropy_loss(layer(inputs), labels);
      at::autocast::set_autocast_enabled(torch::kCPU, false);
      at::autocast::clear_cache();
      optimizer.zero_grad();
      loss.backward();
      torch::nn::utils::clip_grad_norm_(layer->parameters(), 5.0);
      optimizer.step();
      std::cout << loss.item<double>() << '\n';
    }
  }
  return 0;
}
