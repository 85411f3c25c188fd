// Each case changes one thing in a program that compiles.
#include <etude/etude.hpp>

namespace misuses {

struct Net : torch::nn::Module {
  torch::Tensor w = register_parameter("w", torch::ones({1}));
  etude::StepOutput forward(const torch::Tensor& x) const { return {(w * x).sum()}; }
};

struct WrongValidation : Net {
  static double validation_step(const torch::Tensor& /*x*/) { return 0; }
};

struct Unmovable {
  torch::Tensor x;
};

struct Misspelt {
  void on_update_ended(etude::Run& /*run*/) {}
};

struct WrongArgument {
  void on_epoch_end(int /*epoch*/) {}
  void on_epoch_end(double /*loss*/) {}
};

struct WrongResult final {
  static bool on_update_end(etude::Run& /*run*/) { return true; }
};

struct HalfStateful {
  void on_update_end(etude::Run& /*run*/) {}
  static int save_state() { return 0; }
};

etude::Summary train(const std::shared_ptr<Net>& net, [[maybe_unused]] const std::vector<torch::Tensor>& data) {
  const etude::Sgd sgd;
  const etude::ConstantLr constant;
#if defined(MODULE_BY_VALUE)
  // error: first argument must be a torch::nn module holder
  return etude::Trainer{*net, sgd, constant}.fit(data);
#elif defined(STOCK_OPTIMIZER_UNWRAPPED)
  // error: etude::stock<torch::optim::X>(options)
  return etude::Trainer{net, torch::optim::SGDOptions(0.1), constant}.fit(data);
#elif defined(NO_SCHEDULER)
  // error: third argument must be a scheduler
  return etude::Trainer{net, sgd, etude::AmpPolicy{}}.fit(data);
#elif defined(TWO_PRECISION_POLICIES)
  // error: a trainer takes one precision policy
  return etude::Trainer{net, sgd, constant, etude::AmpPolicy{}, etude::AmpPolicy{}}.fit(data);
#elif defined(TWO_CHECKPOINT_POLICIES)
  // error: a trainer takes one checkpoint policy
  return etude::Trainer{net, sgd, constant, etude::CheckpointPolicy{}, etude::CheckpointPolicy{}}.fit(data);
#elif defined(STATE_THAT_CANNOT_BE_LOADED)
  // error: to keep its state, a part needs both
  return etude::Trainer{net, sgd, constant, HalfStateful{}}.fit(data);
#elif defined(MISSPELT_HOOK)
  // error: neither a policy nor a callback
  return etude::Trainer{net, sgd, constant, Misspelt{}}.fit(data);
#elif defined(HOOK_WITH_WRONG_ARGUMENT)
  // error: declared `void on_epoch_end(Run&)`
  return etude::Trainer{net, sgd, constant, WrongArgument{}}.fit(data);
#elif defined(HOOK_WITH_A_RESULT)
  // error: to stop a run, call Run::request_stop()
  return etude::Trainer{net, sgd, constant, WrongResult{}}.fit(data);
#elif defined(FORWARD_WITHOUT_LOSS)
  // error: the model has no step for this batch type
  return etude::Trainer{torch::nn::Linear(1, 1), sgd, constant}.fit(data, data);
#elif defined(WRONG_VALIDATION_STEP)
  // error: validation step must take the batch
  return etude::Trainer{std::make_shared<WrongValidation>(), sgd, constant}.fit(data, data);
#elif defined(UNMOVABLE_BATCH)
  // error: cannot move this batch to a device
  const auto step = [](auto& module, const Unmovable& batch) { return module->forward(batch.x); };
  return etude::Trainer{etude::with_loss(net, step), sgd, constant}.fit(std::vector<Unmovable>{});
#elif defined(DATA_THAT_IS_NO_RANGE)
  // error: data must be something with begin() and end()
  return etude::Trainer{net, sgd, constant}.fit(42);
#else
  return etude::Trainer{net, sgd, constant}.fit(data, data);
#endif
}

}  // namespace misuses
