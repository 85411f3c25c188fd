// Each case changes one thing in a program that compiles, and must give the one error that stands above it.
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

using Model = std::shared_ptr<Net>;
using Data = std::vector<torch::Tensor>;

etude::Summary right(const Model& net, const Data& data) {
  return etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}}.fit(data, data);
}

#ifdef MISUSE
// error: first argument must be a torch::nn module holder
etude::Summary module_by_value(const Model& net, const Data& data) {
  return etude::Trainer{*net, etude::Sgd{}, etude::ConstantLr{}}.fit(data);
}

// error: a trainer takes one kernel policy
etude::Summary two_kernel_policies(const Model& net, const Data& data) {
  return etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, etude::KernelPolicy{}, etude::KernelPolicy{}}.fit(data);
}

// error: etude::stock<torch::optim::X>(options)
etude::Summary stock_optimizer_unwrapped(const Model& net, const Data& data) {
  return etude::Trainer{net, torch::optim::SGDOptions(0.1), etude::ConstantLr{}}.fit(data);
}

// error: third argument must be a scheduler
etude::Summary no_scheduler(const Model& net, const Data& data) {
  return etude::Trainer{net, etude::Sgd{}, etude::AmpPolicy{}}.fit(data);
}

// error: a trainer takes one precision policy
etude::Summary two_precision_policies(const Model& net, const Data& data) {
  return etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, etude::AmpPolicy{}, etude::AmpPolicy{}}.fit(data);
}

// error: a trainer takes one checkpoint policy
etude::Summary two_checkpoint_policies(const Model& net, const Data& data) {
  return etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, etude::CheckpointPolicy{}, etude::CheckpointPolicy{}}
      .fit(data);
}

// error: to keep its state, a part needs both
etude::Summary state_that_cannot_be_loaded(const Model& net, const Data& data) {
  return etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, HalfStateful{}}.fit(data);
}

// error: neither a policy nor a callback
etude::Summary misspelt_hook(const Model& net, const Data& data) {
  return etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, Misspelt{}}.fit(data);
}

// error: declared `void on_epoch_end(Run&)`
etude::Summary hook_with_wrong_argument(const Model& net, const Data& data) {
  return etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, WrongArgument{}}.fit(data);
}

// error: to stop a run, call Run::request_stop()
etude::Summary hook_with_a_result(const Model& net, const Data& data) {
  return etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}, WrongResult{}}.fit(data);
}

// error: the model has no step for this batch type
etude::Summary forward_without_loss(const Model& net, const Data& data) {
  return etude::Trainer{torch::nn::Linear(1, 1), etude::Sgd{}, etude::ConstantLr{}}.fit(data, data);
}

// error: validation step must take the batch
etude::Summary wrong_validation_step(const Model& net, const Data& data) {
  return etude::Trainer{std::make_shared<WrongValidation>(), etude::Sgd{}, etude::ConstantLr{}}.fit(data, data);
}

// error: cannot move this batch to a device
etude::Summary unmovable_batch(const Model& net, const Data& data) {
  const auto step = [](auto& module, const Unmovable& batch) { return module->forward(batch.x); };
  return etude::Trainer{etude::with_loss(net, step), etude::Sgd{}, etude::ConstantLr{}}.fit(std::vector<Unmovable>{});
}

// error: data must be something with begin() and end()
etude::Summary data_that_is_no_range(const Model& net, const Data& data) {
  return etude::Trainer{net, etude::Sgd{}, etude::ConstantLr{}}.fit(42);
}

// error: set_num_updates must take one int64_t
etude::Summary wrong_counter(const Data& data) {
  struct Counting : Net {
    void set_num_updates() {}
  };
  return etude::Trainer{std::make_shared<Counting>(), etude::Sgd{}, etude::ConstantLr{}}.fit(data);
}

// error: term_weights must take the batch as const
etude::Summary wrong_term_weights(const Data& data) {
  struct Weighing : Net {
    static std::map<std::string, int> term_weights(const torch::Tensor& /*x*/) { return {}; }
  };
  return etude::Trainer{std::make_shared<Weighing>(), etude::Sgd{}, etude::ConstantLr{}}.fit(data);
}

// error: pass a struct's members one by one
torch::Tensor opaque_argument(const Model& net) {
  return etude::graphed(net, [](const Unmovable& batch) { return batch.x; }, Unmovable{});
}
#endif

}  // namespace misuses
