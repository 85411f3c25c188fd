// A whole FunASR config.
#include "etude/config/yaml.hpp"
#include "support/testing.hpp"

namespace testing {
namespace {

etude::TrainingConfig training_config(const std::string& text, const etude::ProgramFacts& program = {}) {
  const TempDir dir;
  etude::Config config = etude::load_yaml(dir.write("c.yaml", text));
  etude::apply_override(config, "++dataset_conf.batch_size=6000");
  return etude::TrainingConfig(config, program);
}

TEST_CASE("a config's keys are honoured, listed as idle, or left to the program") {
  etude::TrainingConfig config = training_config(R"(
model: Net
model_conf: {width: 8}
hub: ms
output_dir: exp/${model}-${model_conf.width}
dataset_conf: {batch_sampler: EspnetStyleBatchSampler, buffer_size: 9, rate: "${model_conf.width}", data_split_num: 3,
               preprocessor_speech: SpeechPreprocessSpeedPerturb, preprocessor_speech_conf: {speed_perturb: [0.9, 1.1]}}
train_conf: {accum_grad: 4, validate_interval: -1, save_checkpoint_interval: 2000, find_unused_parameters: true,
             use_wandb: true, wandb_token: hush, mirror: {remote: "s3:bucket/run"}}
llm_conf: {hf_token: hush, unk_token: <unk>, HF_TOKEN: hush, WANDB_API_KEY: hush, token: hush, aws_session_token: hush,
           private_key: hush, clientSecret: hush, credentials: {user: hush}, use_token: true, text_key: text}
)");
  CHECK(config.output_dir == "exp/Net-8");
  CHECK(config.fit.validate_interval == 500);
  CHECK(config.checkpoints.criteria.at(0).metric == "acc");
  CHECK(config.checkpoints.mirror.remote == "s3:bucket/run");
  CHECK(config.data.sampler.batch_type == etude::BatchType::token);
  CHECK(config.data.speed_perturb == std::vector{0.9, 1.1});
  CHECK(config.wandb.token == "hush");
  CHECK(config.rest.unread() == std::vector<std::string>{"llm_conf", "model", "model_conf"});
  CHECK(config.dataset_rest.require<int>("rate") == 8);
  CHECK(config.notices().at(0).message ==
        "these keys have no effect here: hub, train_conf.find_unused_parameters, dataset_conf.buffer_size");
  const std::string saved = etude::to_yaml(config.resolved);
  CHECK_THAT(saved, !ContainsSubstring("hush") && ContainsSubstring("unk_token") && ContainsSubstring("use_token") &&
                        ContainsSubstring("text_key"));
  CHECK(training_config(saved).resolved == config.resolved);
}

TEST_CASE("the keys of ESPnet's trainer are honoured at the top") {
  const etude::TrainingConfig config = training_config(R"(
max_epoch: 7
accum_grad: 2
patience: 3
grad_noise: true
keep_nbest_models: [2, 12]
no_forward_run: true
best_model_criterion: [[valid, cer, min]]
early_stopping_criterion: [valid, acc, max]
val_scheduler_criterion: [valid, wer]
scheduler: ReduceLROnPlateau
)");
  CHECK(config.fit.max_epoch == 7);
  CHECK(config.fit.early_stopping.patience == 4);
  CHECK(config.fit.early_stopping.better == etude::Better::higher);
  CHECK(config.fit.grad_noise.scale == 1);
  CHECK(config.fit.grad_noise.interval == 50);
  CHECK(config.checkpoints.keep_best == 12);
  CHECK(config.checkpoints.criteria.at(0).metric == "cer");
  CHECK(config.scheduler.metric() == "wer");
  CHECK(config.no_forward_run);
}

TEST_CASE("a config's slips and what etude does not do are refused") {
  const auto [text, message] = GENERATE(table<std::string, std::string>({
      {"output_dri: x", "c.yaml:1: output_dri is not a known key: did you mean 'output_dir'?"},
      {"use_fsdb: true", "did you mean 'use_fsdp'?"},
      {"dataset_conf: {num_worker: 1}", "did you mean 'num_workers'?"},
      {"train_conf: {anything: 1}", "train_conf.anything is not a known key"},
      {"bf16: true", "set train_conf.use_bf16"},
      {"oss_bucket: b", "train_conf.mirror.remote"},
      {"scheduler: lambdalr", "etude::LambdaLr"},
      {"scheduler: tri_stage\nscheduler_conf: {phase_ratio: [0.1, 0.4, 0.5]}", "scheduler_conf.max_update is 0"},
      {"max_epoch: 1\ntrain_conf: {max_epoch: 2}", "differs from train_conf.max_epoch"},
      {"a: ${oc.env:HOME}", "c.yaml:1: a refers to ${oc.env:HOME}"},
      {"a: ${b}\nb: ${a}", "refers to itself"},
      {"train_conf: {mirror: {remote: ':s3,secret_access_key=hush:bucket'}}", "has settings in it"},
  }));
  CHECK_THAT(refusal_of([&text = text] { training_config(text); }),
             ContainsSubstring(message) && !ContainsSubstring("hush"));
  CHECK(training_config("output_dim: 3", {.own_keys = {"output_dim"}}).rest.require<int>("output_dim") == 3);
}

TEST_CASE("ESPnet's batches by token count each transcript 1.2 times") {
  const etude::Manifest manifest{std::vector<etude::Utterance>(4, {.source_len = 38, .target_len = 10})};
  CHECK(
      etude::BatchSampler(manifest, {.batch_type = etude::BatchType::token, .batch_size = 199}).batches(0, 0).size() ==
      2);
  CHECK(
      etude::BatchSampler(manifest, {.batch_type = etude::BatchType::token, .batch_size = 200}).batches(0, 0).size() ==
      1);
}

}  // namespace
}  // namespace testing
