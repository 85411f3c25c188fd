// What the manual's code takes for granted. It is only compiled, so nothing here is defined.
#pragma once

#include <etude/config/yaml.hpp>
#include <etude/etude.hpp>
#include <etude/testing.hpp>

namespace manual {

struct Block : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x, const torch::Tensor& mask);
};

struct Model : torch::nn::Module {
  etude::StepOutput forward(const etude::SpeechBatch& batch);
};

std::shared_ptr<Model> make_model();
etude::SpeechBatch make_batch(const etude::Manifest& manifest, const etude::Indices& indices, etude::Rng& rng);
etude::StepOutput step(torch::jit::Module& module, const etude::SpeechBatch& batch);

extern std::shared_ptr<Model> model;
extern std::shared_ptr<Block> block, encoder;
extern etude::AdamW optimizer;
extern etude::WarmupLr scheduler;
extern etude::World world;
extern etude::FitOptions options;
extern std::vector<etude::SpeechBatch> train, valid, test;
extern etude::SpeechBatch batch;
extern torch::Tensor x, mask;
extern int argc;
extern char** argv;

}  // namespace manual
