// What etude-asr chooses on a GPU, on the simulated one.
#include "asr/train.cpp"  // NOLINT(bugprone-suspicious-include): etude-asr itself has no simulator
#include "support/exported.hpp"
#include "support/graphs.hpp"
#include "support/saving.hpp"
#include "support/tones.hpp"

namespace testing {

const ChildProgram kAsrTraining("etude-asr train", [](const nlohmann::json& runs) {
  nlohmann::json replays;
  for (const nlohmann::json& words : runs) {
    asr::TrainArguments arguments{.config = words.at(0).get<std::string>(),
                                  .overrides = {words.begin() + 1, words.end()}};
    arguments.dry_run = std::erase(arguments.overrides, "--dry-run") > 0;
    const GpuCounter counter;
    if (const int status = asr::train(arguments); status != 0) {
      throw etude::Error(c10::str("etude-asr has ended with ", status));
    }
    replays.push_back(counter.counts().replays);
    std::cout << '\f' << std::flush;
  }
  return replays;
});

namespace {

/// Takes back the toy recipe's `sort_size`.
constexpr const char* kNoSortSize = "++dataset_conf.sort_size=null";

/// Gives the `num_shapes` that is chosen for unsorted batches: with an ordinary front end, and with one like Whisper's.
const ChildProgram kChosenShapes("etude-asr's shapes", [](const nlohmann::json& config) {
  nlohmann::json shapes;
  for (const bool has_one_length : {false, true}) {
    const auto task = asr::task_of({.config = config.get<std::string>(), .overrides = {kNoSortSize}});
    const asr::GpuDefaults defaults(task->recipe(), {.has_one_length = has_one_length},
                                    etude::World(torch::Device(torch::kCUDA, 0)), std::nullopt);
    shapes.push_back(task->recipe().data.sampler.num_shapes);
  }
  return shapes;
});

/// Gives the notice for an export with a torch.cond on values, and for one with layer drop, in a run without kernels.
const ChildProgram kChosenGraphs("etude-asr's graphs", [](const nlohmann::json& config) {
  nlohmann::json messages;
  for (const char* name : {"sampler.pt2", "skips.pt2"}) {
    const etude::ExportedModule model(exported_fixture(name));
    const auto task = asr::task_of({.config = config.get<std::string>(), .overrides = {"++train_conf.kernels=false"}});
    std::vector<etude::Notice> notices;
    asr::GpuDefaults(task->recipe(), {.skips_layers = model->skips_layers()},
                     etude::World(torch::Device(torch::kCUDA, 0)), std::nullopt)
        .finish(etude::ModuleView(model), notices);
    messages.push_back(notices.at(0).message);
  }
  return messages;
});

/// A run on the toy language, of 2 epochs unless its keys say otherwise.
struct ToneRun {
  std::string folder;
  std::string device;
  std::vector<std::string> keys{};
  std::string output{};
  std::int64_t replays = 0;

