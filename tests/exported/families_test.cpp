// Each family that etude-export knows, against its unpatched Python model.
#include "support/child.hpp"
#include "support/device.hpp"
#include "support/exported.hpp"
#include "support/family_decoding.hpp"
#include "support/family_on_gpu.hpp"
#include "support/graphs.hpp"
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
    check_updates(net, {.optimizer = sgd()}, truth, 1e-5);
  }

  static void turn_dropout_off(json& part) {
    if (part.is_object() && part.contains("arg") && (part["name"] == "p" || part["name"] == "dropout_p") &&
        part["arg"].contains("as_float")) {
      part["arg"]["as_float"] = 0.0;
    } else if (part.is_structured()) {
      std::for_each(part.begin(), part.end(), turn_dropout_off);
    }
  }

  /// `fused` has some operators that the family's graph must get.
  void check_kernels(const std::vector<std::string>& fused) const {
    ExportedCopy copy(stem + ".pt2");
    turn_dropout_off(copy.program());
    turn_dropout_off(copy.parsed.at("models/eval.json"));  // FunASR's CTC layer drops in both modes
    const auto net = std::make_shared<HoldsExported>(copy.write());
    for (const std::string& name : fused) {
      CHECK(net->model->fused_operators().contains(name));
    }
    check_updates(net, {.optimizer = sgd(), .kernels = {}}, etude::WeightsFile(stem + ".no_dropout.safetensors"), 1e-4);
  }

  void check_updates(const std::shared_ptr<HoldsExported>& net, Rig rig, const etude::WeightsFile& python,
                     double tolerance) const {
    const etude::Summary summary =
        rig.fit(net, {.max_epoch = 1, .grad_clip = 0, .log_interval = 1}, batches, std::vector{batches.front()});
    const std::vector<etude::Report> updates = rig.log.of(etude::Span::train);
    REQUIRE(updates.size() == 20);
    for (std::int64_t i = 0; i < 20; ++i) {
      CHECK(updates[i].metrics.at("loss") == Approx(python.read("losses")[i].item<double>()).epsilon(tolerance));
    }
    const etude::NamedTensors state = etude::ModuleView(net->model).state_dict();
    CHECK(distance(listed(state), finals(python, state)) < tolerance);
    CHECK(summary.valid->metrics.at("loss") == Approx(python.read("eval_loss").item<double>()).epsilon(tolerance));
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

/// For each family, the operators that wait in a second step on a simulated GPU, with the kernels and without a policy.
const ChildProgram kFamilyWaits("family waits", [](const json& job) {
  json waits = json::object();
  for (const std::string family : job["families"]) {
    const Reference reference(job["dir"].get<std::string>(), family);
    const auto net = reference.fresh();
    net->to(torch::kCUDA);
    const FlatBatch batch{etude::to_device(reference.batches.front().inputs, torch::kCUDA)};
    const auto step = [&] { net->forward(batch).loss.backward(); };
    const auto note_waits = [&] {
      step();
      for (const auto& [name, work] : counts_of(step).operators) {
        if (work.waits > 0) {
          waits[family][name] = work.waits;
        }
      }
    };
    note_waits();
    const etude::KernelScope kernels;
    note_waits();
  }
  return waits;
});

void check_no_waits(const fs::path& dir, const std::vector<std::string>& families) {
  support::Process child(kFamilyWaits.command({{"dir", dir}, {"families", families}}), {"ETUDE_TEST_DEVICE=simulated"});
  const json outcome = ChildProgram::outcome(child);
  INFO(outcome.dump());
  if (outcome["status"] != 4) {  // this LibTorch cannot have a simulated GPU
    CHECK(outcome.value("result", json()) == json::object());
  }
}

/// The batches of two utterances, padded to one shape as etude-asr would on a GPU, or only in their tokens.
std::vector<FlatBatch> padded_pairs(const Reference& reference, bool pads_frames) {
  const double pad_id = reference.fresh()->model->metadata().at("description").at("pad_id");
  std::vector<FlatBatch> pairs;
  std::int64_t frames = 0;
  for (const FlatBatch& batch : reference.batches) {
    if (batch.inputs[0].size(0) == 2) {
      pairs.push_back(batch);
      frames = std::max(frames, batch.inputs[0].size(1));
    }
  }
  for (FlatBatch& batch : pairs) {
    batch.inputs[0] =
        torch::constant_pad_nd(batch.inputs[0], {0, 0, 0, pads_frames ? frames - batch.inputs[0].size(1) : 0});
    batch.inputs[2] = torch::constant_pad_nd(batch.inputs[2], {0, 16 - batch.inputs[2].size(1)}, pad_id);
  }
  return pairs;
}

void check_padded_tokens(const Reference& reference) {
  const auto net = reference.fresh();
  net->eval();
  const torch::NoGradGuard no_grad;
  const FlatBatch& plain =
      *std::ranges::find(reference.batches, 2, [](auto& batch) { return batch.inputs[0].size(0); });
  CHECK(net->forward(padded_pairs(reference, /*pads_frames=*/false).front()).loss.item<double>() ==
        Approx(net->forward(plain).loss.item<double>()).epsilon(1e-5));
}

/// Five updates in bf16 under the kernels, with the whole step in graphs and without.
json whole_step_figures(const Reference& reference) {
  std::vector<FlatBatch> batches = padded_pairs(reference, /*pads_frames=*/true);
  batches.resize(5, batches.front());
  SteadyUpdate steady(5);
  const auto train = [&](const std::vector<std::string>& graphed) {
    const auto net = reference.fresh();
    net->model->graphed(graphed);
    Rig{.optimizer = reference.sgd(), .amp = {}, .device = torch::kCUDA, .after = steady.callback(), .kernels = {}}.fit(
        net, {.max_epoch = 1}, batches);
    return torch::nn::utils::parameters_to_vector(net->parameters());
  };
  const Tensor eager = train({});
  const std::int64_t eager_kernels = steady.counts.kernels;
  const bool same = train({""}).allclose(eager, /*rtol=*/0, /*atol=*/1e-6);
  return {{"same", same},
          {"eager", eager_kernels},
          {"replays", steady.counts.replays},
          {"waits", steady.counts.waits},
          {"outside", steady.outside_graphs()}};
}

const ChildProgram kWholeSteps("the families' whole steps", [](const json& job) {
  json found;
  for (const json& family : job.at("families")) {
    found[family] = whole_step_figures(Reference(job.at("dir").get<std::string>(), family));
  }
  return found;
});

void check_whole_steps(const fs::path& dir, std::vector<std::string> families) {
  std::erase_if(families,
                [](auto& name) { return name == "paraformer_untied" || name == "transformer" || name == "whisper"; });
  const json outcome = run_on_simulated_gpu(kWholeSteps, {{"dir", dir}, {"families", families}});
  for (const std::string& family : outcome.is_null() ? std::vector<std::string>{} : families) {
    const json& found = outcome.at("result").at(family);
    CAPTURE(family, found);
    CHECK(found["same"] == true);
    CHECK(found["replays"] == 2);
    CHECK(found["waits"] == 0);
    CHECK(found["outside"] <= 80);
  }
}

void run_python(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), python());
  support::Process script(arguments, {"OMP_NUM_THREADS=1"});
  const int status = script.wait(540);
  INFO(script.output());
  REQUIRE(status == 0);
}

