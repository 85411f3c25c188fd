#include <torch/torch.h>

#include <catch2/catch_session.hpp>

int main(int argc, char** argv) {
  torch::set_num_threads(1);  // tests run side by side, on tensors too small to gain from more
  return Catch::Session().run(argc, argv);
}
