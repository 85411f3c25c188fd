// Gives a call to `fit` or `validate` its own generator and device notes.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "etude/core/detail/device_note.hpp"
#include "etude/core/detail/run_context.hpp"

namespace etude::detail {

/// Each of LibTorch's random operators takes a generator, or calls an operator that does. Under this dispatch key, an
/// operator on the CPU that was given no generator gets the run's. All other operators pass the key by at no cost.
class GeneratorKey {
 public:
  /// LibTorch reserves this key for fake tensors, and registers nothing for it.
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::Fake;

  /// Registers the key's kernels, once. False if another library has taken the key.
  static bool is_available() {
    static const bool available = register_kernels();
    return available;
  }

 private:
  static bool register_kernels() {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    if (dispatcher.hasBackendFallbackForDispatchKey(kKey)) {
      return dispatcher.findSchema({"etude::owns_generator_key", ""}).has_value();  // in another shared library
    }
    static auto* const libraries = new std::vector<torch::Library>;  // a run may outlive the static objects
    libraries->emplace_back(torch::Library::FRAGMENT, "etude", std::nullopt, __FILE__, __LINE__)
        .def("owns_generator_key() -> ()");
    libraries->emplace_back(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__)
        .fallback(torch::CppFunction::makeFallthrough());
    torch::Library& aten = libraries->emplace_back(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
      if (op && name.name.starts_with("aten::") && op->schema().argumentIndexWithName("generator")) {
        aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&fill_in>());
      }
    }
    return true;
  }

  /// A factory such as `rand` has no tensor to tell the device by. It fills its result by a further random operator.
  static void fill_in(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    const auto arguments = stack->end() - std::ssize(schema.arguments());
    const auto tensor = std::find_if(arguments, stack->end(), [](const c10::IValue& one) { return one.isTensor(); });
    c10::IValue& generator = arguments[schema.argumentIndexWithName("generator").value()];
    const RunContext* run = RunContext::current();
    if (run != nullptr && run->generator && generator.isNone() && tensor != stack->end() &&
        tensor->toTensor().is_cpu() && !schema.argumentIndexWithName("device")) {
      generator = *run->generator;
    }
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  }
};

/// A GPU may write to a note after its run has ended, so notes are never freed, and serve one run after another.
inline std::shared_ptr<DeviceNotes> borrow_device_notes() {
  struct Pool {
    std::mutex mutex;
    std::vector<DeviceNotes*> spare;
  };
  static auto* const pool = new Pool;
  const std::scoped_lock lock(pool->mutex);
  if (pool->spare.empty()) {
    pool->spare.push_back(new DeviceNotes);
  }
  DeviceNotes* notes = pool->spare.back();
  pool->spare.pop_back();
  notes->bad_input.take();
  notes->infinite_loss.take();
  return {notes, [](DeviceNotes* used) {
            const std::scoped_lock giving_back(pool->mutex);
            pool->spare.push_back(used);
          }};
}

/// While it lives, this thread and the threads that work for it have a RunContext.
class RunScope {
 public:
  /// Without a seed, the run has no generator of its own.
  explicit RunScope(std::optional<std::uint64_t> seed) {
    auto context = std::make_shared<RunContext>();
    context->notes = borrow_device_notes();
    if (seed && GeneratorKey::is_available()) {
      context->generator = at::detail::createCPUGenerator(*seed);
      key_.emplace(GeneratorKey::kKey);
    }
    context_.emplace(RunContext::slot(), std::move(context));
  }

 private:
  std::optional<c10::impl::IncludeDispatchKeyGuard> key_;
  std::optional<c10::DebugInfoGuard> context_;
};

}  // namespace etude::detail