/// For each family with a decoder, the searches that give the toolkit's tokens on a simulated GPU.
const ChildProgram kFamilySearches("the families' searches", [](const json& stems) {
  json agrees;
  for (const std::string stem : stems) {
    const DecodedFamily family(stem);
    family.model.ptr()->to(torch::kCUDA);
    for (const auto& [name, options] : family.searches()) {
      agrees[c10::str(stem, " ", name)] =
          etude::ExportedDecoder(family.model, options)(family.inputs) == family.expected(name);
    }
  }
  return agrees;
});

void check_decoding(const fs::path& dir, const std::vector<std::string>& families) {
  json stems = json::array();
  for (const std::string& family : families) {
    if (family != "sensevoice" && family != "wav2vec2" && family != "paraformer_untied") {
      INFO(family);
      DecodedFamily(dir / family).check_searches();
      stems.push_back(dir / family);
    }
  }
  if (const json outcome = run_on_simulated_gpu(kFamilySearches, stems); !outcome.is_null()) {
    INFO(outcome.dump());
    CHECK(std::count(outcome["result"].begin(), outcome["result"].end(), true) == std::ssize(outcome["result"]));
  }
}

void check_families(const std::vector<std::string>& families) {
  const TempDir dir;
  std::vector<std::string> command{ETUDE_SOURCE_DIR "/python/tests/references.py", dir.path()};
  command.insert(command.end(), families.begin(), families.end());
  run_python(command);
  check_decoding(dir.path(), families);
  check_no_waits(dir.path(), families);
  check_whole_steps(dir.path(), families);
  for (const std::string& family : families) {
    INFO(family);
    const Reference reference(dir.path(), family);
    reference.check_one_process();
    check_padded_tokens(reference);
    if (family.starts_with("w")) {
      reference.check_kernels({"conv1d", "dropout_add_layer_norm", "feed_forward"});
    } else if (family == "conformer") {
      reference.check_kernels({"subsampling", "attention", "depthwise_conv1d", "batch_norm", "ctc_loss"});
    } else if (family != "paraformer") {  // whose last token fires or not by one bit; see `untie` in references.py
      reference.check_kernels(
          {"attention", "feed_forward", family == "transformer" ? "dropout_add_layer_norm" : "depthwise_conv1d"});
    }
    if (family != "paraformer") {
      const std::map<std::string, std::string> parents{
          {"whisper", "model."}, {"whisper_lora", "base_model.model.model."}, {"wav2vec2", "wav2vec2."}};
      check_family_on_gpu(reference.stem, (parents.contains(family) ? parents.at(family) : "") + "encoder");
    }
    if (family == "paraformer") {
      reference.check_one_process({"encoder.encoders.*", "decoder.decoders.*"});
    }
    if (family == "paraformer" || family == "paraformer_cif" || family == "whisper_lora") {
      reference.check_two_ranks();
    }
  }
}

