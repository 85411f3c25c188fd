// When a run saves, what it keeps, and what it exports.
#include "etude/checkpoint/detail/reader.hpp"
#include "etude/checkpoint/detail/write_files.hpp"
#include "support/saving.hpp"

namespace testing {
namespace {

using Updates = std::vector<std::int64_t>;

/// Under `counting`, its weight and its integer buffer are the number of updates. Validation gives scripted scores.
struct Scored : Dial {
  explicit Scored(std::vector<etude::Metrics> given) : scores(std::move(given)) {}

  etude::StepOutput forward(const Reading& /*batch*/) const {  // NOLINT(bugprone-derived-method-shadowing-base-method)
    count.add_(1);
    return Dial::forward({.grad = -1});
  }

  etude::StepOutput validation_step(const Reading& /*batch*/) const {
    etude::StepOutput output{.stats = {{"w", value()}}};
    for (const auto& [name, score] : scores.at((count.item<std::int64_t>() - 1) % scores.size())) {
      output.stats[name] = score;
    }
    return output;
  }

  std::vector<etude::Metrics> scores;
  Tensor count = register_buffer("count", torch::zeros({}, torch::kLong));
  Tensor flag = register_buffer("flag", torch::ones({}, torch::kBool));
};

SavingRig counting(const etude::CheckpointOptions& saving) {
  return {.saving = saving, .optimizer = etude::Sgd{{.lr = 1}}, .scheduler = etude::ConstantLr{}};
}

std::vector<etude::Metrics> scores_of(const std::string& name, const std::vector<double>& values) {
  std::vector<etude::Metrics> scores(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    scores[i] = {{name, values[i]}};
  }
  return scores;
}

/// One update an epoch, for as many epochs as there are scores. Gives the warnings.
std::string train_scored(const etude::CheckpointOptions& saving, const std::vector<etude::Metrics>& scores) {
  SavingRig rig = counting(saving);
  rig.fit(std::make_shared<Scored>(scores), {.max_epoch = std::ssize(scores)}, std::vector<Reading>(1),
          std::vector<Reading>(1));
  return rig.warnings();
}

double weight_in(const fs::path& file) { return etude::WeightsFile(file).read("w").item<double>(); }

TEST_CASE("the best and the latest are kept, and the best are averaged") {
  const TempDir dir;
  train_scored({.dir = dir.path(), .keep_best = 3, .average_best = 2}, scores_of("loss", {5, 1, 4, 2, 3}));
  CHECK(saved_updates(dir.path()) == Updates{2, 4, 5});
  CHECK(weight_in(dir / "model.pt") == 5);
  CHECK(weight_in(dir / "model.pt.best") == 2);
  CHECK(weight_in(dir / "model.pt.avg2") == 3);
  const etude::WeightsFile average(dir / "model.pt.avg2");
  CHECK(average.read("count").equal(torch::scalar_tensor(2, torch::kLong)));
  CHECK(average.read("flag").scalar_type() == torch::kBool);
  CHECK_THAT(refusal_of([] { etude::CheckpointPolicy{{.keep_best = 3, .average_best = 4}}; }),
             ContainsSubstring("only what is kept can be averaged"));
}

TEST_CASE("whatever the scores and the restarts, a run keeps the n best and the latest") {
  etude::Rng rng(GENERATE(1, 2, 3, 4));
  const std::int64_t keep = rng.integer(1, 3);
  const TempDir dir;
  std::vector<double> losses;
  while (losses.size() < 10) {
    for (std::int64_t more = rng.integer(1, 3); more > 0; --more) {
      losses.push_back(losses.empty() || rng.integer(0, 4) > 0 ? static_cast<double>(rng.integer(0, 5)) : kNan);
    }
    const std::string error =
        error_of([&] { train_scored({.dir = dir.path(), .keep_best = keep}, scores_of("loss", losses)); });
    CHECK_THAT(error, ContainsSubstring(std::isnan(losses.back()) ? "the run has failed" : "(no error)"));
    std::set<std::pair<double, std::int64_t>> order;  // the lowest loss first, and of those the newest
    for (std::int64_t epoch = 1; epoch <= std::ssize(losses); ++epoch) {
      if (!std::isnan(losses[epoch - 1])) {
        order.emplace(losses[epoch - 1], -epoch);
      }
    }
    std::set<std::int64_t> expected{std::max<std::int64_t>(std::ssize(losses) - 1, 1), std::ssize(losses)};
    for (const auto& [loss, epoch] : order | std::views::take(keep)) {
      expected.insert(-epoch);
    }
    CHECK(saved_updates(dir.path()) == Updates(expected.begin(), expected.end()));
    CHECK(weight_in(dir / "model.pt.best") == -order.begin()->second);
  }
}

TEST_CASE("a metric that is not reported gives a diagnostic and no best, and a true 0 ranks") {
  const TempDir dir;
  const etude::CheckpointOptions by_acc{
      .dir = dir.path(), .keep_best = 1, .criteria = {{"acc", etude::Better::higher}}};
  CHECK_THAT(train_scored(by_acc, scores_of("acc_rich", {1, 2})),
             ContainsSubstring("ranked by 'acc', which validation does not report") && ContainsSubstring("acc_rich"));
  CHECK(!fs::exists(dir / "model.pt.best"));
  CHECK(saved_updates(dir.path()) == Updates{1, 2});
  train_scored(by_acc, scores_of("acc", {9, 9, kNan, 0, kNan, kInf}));
  CHECK(weight_in(dir / "model.pt.best") == 4);
  CHECK_THAT(refusal_of([&] { train_scored({.dir = dir.path()}, scores_of("loss", {1})); }),
             ContainsSubstring("were kept by the criteria") && ContainsSubstring("acc"));
}

TEST_CASE("each of several criteria keeps its own best") {
  const TempDir dir;
  train_scored(
      {.dir = dir.path(), .keep_best = 1, .criteria = {{"acc", etude::Better::higher}, {"loss"}}},
      {{{"acc", 1}, {"loss", 1}}, {{"acc", 0}, {"loss", 5}}, {{"acc", 3}, {"loss", 2}}, {{"acc", 2}, {"loss", 2}}});
  CHECK(saved_updates(dir.path()) == Updates{1, 3, 4});
  CHECK(weight_in(dir / "model.pt.best") == 3);
  CHECK(etude::inspect_checkpoints(dir.path()).at(0).best_by == std::vector<std::string>{"loss"});
}

TEST_CASE("saves come by updates, by minutes and with a best validation, and unranked ones do not pile up") {
  const auto saves = [](etude::CheckpointOptions saving, const etude::FitOptions& options) {
    const TempDir dir;
    saving.dir = dir.path();
    counting(saving).fit(std::make_shared<Scored>(scores_of("loss", {3, 1, 9, 9, 9, 9, 9})), options,
                         std::vector<Reading>(14), std::vector<Reading>(1));
    return saved_updates(dir.path());
  };
  CHECK(saves({.save_interval = 3, .keep_latest = 99}, {.max_epoch = 1, .accum_grad = 1}) == Updates{3, 6, 9, 12, 14});
  CHECK(saves({.save_interval = 3, .keep_latest = 99}, {.max_epoch = 1, .accum_grad = 4}) == Updates{3, 4});
  CHECK(saves({.save_interval = 3}, {.max_epoch = 1}) == Updates{12, 14});
  CHECK(saves({.save_minutes = 1e-12, .keep_latest = 3}, {.max_update = 5}) == Updates{4, 5, 5});
  CHECK(saves({.keep_best = 1}, {.max_update = 7, .validate_interval = 1}) == Updates{2, 7});
}

TEST_CASE("an average is named for what is in it, and one made earlier does not spoil a later one") {
  const TempDir dir;
  const etude::CheckpointOptions saving{.dir = dir.path(), .average_best = 3, .average_interval = 1};
  train_scored(saving, scores_of("loss", {1, 2}));
  CHECK(weight_in(dir / "model.pt.avg2") == 1.5);
  CHECK(!fs::exists(dir / "model.pt.avg3"));

  SavingRig rig = counting(saving);
  rig.after = preempt_at(6);
  const auto model = std::make_shared<Scored>(scores_of("loss", {1, 2, 5, 4, 3, 9}));
  rig.fit(model, {}, std::vector<Reading>(1), std::vector<Reading>(1));
  CHECK(weight_in(dir / "model.pt.avg3") == Approx((1 + 2 + 5) / 3.0));
  CHECK(!fs::exists(dir / "model.pt.avg2"));

  fs::resize_file(dir / "checkpoints/000002-update-2/model.0.safetensors", 9);
  CHECK_THAT(train_scored(saving, model->scores), ContainsSubstring("left 000002-update-2 out"));
  CHECK(weight_in(dir / "model.pt.avg3") == Approx((1 + 5 + 4) / 3.0));
}

TEST_CASE("weights are averaged in fp64") {
  const TempDir dir;
  const auto model = std::make_shared<Scored>(scores_of("loss", {1, 2, 3}));
  const Tensor big = model->register_buffer("big", torch::zeros({}));
  SavingRig rig = counting({.dir = dir.path(), .average_best = 3});
  rig.after = {[&](etude::Run& run) { big.fill_(std::array{1e8, 3.0, -1e8}.at(run.updates() - 1)); }};
  rig.fit(model, {.max_epoch = 3}, std::vector<Reading>(1), std::vector<Reading>(1));
  CHECK(etude::WeightsFile(dir / "model.pt.avg3").read("big").item<double>() == 1);
}

TEST_CASE("a running average every 3 of 10 updates is 6, also after a resume") {
  const TempDir dir;
  const std::int64_t stop = GENERATE(-1, 2, 7);
  for (const std::int64_t preempted_at : {stop, std::int64_t{-1}}) {
    SavingRig rig = counting({.dir = dir.path()});
    rig.after = preempt_at(preempted_at);
    const auto model = std::make_shared<Scored>(scores_of("loss", {1}));
    const etude::Summary summary = rig.fit(model, {.max_epoch = 1, .running_average = {.interval = 3}},
                                           std::vector<Reading>(10), std::vector<Reading>(1));
    CHECK((preempted_at > 0 || (summary.valid->metrics.at("w") == 6 && model->value() == 6)));
  }
  CHECK(weight_in(dir / "model.pt") == 6);
  CHECK(etude::WeightsFile(dir / "model.pt").read("count").equal(torch::scalar_tensor(10, torch::kLong)));
}

TEST_CASE("a moving average follows its formula over the applied updates, and leaves training alone") {
  std::vector<Reading> data(4, {.grad = -1});
  data[2].grad = kNan;
  std::vector<double> weights;
  const auto dial = std::make_shared<Dial>();
  Rig{.optimizer = etude::Sgd{{.lr = 1}}, .after = {[&](etude::Run&) { weights.push_back(dial->value()); }}}.fit(
      dial, {.max_epoch = 1, .validate_interval = 1, .running_average = {.ema_decay = 0.75}}, data, data);
  CHECK(weights == std::vector<double>{1, 2, 2, 3});
  CHECK(dial->value() == (((0.75 * 1) + (0.25 * 2)) * 0.75) + (0.25 * 3));
}

TEST_CASE("the file for inference holds the weights alone, less what is excluded") {
  const TempDir dir;
  const auto model = make_net();
  model->register_parameter("big", torch::zeros({1000, 1000}));
  model->tamper = [&](const Batch&, etude::StepOutput& out) {
    out.loss = out.loss + model->named_parameters()["big"].sum();
  };
  SavingRig{.saving = {.dir = dir.path(), .export_excludes = {"first"}}}.fit(model, {.max_epoch = 1},
                                                                             make_batches({2}));
  CHECK(fs::file_size(dir / "model.pt") == Approx(4e6).epsilon(0.01));
  CHECK(etude::inspect_checkpoints(dir.path()).at(0).bytes == Approx(12e6).epsilon(0.01));
  CHECK(etude::detail::names_of(weights_in(dir / "model.pt")) ==
        std::vector<std::string>{"big", "second.bias", "second.weight"});
  CHECK(etude::load_pretrained(model, {.path = dir.path()}).loaded.size() == 5);
  CHECK_THAT(refusal_of([&] {
               SavingRig{.saving = {.dir = dir.path(), .export_excludes = {"fir"}}}.fit(model, {}, make_batches({2}));
             }),
             ContainsSubstring("export_excludes has 'fir'"));
}

TEST_CASE("a tensor that ranks saved in slices reads back whole, or in any other slices") {
  using namespace etude::detail;
  const TempDir dir;
  const Tensor whole = torch::arange(12.0).view({3, 4});
  const StageProbe quiet = [](std::string_view) {};
  const auto write = [&](const std::vector<std::pair<std::int64_t, std::int64_t>>& ranges) {
    nlohmann::json files;
    for (int rank = 0; rank < std::ssize(ranges); ++rank) {
      const etude::TensorShard piece{whole.flatten().slice(0, ranges[rank].first, ranges[rank].second),
                                     etude::FlatSlice{{3, 4}, ranges[rank].first}};
      files.update(write_parts(dir.path(), {.parts = {{"model", {{"w", piece}}}}}, rank, quiet));
    }
    write_manifest(dir.path(), nlohmann::json::object(), files, quiet);
    return CheckpointReader(dir.path());
  };
  const CheckpointReader reader = write({{7, 12}, {0, 7}, {12, 12}});
  CHECK(reader.read("model", "w").equal(whole));
  CHECK(reader.read_flat("model", "w", 5, 4).equal(torch::arange(5.0, 9.0)));
  CHECK_THAT(refusal_of([&] { write({{0, 5}, {6, 12}}).verify(); }), ContainsSubstring("do not make up the tensor"));
}

TEST_CASE("FunASR's checkpoint keys are read, with its intervals in batches") {
  const auto read = [](const char* text) {
    etude::Section section({nlohmann::json::parse(text)});
    return etude::detail::checkpoint_options_from(section, "out", {.accum_grad = 4}, /*validates=*/true);
  };
  const etude::CheckpointOptions options = read(R"({"save_checkpoint_interval": 10, "keep_nbest_models": 3,
      "avg_keep_nbest_models_type": "acc", "best_model_criterion": [["valid", "cer", "min"]], "resume": "old/run",
      "effective_save_name_excludes": "llm., audio"})");
  CHECK(options.save_interval == 3);
  CHECK(options.average_best == 3);
  CHECK(options.criteria.at(0).better == etude::Better::higher);
  CHECK(options.criteria.at(1).metric == "cer");
  CHECK(options.resume_from == "old/run");
  CHECK(options.export_excludes == std::vector<std::string>{"llm.", "audio"});
  CHECK(read(R"({"effective_save_name_excludes": "None", "resume": false})").export_excludes.empty());
  CHECK_THAT(refusal_of([&] { read(R"({"keep_nbest_models": 2, "avg_nbest_model": 3})"); }),
             ContainsSubstring("avg_nbest_model is 3"));
  CHECK(nlohmann::json::parse(R"({"criteria": [{"metric": "wer"}]})")
            .get<etude::CheckpointOptions>()
            .criteria.at(0)
            .metric == "wer");
}

}  // namespace
}  // namespace testing