  /// What the run says that it has chosen.
  std::string chosen() const {
    const std::string lead = "chosen for the GPU: ";
    const std::size_t start = output.find(lead);
    return start == std::string::npos ? "" : output.substr(start, output.find('\n', start) - start).substr(lead.size());
  }
};

/// Makes the runs in their order, in one process.
std::vector<ToneRun> make_tone_runs(const TempDir& dir, std::vector<ToneRun> runs) {
  tone_training(dir);
  nlohmann::json commands;
  for (const ToneRun& run : runs) {
    std::vector<std::string> words{dir / "tones.yaml", "++output_dir=" + (dir / run.folder).string(),
                                   "++device=" + run.device, "++train_conf.max_epoch=2"};
    words.insert(words.end(), run.keys.begin(), run.keys.end());
    commands.push_back(words);
  }
  const nlohmann::json outcome = run_on_simulated_gpu(kAsrTraining, commands);
  if (outcome.is_null()) {
    SKIP("this LibTorch cannot have a simulated GPU");
  }
  const std::vector<std::string> outputs = etude::detail::split(unwrapped(outcome["output"]), '\f');
  for (std::size_t i = 0; i < runs.size(); ++i) {
    runs[i].output = outputs.at(i);
    runs[i].replays = outcome["result"].at(i);
  }
  return runs;
}

TEST_CASE("etude-asr chooses shapes, graphs and 16-bit weights on a GPU, and trains as it would eagerly") {
  const TempDir dir;
  const std::string bf16 = "++train_conf.use_bf16=true";
  const std::string eager = "++train_conf.graphs.max_graphs=0";
  const std::string longer = "++train_conf.max_epoch=3";
  const std::string accumulating = "++train_conf.accum_grad=2";
  const std::vector<ToneRun> runs =
      make_tone_runs(dir, {{"a", "cuda", {bf16, longer}},
                           {"b", "cuda", {bf16, longer, eager}},
                           {"c", "cuda", {bf16, kNoSortSize, "++head=transducer", accumulating}},
                           {"d", "cuda", {bf16, kNoSortSize, "++head=transducer", accumulating, eager}}});
  for (const std::size_t i : {0, 2}) {
    const std::string shapes = i == 0 ? "padding to few lengths" : "batches of 16 lengths";
    CHECK(runs[i].chosen() == shapes + "; CUDA graphs of the step; working weights in bf16");
    CHECK_THAT(runs[i].output, !ContainsSubstring("without CUDA graphs"));
    CHECK(runs[i].replays >= 16);
    CHECK(runs[i + 1].replays == 0);
    CHECK(gap(weights_in(dir / runs[i].folder / "model.pt"), weights_in(dir / runs[i + 1].folder / "model.pt")) < 1e-6);
  }
}

TEST_CASE("etude-asr obeys the user's keys on a GPU, and says why it captures no graphs") {
  const TempDir dir;
  const std::string shapes = "padding to few lengths; ";
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases{
      {{"++device=cpu"}, ""},
      {{"++graphed=false", "++parallel_conf.working_dtype=fp32"}, ""},
      {{"++dataset_conf.num_shapes=2", "++optim=muon"}, "CUDA graphs of the step"},
      {{"++dataset_conf.batch_type=example", "++dataset_conf.batch_size=4"},
       shapes + "CUDA graphs of the step; working weights in bf16"},
      {{"++dataset_conf.length_jitter=0.1"}, shapes + "CUDA graphs of the step; working weights in bf16"},
      {{"++dataset_conf.sort_size=0"}, "no CUDA graphs, since sort_size is 0; working weights in bf16"},
      {{"++recompute=true"}, shapes + "no CUDA graphs, since recompute is set; working weights in bf16"},
      {{"++use_fsdp=true"}, shapes + "no CUDA graphs, since the parallel policy shards the weights"}};
  std::vector<ToneRun> runs;
  for (const auto& [keys, chosen] : cases) {
    std::vector<std::string>& all = runs.emplace_back(ToneRun{"dry", "cuda", keys}).keys;
    all.insert(all.end(), {"--dry-run", "++train_conf.use_bf16=true"});
  }
  runs = make_tone_runs(dir, runs);
  for (std::size_t i = 0; i < runs.size(); ++i) {
    CHECK(runs[i].chosen() == cases[i].second);
  }
}

TEST_CASE("etude-asr does not regroup the batches of a model that pads every recording to one length") {
  const TempDir dir;
  tone_training(dir);
  const nlohmann::json outcome = run_on_simulated_gpu(kChosenShapes, (dir / "tones.yaml").string());
  if (outcome.is_null()) {
    SKIP("this LibTorch cannot have a simulated GPU");
  }
  CHECK(outcome["result"] == nlohmann::json::array({16, 0}));
}

TEST_CASE("under layer drop, etude-asr captures the layers, which need no kernels for the losses") {
  const TempDir dir;
  tone_training(dir);
  const nlohmann::json outcome = run_on_simulated_gpu(kChosenGraphs, (dir / "tones.yaml").string());
  if (outcome.is_null()) {
    SKIP("this LibTorch cannot have a simulated GPU");
  }
  CHECK_THAT(outcome["result"][0], ContainsSubstring("no CUDA graphs, since the losses wait"));
  CHECK_THAT(outcome["result"][1], ContainsSubstring("; CUDA graphs of each layer that may be skipped"));
}

TEST_CASE("a run keeps the batches that it began with, from the CPU to a GPU and back") {
  const TempDir dir;
  const std::vector<std::string> half{"++train_conf.max_epoch=1"};
  const std::vector<ToneRun> runs = make_tone_runs(dir, {{"cpu", "cpu"},
                                                         {"from cpu", "cpu", half},
                                                         {"from cpu", "cuda"},
                                                         {"gpu", "cuda", {kNoSortSize}},
                                                         {"from gpu", "cuda", {kNoSortSize, half[0]}},
                                                         {"from gpu", "cpu", {kNoSortSize}}});
  CHECK(runs[2].chosen() == "no CUDA graphs, since the run began with batches of many shapes");
  CHECK(runs[5].chosen() == "batches of 16 lengths");
  for (const std::size_t moved : {2, 5}) {
    CHECK_THAT(runs[moved].output, ContainsSubstring("resuming from"));
    const auto found = nlohmann::json::parse(read_file(dir / runs[moved].folder / "summary.json"));
    const auto unbroken = nlohmann::json::parse(read_file(dir / runs[moved - 2].folder / "summary.json"));
    CHECK(found["updates"] == unbroken["updates"]);
    CHECK(found["train"]["loss"].get<double>() == Approx(unbroken["train"]["loss"].get<double>()).epsilon(1e-3));
  }
}

}  // namespace
}  // namespace testing