TEST_CASE("FunASR's exported models make Python's 20 updates, with dropout and changing shapes", "[peers]") {
  require_python("funasr");
  check_families({"paraformer", "paraformer_untied", "paraformer_cif", "sensevoice", "conformer", "transformer"});
}

TEST_CASE("Hugging Face's exported models make Python's 20 updates, with dropout and changing shapes", "[peers]") {
  require_python("transformers peft");
  check_families({"whisper", "whisper_lora", "wav2vec2"});
}

/// What python/tests/split_references.py has written for one case.
struct SplitReference {
  SplitReference(const fs::path& dir, const std::string& name) : stem(dir / name), truth(stem + ".safetensors") {}

  /// One update on the four utterances, in batches of `rows`.
  json update(const etude::World& world, int rows) const {
    const etude::ExportedModule model = etude::load_exported(stem + ".pt2");
    std::vector<std::vector<Tensor>> parts(4 / rows);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      for (const json& input : model->metadata().at("inputs")) {
        parts[i].push_back(truth.read(c10::str("in.", rows, ".", i, ".", input.get<std::string>())));
      }
    }
    const auto step = [](etude::ExportedModule& module, const std::vector<Tensor>& batch) {
      return module->step(batch);
    };
    const etude::Summary summary = etude::Trainer{
        etude::with_loss(model, step), etude::Sgd{{.lr = truth.read("rate").item<double>()}}, etude::ConstantLr{},
        etude::DdpPolicy{
            world}}.fit(parts, {.max_epoch = 1, .accum_grad = std::ssize(parts) / world.size(), .grad_clip = 0});
    return {{"weights", weights_of(model)}, {"metrics", summary.train.metrics}};
  }

  void check(const json& result) const {
    const etude::ExportedModule model = etude::load_exported(stem + ".pt2");
    const json python = Reference::finals(truth, etude::ModuleView(model).parameters());
    CHECK(distance(weights_of(model), python) > 1e-3);
    CHECK(distance(result["weights"], python) < 1e-5);
    for (const auto& [key, shape] : truth.shapes()) {
      if (key.starts_with("stat.")) {
        CHECK(result["metrics"].at(key.substr(5)).get<double>() ==
              Approx(truth.read(key).item<double>()).epsilon(1e-5));
      }
    }
  }

  std::string stem;
  etude::WeightsFile truth;
};

TEST_CASE("each exported family makes Python's update on a joined batch of uneven transcripts, in any layout",
          "[peers]") {
  require_python("funasr transformers");
  const TempDir dir;
  const std::vector<std::string> names{"paraformer",  "paraformer_by_row", "sensevoice", "conformer",
                                       "transformer", "whisper",           "wav2vec2"};
  std::vector<std::string> command{ETUDE_SOURCE_DIR "/python/tests/split_references.py", dir.path()};
  command.insert(command.end(), names.begin(), names.end());
  run_python(command);

  static std::set<std::string> called;
  const at::CallbackHandle handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        called.emplace(call.name());
        return nullptr;
      }));
  for (const std::string& name : names) {
    const SplitReference reference(dir.path(), name);
    for (const int rows : {1, 2, 4}) {
      INFO(name << " in batches of " << rows);
      reference.check(reference.update(etude::World(torch::kCPU), rows));
    }
  }
  at::removeCallback(handle);
  CHECK((called.contains("aten::linear") && !called.contains("aten::ctc_loss")));  // but etude's own CTC

  const auto ranks = etude::testing::run_on_ranks(
      2,
      [&](const etude::World& world) {
        json results;
        for (const std::string& name : names) {
          results[name] = SplitReference(dir.path(), name).update(world, 1);
        }
        return results;
      },
      120);
  for (const json& results : ranks) {
    for (const std::string& name : names) {
      INFO(name << " on two ranks");
      SplitReference(dir.path(), name).check(results.at(name));
    }
  }
}

TEST_CASE("etude-export passes its own tests", "[peers]") {
  require_python("funasr transformers peft pytest");
  run_python({"-m", "pytest", "-q", "-p", "no:cacheprovider", fs::path(ETUDE_SOURCE_DIR) / "python"});
}

}  // namespace
}  // namespace testing
