// What most tests need: toy models, a recorder of a run, and comparisons.
#pragma once

#include <catch2/catch_all.hpp>
#include <cstdlib>
#include <etude/etude.hpp>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>

#include "etude/testing/temp_dir.hpp"

namespace testing {

namespace fs = std::filesystem;
using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
using torch::Tensor;

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// Tests are on the CPU even where there is a GPU, unless they say otherwise.
inline etude::OneDevicePolicy on_cpu() { return etude::OneDevicePolicy{torch::kCPU}; }

/// The message of the Error that `action` throws.
template <class Kind = etude::Error>
std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Kind& error) {
    return error.what();
  }
  return "(no error)";
}

inline std::string refusal_of(const std::function<void()>& action) { return error_of<etude::InputError>(action); }

struct TempDir : etude::testing::TempDir {
  fs::path write(const std::string& name, const std::string& content) const {
    fs::create_directories((path() / name).parent_path());
    std::ofstream(path() / name, std::ios::binary) << content;
    return path() / name;
  }
};

inline std::string read_file(const fs::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

inline std::vector<nlohmann::json> read_rows(const fs::path& path) {
  std::vector<nlohmann::json> rows;
  std::ifstream in(path);
  for (std::string line; std::getline(in, line);) {
    rows.push_back(nlohmann::json::parse(line));
  }
  return rows;
}

/// Copies of a module's weights and buffers, on the CPU.
template <class Module>
etude::NamedTensors snapshot(const Module& module) {
  etude::NamedTensors copies = etude::ModuleView(module).state_dict();
  for (auto& [name, tensor] : copies) {
    tensor = tensor.detach().cpu().clone();
  }
  return copies;
}

inline etude::NamedTensors snapshot(const etude::State& state) {
  etude::NamedTensors copies;
  for (const auto& [name, tensor] : state.tensors) {
    copies.emplace_back(name, tensor.cpu().clone());
  }
  return copies;
}

/// The largest difference between two snapshots: 0 if they are identical, and infinite if either has a NaN.
inline double gap(const etude::NamedTensors& a, const etude::NamedTensors& b) {
  REQUIRE(etude::detail::names_of(a) == etude::detail::names_of(b));
  REQUIRE(!a.empty());
  double largest = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    REQUIRE(a[i].second.sizes() == b[i].second.sizes());
    const Tensor difference = a[i].second.to(torch::kDouble) - b[i].second.to(torch::kDouble);
    largest = std::max(largest, difference.abs().nan_to_num(kInf).max().item<double>());
  }
  return largest;
}

/// Keeps what a run reports. It never waits for a step's outcome.
struct Recorder {
  std::vector<etude::Report> reports;
  std::vector<etude::Notice> notices;
  /// What every run says of its parameter groups, frozen parameters and schedule is kept apart, a line each.
  std::string plan{};

  void on_report(const etude::Report& report) { reports.push_back(report); }

  void on_notice(const etude::Notice& notice) {
    const auto starts = {"parameter group ", "frozen: ", "the schedule ends "};
    if (notice.kind == etude::NoticeKind::info &&
        std::ranges::any_of(starts, [&](const char* start) { return notice.message.starts_with(start); })) {
      plan += notice.message + "\n";
    } else {
      notices.push_back(notice);
    }
  }

  /// The messages of the other notices, a line each.
  std::string text() const {
    std::string all;
    for (const etude::Notice& notice : notices) {
      all += (notice.kind == etude::NoticeKind::warning ? "warning: " : "") + notice.message + "\n";
    }
    return all;
  }

  std::vector<etude::Report> of(etude::Span span) const {
    std::vector<etude::Report> chosen = reports;
    std::erase_if(chosen, [&](const etude::Report& report) { return report.span != span; });
    return chosen;
  }
};

/// Calls a function after each update.
struct AfterUpdate {
  std::function<void(etude::Run&)> action = [](etude::Run&) {};
  void on_update_end(etude::Run& run) const { action(run); }
};

struct Batch {
  Tensor x{};
  Tensor y{};
  std::vector<std::string> keys{};

  std::int64_t size() const { return x.size(0); }
  std::vector<std::vector<std::int64_t>> shapes() const { return {x.sizes().vec()}; }
  Batch to(torch::Device device) const { return {etude::to_device(x, device), etude::to_device(y, device), keys}; }
};

