// Each family that etude-export knows, against its unpatched Python model.
#include "support/exported.hpp"
#include "support/python.hpp"

namespace testing {
namespace {

/// What python/tests/references.py has written for one family.
struct Reference {
  Reference(const fs::path& dir, const std::string& family) : stem(dir / family), truth(stem + ".safetensors") {
    const json inputs = fresh()->model->metadata().at("inputs");
    for (std::uint64_t i = 0; i < 20; ++i) {
      FlatBatch& batch = batches.emplace_back(FlatBatch{.seed = 1000 + i});
      for (const json& name : inputs) {
        batch.inputs.push_back(truth.read(c10::str("batch.", i, ".", name.get<std::string>())));
      }
    }
  }

  std::shared_ptr<HoldsExported> fresh() const { return std::make_shared<HoldsExported>(stem + ".pt2"); }

  etude::Sgd sgd() const { return etude::Sgd{{.lr = truth.read("rate").item<double>()}}; }

  /// Python's final values of these tensors.
  static json finals(const etude::WeightsFile& file, etude::NamedTensors tensors) {
    for (auto& [name, tensor] : tensors) {
      tensor = file.read("final." + name);
    }
    return listed(tensors);
  }

  void check_one_process(const std::vector<std::string>& recomputed = {}) const {
    const auto net = fresh();
    net->model->recompute(recomputed);
    Rig rig{.optimizer = sgd()};
    const etude::Summary summary =
        rig.fit(net, {.max_epoch = 1, .grad_clip = 0, .log_interval = 1}, batches, std::vector{batches.front()});
    const std::vector<etude::Report> updates = rig.log.of(etude::Span::train);
    REQUIRE(updates.size() == 20);
    for (std::int64_t i = 0; i < 20; ++i) {
      CHECK(updates[i].metrics.at("loss") == Approx(truth.read("losses")[i].item<double>()).epsilon(1e-5));
    }
    const etude::NamedTensors state = etude::ModuleView(net->model).state_dict();
    CHECK(distance(listed(state), finals(truth, state)) < 1e-5);
    CHECK(summary.valid->metrics.at("loss") == Approx(truth.read("eval_loss").item<double>()).epsilon(1e-5));
  }

  void check_two_ranks() const {
    const TempDir dir;
    const auto ranks = etude::testing::run_on_ranks(
        2,
        [&](const etude::World& world) {
          json results;
          for (const std::string policy : {"ddp", "fsdp"}) {
            for (const auto& [run, stop] : {std::pair{"unbroken", -1}, {"resumed", 4}, {"resumed", -1}}) {
              SavingRig rig =
                  Rank{world, {{"unit", 2000}}, dir.path()}.rig(policy, {{"bucket_mb", 0.02}}, policy + run);
              rig.optimizer = sgd();
              rig.after = preempt_at(stop);
              const auto net = fresh();
              rig.fit(net, {.max_epoch = 1, .grad_clip = 0}, batches);
              results[policy][run] = weights_of(net);
            }
          }
          return results;
        },
        120);
    const json python =
        finals(etude::WeightsFile(stem + ".pairs.safetensors"), etude::ModuleView(fresh()->model).parameters());
    for_each_result(ranks, [&](const json& result) {
      CHECK(distance(result["unbroken"], python) < 1e-5);
      CHECK(distance(result["resumed"], result["unbroken"]) == 0);
    });
  }

  std::string stem;
  etude::WeightsFile truth;
  std::vector<FlatBatch> batches;
};

void run_python(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), python());
  support::Process script(arguments, {"OMP_NUM_THREADS=1"});
  const int status = script.wait(540);
  INFO(script.output());
  REQUIRE(status == 0);
}

void check_families(const std::vector<std::string>& families) {
  const TempDir dir;
  std::vector<std::string> command{ETUDE_SOURCE_DIR "/python/tests/references.py", dir.path()};
  command.insert(command.end(), families.begin(), families.end());
  run_python(command);
  for (const std::string& family : families) {
    INFO(family);
    const Reference reference(dir.path(), family);
    reference.check_one_process();
    if (family == "paraformer") {
      reference.check_one_process({"encoder.encoders.*", "decoder.decoders.*"});
    }
    if (family.starts_with("paraformer") || family == "whisper_lora") {
      reference.check_two_ranks();
    }
  }
}

TEST_CASE("FunASR's exported models make Python's 20 updates, with dropout and changing shapes", "[peers]") {
  require_python("funasr");
  check_families({"paraformer", "paraformer_cif", "sensevoice", "conformer", "transformer"});
}

TEST_CASE("Hugging Face's exported models make Python's 20 updates, with dropout and changing shapes", "[peers]") {
  require_python("transformers peft");
  check_families({"whisper", "whisper_lora", "wav2vec2"});
}

TEST_CASE("etude-export passes its own tests", "[peers]") {
  require_python("funasr transformers peft pytest");
  run_python({"-m", "pytest", "-q", "-p", "no:cacheprovider", fs::path(ETUDE_SOURCE_DIR) / "python"});
}

}  // namespace
}  // namespace testing
