// clang-format off
#include <future>
#include <etude/etude.hpp>
#include "habits.hpp"
#include <glog/logging.h>
// clang-format on

#include "training.hpp"

double train_on_two_threads(int epochs) {
  const auto train = [epochs] {
    const torch::nn::Linear line(1, 1);
    const auto step = [](torch::nn::Linear& module, const torch::Tensor& x) {
      return etude::StepOutput{torch::mse_loss(module(x), 3 * x)};
    };
    etude::Trainer{etude::with_loss(line, step), etude::Sgd{{.lr = 0.3}}, etude::ConstantLr{}}.fit(
        vector{torch::linspace(-1, 1, 8).unsqueeze(1)}, {.max_epoch = epochs});
    return line->weight.item<double>();
  };
  future<double> other = async(launch::async, train);
  const double own = train();
  const double theirs = other.get();
  CHECK_NEAR(own, theirs, 0.01);
  return own;
}