/// Regression batches of the given sizes, whose keys are "u0", "u1", ...
inline std::vector<Batch> make_batches(const std::vector<std::int64_t>& sizes, std::uint64_t seed = 1) {
  const at::Generator generator = etude::Rng(seed).generator();
  std::vector<Batch> batches;
  int count = 0;
  for (const std::int64_t size : sizes) {
    const Tensor x = torch::randn({size, 4}, generator);
    batches.push_back({.x = x, .y = x.sum(1, /*keepdim=*/true).sin()});
    while (std::ssize(batches.back().keys) < size) {
      batches.back().keys.push_back("u" + std::to_string(count++));
    }
  }
  return batches;
}

inline Batch joined(std::span<const Batch> batches) {
  std::vector<Tensor> x;
  std::vector<Tensor> y;
  for (const Batch& batch : batches) {
    x.push_back(batch.x);
    y.push_back(batch.y);
  }
  return {.x = torch::cat(x), .y = torch::cat(y)};
}

struct NetOptions {
  bool batch_norm = false;
  double dropout = 0;
  std::uint64_t seed = 7;
};

/// Two layers. `tamper` may change, or throw from, each step.
struct Net : torch::nn::Module {
  explicit Net(const NetOptions& options) : dropout(options.dropout) {
    etude::manual_seed(options.seed);
    first = register_module("first", torch::nn::Linear(4, 8));
    if (options.batch_norm) {
      norm = register_module("norm", torch::nn::BatchNorm1d(8));
    }
    second = register_module("second", torch::nn::Linear(8, 1));
  }

  Tensor predict(const Tensor& x) {
    const Tensor hidden = norm ? norm(first(x)) : first(x);
    return second(torch::dropout(hidden.tanh(), dropout, is_training()));
  }

  etude::StepOutput forward(const Batch& batch) {
    etude::StepOutput output{.loss = torch::mse_loss(predict(batch.x), batch.y), .weight = batch.size()};
    tamper(batch, output);
    return output;
  }

  double dropout;
  torch::nn::Linear first{nullptr};
  torch::nn::BatchNorm1d norm{nullptr};
  torch::nn::Linear second{nullptr};
  std::function<void(const Batch&, etude::StepOutput&)> tamper = [](const Batch&, etude::StepOutput&) {};
};

inline std::shared_ptr<Net> make_net(const NetOptions& options = {}) { return std::make_shared<Net>(options); }

/// A batch for Dial, which says what the step is to return.
struct Reading {
  double loss = 1;
  double grad = 1;
  double weight = 1;

  Reading to(torch::Device /*device*/) const { return *this; }
};

/// One weight, from 0, whose loss and gradient are whatever the batch says.
struct Dial : torch::nn::Module {
  Tensor w = register_parameter("w", torch::zeros({1}));

  etude::StepOutput forward(const Reading& reading) const {
    const Tensor zero = w - w.detach();
    if (zero.requires_grad()) {
      zero.register_hook([reading](const Tensor& grad) { return grad * reading.grad; });
    }
    return {.loss = zero + reading.loss, .weight = reading.weight};
  }

  double value() const { return w.item<double>(); }
};

/// How most tests train. One trainer type serves them all, which keeps the build short.
struct Rig {
  etude::AnyOptimizer optimizer = etude::Sgd{{.lr = 0.1}};
  etude::AnyScheduler scheduler = etude::ConstantLr{};
  etude::AmpOptions amp{.dtype = torch::kFloat};
  torch::Device device = torch::kCPU;
  AfterUpdate after{};
  Recorder log{};
  etude::KernelPolicy kernels{{.enabled = false}};

  template <class Model, class... Arguments>
  etude::Summary fit(const std::shared_ptr<Model>& model, const etude::FitOptions& options, Arguments&&... data) {
    return etude::Trainer{model,
                          etude::AnyOptimizer(std::ref(optimizer)),
                          etude::AnyScheduler(std::ref(scheduler)),
                          etude::OneDevicePolicy{device},
                          etude::AmpPolicy{amp},
                          std::ref(kernels),
                          std::ref(after),
                          std::ref(log)}
        .fit(std::as_const(data)..., options);
  }
};

}  // namespace testing
