// The simulated GPU's kernel for LibTorch's operators.
#pragma once

#include "etude/testing/detail/simulated_gpu/composites.hpp"
#include "etude/testing/detail/simulated_gpu/rules.hpp"

namespace etude::detail::simulated {

/// A host tensor of no dimensions may stand for a number.
inline void require_one_device(const Call& call) {
  const std::string_view family = family_of(call.op);
  const bool reads_pointers = family.starts_with("_fused_") || family.starts_with("_amp_");
  for (std::size_t i = 0; i < call.arguments.size() && family != "copy"; ++i) {
    const c10::Argument& argument = call.op.schema().arguments()[i];
    const bool may_be_number =
        call.arguments[i].isTensor() && !is_written(argument) && (!reads_pointers || argument.name() == "lr");
    for (const at::Tensor& tensor : tensors_in(call.arguments[i])) {
      TORCH_CHECK(tensor.is_cuda() || (may_be_number && tensor.dim() == 0),
                  "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and ",
                  tensor.device(), "! (when checking argument ", argument.name(), " of ", call.op.schema().name(), ")");
    }
  }
}

/// Random numbers are drawn here, so each replay has new ones.
inline void compute(Call& call) {
  const InsideKernel inside;
  Call seeded = call;
  if (call.has("generator")) {
    const auto given = call["generator"].toOptional<at::Generator>();
    seeded["generator"] = at::detail::createCPUGenerator(given ? Generator::draw(*given) : Generator::draw());
  }
  if (const Rule rule = rule_for(call.op); rule.run != nullptr) {
    rule.run(seeded);
  } else {
    seeded.run_on_cpu();
  }
  call.results = std::move(seeded.results);
}

/// Runs a captured call again, with its results where they were.
inline void replay(const Call& captured) {
  Call call = captured;
  compute(call);
  const InsideKernel inside;
  for (std::size_t i = 0; i < call.results.size(); ++i) {
    const std::vector<at::Tensor> places = tensors_in(captured.results[i]);
    const std::vector<at::Tensor> values = tensors_in(call.results[i]);
    for (std::size_t j = 0; j < places.size(); ++j) {
      places[j].copy_(values[j]);
    }
  }
}

/// A graph keeps the addresses of device memory and of a copy's pinned memory, and the values of other host tensors.
inline at::Tensor captured(const at::Tensor& tensor, bool is_copied, bool may_write, Recording& recording) {
  if (tensor.is_cuda() || is_copied) {
    recording.use(Memory::find(tensor.storage().data()), tensor.is_cuda() || may_write);
    return tensor.is_cuda() ? tensor
                            : at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
  }
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
}

/// A copy-on-write storage gets memory of its own if the operator writes to it, and not if the operator only reads it.
inline void prepare_writes(const Call& call) {
  for (std::size_t i = 0; i < call.arguments.size(); ++i) {
    if (is_written(call.op.schema().arguments()[i])) {
      for (const at::Tensor& tensor : tensors_in(call.arguments[i])) {
        tensor.storage().mutable_data();
      }
    }
  }
}

inline Call on_host(Call call, Aliases& aliases) {
  const InsideKernel inside;
  prepare_writes(call);
  Recording* const recording = Recording::here();
  const bool copies = family_of(call.op) == "copy";
  for (std::size_t i = 0; i < call.arguments.size(); ++i) {
    c10::IValue& argument = call.arguments[i];
    if (argument.isDevice()) {
      TORCH_CHECK(argument.toDevice().index() <= 0, "CUDA error: invalid device ordinal");
      argument = c10::Device(c10::kCPU);
    }
    argument = with_tensors(argument, [&](const at::Tensor& tensor) {
      return aliases.on_host(recording != nullptr ? captured(tensor, copies, i == 0, *recording) : tensor);
    });
  }
  return call;
}

inline GpuWork cost_of(const Call& call, const Aliases& aliases) {
  const InsideKernel inside;
  Tally tally(call, aliases);
  if (const Rule rule = rule_for(call.op); rule.cost != nullptr) {
    rule.cost(call, tally);
  } else {
    tally.one_kernel();
  }
  return tally.work;
}

inline Stack run_kernel(const Call& given) {
  require_one_device(given);
  Aliases aliases;
  Call call = on_host(given, aliases);
  compute(call);
  const GpuWork work = cost_of(call, aliases);
  Stack results;
  if (family_of(call.op) == "copy") {
    results = {given.arguments[0]};
  } else {
    const auto on_device = [&](const at::Tensor& tensor) { return aliases.on_device(tensor); };
    for (const c10::IValue& result : call.results) {
      results.push_back(with_tensors(result, on_device));
    }
  }
  submit(given.op.schema().name(), work, [call = std::move(call)] { replay(call); });
  return results;
}

inline void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  Call call{op, torch::jit::pop(*stack, op.schema().arguments().size())};
  const std::string_view family = family_of(op);
  if (family.starts_with("_foreach_") && !Lists::are_alike(call)) {
    call.run_on_cpu();  // which is a loop over the tensors, on any device
  } else if (family == "_index_put_impl" && put_by_mask(call)) {
    call.results = {call.arguments[0]};
  } else {
    if (family == "index" || family == "_index_put_impl") {
      prepare_indices(call);
    }
    call.results = run_kernel(call);
  }
  stack->insert(stack->end(), call.results.begin(), call.results.end());
}

}  // namespace etude::detail::simulated
