// A service that adapts its model to customers' recordings, two jobs at a time, while other threads go on serving.
//   etude-service tests/exported/fixtures/wav2vec2.pt2 20
// The model is any file from `etude-export wav2vec2`. The recordings are made up: each letter is a tone.
#include <etude/etude.hpp>
#include <etude/speech/dataset.hpp>
#include <etude/speech/recognizer.hpp>
#include <future>
#include <iostream>
#include <syncstream>
#include <thread>

#include "support/resident.hpp"

namespace service {

std::vector<etude::SpeechSample> recordings(double pitch, std::uint64_t seed, int count) {
  etude::Rng rng(seed);
  std::vector<etude::SpeechSample> samples;
  while (std::ssize(samples) < count) {
    std::string text;
    std::vector<torch::Tensor> tones;
    while (text.size() < 4) {
      const std::int64_t letter = rng.integer(0, 3);
      text += "ABCD"[letter];
      tones.push_back(torch::sin(torch::arange(1600) * pitch * (letter + 1)) * torch::hann_window(1600));
    }
    samples.push_back({.pcm = torch::cat(tones), .sample_rate = 16000, .target = text});
  }
  return samples;
}

etude::StepOutput step(etude::ExportedModule& module, const etude::SpeechBatch& batch) {
  return module->step({batch.speech.values, batch.speech.lengths, batch.text.values, batch.text.lengths});
}

class Service {
 public:
  explicit Service(std::span<const std::byte> bytes) : model_(etude::load_exported(bytes)), processor_(model_) {
    etude::freeze(model_, {.freeze_param = {"wav2vec2.feature_extractor"}});  // all copies share these weights
  }

  std::string transcribe(std::span<const float> samples) const {
    return etude::Recognizer(served(), processor_).transcribe(samples).text;
  }

  /// Trains a copy of the model, and serves that copy if it is better for the customer, and hardly worse in general.
  etude::Summary adapt(const std::vector<etude::SpeechSample>& train, const std::vector<etude::SpeechSample>& valid,
                       const std::stop_token& stop) {
    const etude::ExportedModule copy = served()->lazy_clone();
    const etude::Recognizer recognizer(copy, processor_);
    const auto scored_step = [&](etude::ExportedModule& module, const etude::SpeechBatch& batch) {
      etude::StepOutput output = step(module, batch);
      recognizer.count_errors(batch).report_to(output);
      return output;
    };
    const etude::SpeechPipeline pipeline{
        .encode = [&](const etude::Utterance& u) { return processor_.tokenizer()->encode(u.target); }};
    auto customer = etude::SpeechDataset(valid, processor_.frontend()).for_validation(pipeline);
    auto general = etude::SpeechDataset(general_, processor_.frontend()).for_validation(pipeline);

    etude::Trainer trainer{etude::with_loss(copy, step, scored_step), etude::AdamW{{.lr = 3e-3}}, etude::ConstantLr{},
                           etude::OneDevicePolicy{torch::kCPU}, etude::KernelPolicy{}};
    etude::Summary summary =
        trainer.fit(etude::SpeechDataset(train, processor_.frontend()).for_training(pipeline),
                    std::tuple{etude::named("customer", customer), etude::named("general", general)},
                    {.max_epoch = 4,
                     .restore_best_weights = true,
                     .ranking = etude::Criterion{"cer", etude::Better::lower},
                     .guard = {.metric = "general/cer", .margin = 2}},
                    stop);
    if (summary.status != etude::Status::cancelled && summary.module_weights.source == etude::WeightsSource::best) {
      const std::scoped_lock lock(mutex_);
      model_ = copy;  // a request that is under way keeps the model that it began with
    }
    return summary;
  }

 private:
  etude::ExportedModule served() const {
    const std::scoped_lock lock(mutex_);
    return model_;
  }

  mutable std::mutex mutex_;
  etude::ExportedModule model_;
  etude::Processor processor_;
  std::vector<etude::SpeechSample> general_ = recordings(/*pitch=*/0.3, /*seed=*/0, /*count=*/16);
};

/// Each customer speaks at a pitch of their own, and each fifth loses patience.
void run_job(Service& service, int job) {
  const double pitch = 0.28 + (0.01 * (job % 7));
  const std::stop_source cancel;
  auto running = std::async(std::launch::async, [&] {
    return service.adapt(recordings(pitch, 2 * job, 48), recordings(pitch, (2 * job) + 1, 16), cancel.get_token());
  });
  if (job % 5 == 0 && running.wait_for(std::chrono::milliseconds(job)) == std::future_status::timeout) {
    cancel.request_stop();
  }
  const etude::Summary summary = running.get();
  std::osyncstream(std::cout) << "job " << job << ": " << summary.status << " with the "
                              << etude::to_string(summary.module_weights.source) << " weights, "
                              << summary.guard_rejections << " turned down by the guard, "
                              << std::lround(support::memory_figure("VmRSS") / 1e6) << " MB\n";
}

}  // namespace service

int main(int argc, char** argv) try {
  int jobs = 0;
  std::ostringstream bytes;  // as if from a database
  if (argc != 3 || !(std::istringstream(argv[2]) >> jobs) ||
      !(bytes << std::ifstream(argv[1], std::ios::binary).rdbuf())) {
    throw etude::InputError("give a .pt2 file that can be read, and a number of jobs");
  }
  torch::set_num_threads(1);  // requests and jobs have threads of their own
  service::Service service(std::as_bytes(std::span(bytes.view())));

  const etude::SpeechSample request = service::recordings(0.3, 1, 1).front();
  const std::span<const float> samples(request.pcm.data_ptr<float>(), request.pcm.numel());
  const auto serve = [&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
      service.transcribe(samples);
    }
  };
  const std::array servers{std::jthread(serve), std::jthread(serve)};

  std::cout << request.target << " is heard as " << service.transcribe(samples) << '\n';
  std::atomic<int> started = 0;
  const auto work = [&] {
    for (int job = ++started; job <= jobs; job = ++started) {
      service::run_job(service, job);
    }
  };
  auto second = std::async(std::launch::async, work);
  work();
  second.get();
  std::cout << request.target << " is heard as " << service.transcribe(samples) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "etude-service: " << error.what() << '\n';
  return 1;
}
