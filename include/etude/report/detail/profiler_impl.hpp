// The definitions for etude/report/profiler.hpp.
#pragma once

#include <torch/csrc/autograd/profiler_kineto.h>

#include "etude/report/profiler.hpp"

namespace etude {

ETUDE_INLINE Profiler::Profiler(ProfilerOptions options) : options_(std::move(options)) {
  detail::require_option(options_.first_update >= 1, "first_update", options_.first_update, "at least 1");
  detail::require_option(options_.updates >= 0, "updates", options_.updates, "0 or more");
}

ETUDE_INLINE void Profiler::on_update_begin(Run& run) {
  if (left_ == 1) {
    write(run);
  } else if (left_ > 1) {
    --left_;
  }
  // Asking for the exact count would wait for the device, so the count is read only near `first_update`.
  if (pending_ && run.progress().updates + 2 >= options_.first_update && run.updates() + 1 == options_.first_update) {
    start(run);
  }
}

ETUDE_INLINE void Profiler::on_fit_end(Run& run) {
  if (left_ > 0) {
    write(run);
  } else if (pending_) {
    run.tell({.kind = NoticeKind::warning,
              .message = detail::concat("no trace was written: the run ended before update ", options_.first_update)});
  }
}

ETUDE_INLINE void Profiler::on_fit_failure(const std::exception_ptr& /*failure*/) {
  if (std::exchange(left_, 0) > 0) {
    torch::autograd::profiler::disableProfiler();
  }
}

ETUDE_INLINE void Profiler::start(const Run& run) {
  namespace impl = torch::profiler::impl;
  const impl::ProfilerConfig config(impl::ProfilerState::KINETO, options_.record_shapes);
  std::set activities{impl::ActivityType::CPU};
  if (run.world().device().is_cuda()) {
    activities.insert(impl::ActivityType::CUDA);
  }
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
  pending_ = false;
  left_ = options_.updates;
}

ETUDE_INLINE void Profiler::write(Run& run) {
  run.updates();  // so that the device has finished
  left_ = 0;
  const auto trace = torch::autograd::profiler::disableProfiler();
  std::filesystem::path path = std::filesystem::absolute(options_.path);
  if (run.world().size() > 1) {
    path.replace_extension(detail::concat("rank", run.world().rank(), path.extension().string()));
  }
  save_text(path, "");  // LibTorch only logs a file that it cannot write
  trace->save(path.string());
  run.tell({.message = "wrote a trace to " + path.string()});
}

}  // namespace etude
