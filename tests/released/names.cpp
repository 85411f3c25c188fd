// Names each public header of commit 5ecd975, each name in them, and the public members and enumerators of its types.
// It only has to compile. Nothing may be taken out of it.
#include <etude/amp/amp_policy.hpp>
#include <etude/amp/loss_scaler.hpp>
#include <etude/checkpoint/checkpoint_policy.hpp>
#include <etude/checkpoint/format.hpp>
#include <etude/checkpoint/freeze.hpp>
#include <etude/checkpoint/inspect.hpp>
#include <etude/checkpoint/options.hpp>
#include <etude/checkpoint/pretrained.hpp>
#include <etude/config/checkpoints.hpp>
#include <etude/config/dataset.hpp>
#include <etude/config/deepspeed.hpp>
#include <etude/config/deepspeed_file.hpp>
#include <etude/config/deepspeed_merge.hpp>
#include <etude/config/json_file.hpp>
#include <etude/config/optimizers.hpp>
#include <etude/config/options.hpp>
#include <etude/config/parallel.hpp>
#include <etude/config/resolve.hpp>
#include <etude/config/schedulers.hpp>
#include <etude/config/section.hpp>
#include <etude/config/train_conf.hpp>
#include <etude/config/training_config.hpp>
#include <etude/config/yaml.hpp>
#include <etude/core/autocast.hpp>
#include <etude/core/batch.hpp>
#include <etude/core/dealing.hpp>
#include <etude/core/edit_distance.hpp>
#include <etude/core/error.hpp>
#include <etude/core/fit_options.hpp>
#include <etude/core/model.hpp>
#include <etude/core/module_view.hpp>
#include <etude/core/optimizer.hpp>
#include <etude/core/policy.hpp>
#include <etude/core/random.hpp>
#include <etude/core/report.hpp>
#include <etude/core/run.hpp>
#include <etude/core/scheduler.hpp>
#include <etude/core/state.hpp>
#include <etude/core/step_output.hpp>
#include <etude/core/version.hpp>
#include <etude/core/world.hpp>
#include <etude/data/batch_stream.hpp>
#include <etude/data/dry_run.hpp>
#include <etude/data/loader.hpp>
#include <etude/data/manifest.hpp>
#include <etude/data/manifest_builder.hpp>
#include <etude/data/padding.hpp>
#include <etude/data/read_manifest.hpp>
#include <etude/data/resample.hpp>
#include <etude/data/sampler.hpp>
#include <etude/data/sliced_loader.hpp>
#include <etude/data/speech_batch.hpp>
#include <etude/etude.hpp>
#include <etude/formats/audio_header.hpp>
#include <etude/formats/files.hpp>
#include <etude/formats/pt_writer.hpp>
#include <etude/formats/safetensors.hpp>
#include <etude/formats/text_file.hpp>
#include <etude/formats/weights_file.hpp>
#include <etude/optim/adam.hpp>
#include <etude/optim/adaptive.hpp>
#include <etude/optim/asgd.hpp>
#include <etude/optim/cyclic_lr.hpp>
#include <etude/optim/decay_lr.hpp>
#include <etude/optim/deepspeed_lr.hpp>
#include <etude/optim/groups.hpp>
#include <etude/optim/rprop.hpp>
#include <etude/optim/several.hpp>
#include <etude/optim/sgd.hpp>
#include <etude/optim/stock.hpp>
#include <etude/optim/warmup_lr.hpp>
#include <etude/parallel/ddp_policy.hpp>
#include <etude/parallel/deepspeed_policy.hpp>
#include <etude/parallel/estimate.hpp>
#include <etude/parallel/fsdp_policy.hpp>
#include <etude/parallel/join.hpp>
#include <etude/parallel/launch.hpp>
#include <etude/parallel/rank_policy.hpp>
#include <etude/parallel/sharding.hpp>
#include <etude/report/console_reporter.hpp>
#include <etude/report/json_reporter.hpp>
#include <etude/report/model_summary.hpp>
#include <etude/report/profiler.hpp>
#include <etude/report/tensorboard_reporter.hpp>
#include <etude/report/wandb_reporter.hpp>
#include <etude/segment/graphed.hpp>
#include <etude/segment/recompute.hpp>
#include <etude/trainer.hpp>

// NOLINTBEGIN(misc-unused-using-decls)
namespace released {

using Batch = torch::Tensor;

constexpr bool exist(auto... /*values*/) { return true; }

// amp/amp_policy.hpp
using etude::AmpOptions, etude::AmpPolicy;
struct OfAmpOptions : etude::AmpOptions {
  using AmpOptions::dtype, AmpOptions::scaler;
};
struct OfAmpPolicy : etude::AmpPolicy {
  using AmpPolicy::category, AmpPolicy::start, AmpPolicy::autocast, AmpPolicy::loss_scale, AmpPolicy::min_loss_scale,
      AmpPolicy::update_scale, AmpPolicy::save_state, AmpPolicy::load_state;
};

// amp/loss_scaler.hpp
using etude::LossScalerOptions;
struct OfLossScalerOptions : etude::LossScalerOptions {
  using LossScalerOptions::init_scale, LossScalerOptions::growth_interval, LossScalerOptions::min_scale,
      LossScalerOptions::growth_factor, LossScalerOptions::backoff_factor;
};

// checkpoint/checkpoint_policy.hpp
using etude::CheckpointPolicy;
struct OfCheckpointPolicy : etude::CheckpointPolicy {
  using CheckpointPolicy::category, CheckpointPolicy::options;
};

// checkpoint/format.hpp
using etude::kCheckpointFormat;

// checkpoint/freeze.hpp
using etude::LoraBias, etude::FreezeOptions, etude::freeze;
static_assert(exist(LoraBias::none, LoraBias::all, LoraBias::lora_only));
struct OfFreezeOptions : etude::FreezeOptions {
  using FreezeOptions::freeze_param, FreezeOptions::lora_only, FreezeOptions::lora_bias;
};

// checkpoint/inspect.hpp
using etude::CheckpointInfo, etude::has_checkpoint, etude::inspect_checkpoints;
struct OfCheckpointInfo : etude::CheckpointInfo {
  using CheckpointInfo::path, CheckpointInfo::problem, CheckpointInfo::epochs, CheckpointInfo::updates,
      CheckpointInfo::bytes, CheckpointInfo::scores, CheckpointInfo::best_by;
};

// checkpoint/options.hpp
using etude::Criterion, etude::MirrorOptions, etude::CheckpointOptions;
struct OfCriterion : etude::Criterion {
  using Criterion::metric, Criterion::better;
};
struct OfMirrorOptions : etude::MirrorOptions {
  using MirrorOptions::remote, MirrorOptions::rclone, MirrorOptions::retry_seconds, MirrorOptions::wait_seconds;
};
struct OfCheckpointOptions : etude::CheckpointOptions {
  using CheckpointOptions::dir, CheckpointOptions::save_interval, CheckpointOptions::save_minutes,
      CheckpointOptions::keep_best, CheckpointOptions::criteria, CheckpointOptions::average_best,
      CheckpointOptions::average_interval, CheckpointOptions::keep_latest, CheckpointOptions::export_excludes,
      CheckpointOptions::resume, CheckpointOptions::resume_from, CheckpointOptions::allow_changed_data,
      CheckpointOptions::handle_signals, CheckpointOptions::write_retries, CheckpointOptions::retry_seconds,
      CheckpointOptions::mirror;
};

// checkpoint/pretrained.hpp
using etude::ScopeRule, etude::PretrainedOptions, etude::LoadReport, etude::load_pretrained, etude::parse_init_param;
struct OfScopeRule : etude::ScopeRule {
  using ScopeRule::file, ScopeRule::model;
};
struct OfPretrainedOptions : etude::PretrainedOptions {
  using PretrainedOptions::path, PretrainedOptions::scope_map, PretrainedOptions::excludes,
      PretrainedOptions::ignore_init_mismatch, PretrainedOptions::strict, PretrainedOptions::src,
      PretrainedOptions::dst, PretrainedOptions::file_excludes;
};
struct OfLoadReport : etude::LoadReport {
  using LoadReport::path, LoadReport::loaded, LoadReport::missing, LoadReport::unexpected, LoadReport::mismatched,
      LoadReport::excluded, LoadReport::notice;
};

// config/checkpoints.hpp
using etude::read_options, etude::checkpoint_options_from, etude::pretrained_options_from;

// config/dataset.hpp
using etude::DataOptions;
struct OfDataOptions : etude::DataOptions {
  using DataOptions::limits, DataOptions::sampler, DataOptions::loader, DataOptions::data_split_num,
      DataOptions::speed_perturb, DataOptions::int_pad_value, DataOptions::float_pad_value,
      DataOptions::validation_sampler;
};

// config/deepspeed.hpp
using etude::read_deepspeed;

// config/deepspeed_file.hpp
using etude::DeepSpeedFile;
struct OfDeepSpeedFile : etude::DeepSpeedFile {
  using DeepSpeedFile::Setting, DeepSpeedFile::path, DeepSpeedFile::options, DeepSpeedFile::settings,
      DeepSpeedFile::sections, DeepSpeedFile::auto_precision, DeepSpeedFile::notices, DeepSpeedFile::check;
};

// config/deepspeed_merge.hpp
using etude::merge_deepspeed;

// config/json_file.hpp
using etude::load_json;

// config/optimizers.hpp
using etude::optimizer_from;

// config/options.hpp
using etude::options_from, etude::from_json;

// config/parallel.hpp
using etude::ParallelChoice;
struct OfParallelChoice : etude::ParallelChoice {
  using ParallelChoice::policy_for;
};

// config/resolve.hpp
using etude::interpolate, etude::without_secrets;

// config/schedulers.hpp
using etude::ScheduleContext, etude::scheduler_from;
struct OfScheduleContext : etude::ScheduleContext {
  using ScheduleContext::max_update, ScheduleContext::metric;
};

// config/section.hpp
using etude::Config, etude::Section;
struct OfConfig : etude::Config {
  using Config::values, Config::origins;
};
struct OfSection : etude::Section {
  using Section::has, Section::is_text, Section::raw, Section::path_of, Section::read, Section::read_within,
      Section::get, Section::require, Section::choose, Section::section, Section::sections, Section::pass_over,
      Section::passed_over, Section::tolerate_unknown, Section::refuse_slips, Section::unread, Section::finish,
      Section::fail, Section::checked;
};

// config/train_conf.hpp
using etude::fit_options_from, etude::amp_from, etude::wandb_options_from;

// config/training_config.hpp
using etude::BackendOptions, etude::ProgramFacts, etude::TrainingConfig;
struct OfBackendOptions : etude::BackendOptions {
  using BackendOptions::ncpu, BackendOptions::cudnn_enabled, BackendOptions::cudnn_benchmark,
      BackendOptions::cudnn_deterministic, BackendOptions::enable_tf32, BackendOptions::apply;
};
struct OfProgramFacts : etude::ProgramFacts {
  using ProgramFacts::own_keys, ProgramFacts::ranking;
};
struct OfTrainingConfig : etude::TrainingConfig {
  using TrainingConfig::notices, TrainingConfig::resolved, TrainingConfig::parallel, TrainingConfig::rest,
      TrainingConfig::dataset_rest, TrainingConfig::optimizer, TrainingConfig::scheduler,
      TrainingConfig::train_data_set_list, TrainingConfig::valid_data_set_list, TrainingConfig::output_dir,
      TrainingConfig::join, TrainingConfig::backend, TrainingConfig::fit, TrainingConfig::amp,
      TrainingConfig::checkpoints, TrainingConfig::pretrained, TrainingConfig::freeze, TrainingConfig::data,
      TrainingConfig::tensorboard, TrainingConfig::wandb, TrainingConfig::profiler, TrainingConfig::no_forward_run;
};

// config/yaml.hpp
using etude::load_yaml, etude::apply_override, etude::to_yaml;

// core/autocast.hpp
using etude::Autocast;

// core/batch.hpp
using etude::to_device, etude::Loaded;
struct OfLoaded : etude::Loaded<Batch> {
  using Loaded::batch, Loaded::unreadable;
};

// core/dealing.hpp
using etude::per_rank, etude::strided;

// core/edit_distance.hpp
using etude::edit_distance;

// core/error.hpp
using etude::Error, etude::InputError, etude::message_of;

// core/fit_options.hpp
using etude::Better, etude::EarlyStopping, etude::RunningAverage, etude::GradNoise, etude::GraphOptions,
    etude::FitOptions;
static_assert(exist(Better::lower, Better::higher));
struct OfEarlyStopping : etude::EarlyStopping {
  using EarlyStopping::patience, EarlyStopping::metric, EarlyStopping::better, EarlyStopping::min_delta;
};
struct OfRunningAverage : etude::RunningAverage {
  using RunningAverage::ema_decay, RunningAverage::interval;
};
struct OfGradNoise : etude::GradNoise {
  using GradNoise::scale, GradNoise::interval, GradNoise::decay;
};
struct OfGraphOptions : etude::GraphOptions {
  using GraphOptions::max_graphs, GraphOptions::check_interval, GraphOptions::check_tolerance;
};
struct OfFitOptions : etude::FitOptions {
  using FitOptions::max_epoch, FitOptions::accum_grad, FitOptions::grad_clip, FitOptions::max_update,
      FitOptions::grad_clip_type, FitOptions::seed, FitOptions::validate_interval, FitOptions::log_interval,
      FitOptions::early_stopping, FitOptions::max_skipped_in_a_row, FitOptions::deterministic,
      FitOptions::reset_gpu_cache, FitOptions::gpu_cache_limit, FitOptions::running_average, FitOptions::graphs,
      FitOptions::grad_noise, FitOptions::max_unreadable;
};

// core/model.hpp
using etude::WithLoss, etude::with_loss, etude::Model;

// core/module_view.hpp
using etude::ModuleView;
struct OfModuleView : etude::ModuleView {
  using ModuleView::parameters, ModuleView::buffers, ModuleView::state_dict, ModuleView::module_types,
      ModuleView::address, ModuleView::to, ModuleView::train, ModuleView::modes, ModuleView::set_modes;
};

// core/optimizer.hpp
using etude::Objective, etude::OptimizerStep, etude::Optimizer, etude::AnyOptimizer;
struct OfObjective : etude::Objective {
  using Objective::loss, Objective::grads;
};
struct OfOptimizerStep : etude::OptimizerStep {
  using OptimizerStep::grads, OptimizerStep::rates, OptimizerStep::grad_scale, OptimizerStep::skip,
      OptimizerStep::momenta, OptimizerStep::closure, OptimizerStep::momentum_or;
};
struct OfAnyOptimizer : etude::AnyOptimizer {
  using AnyOptimizer::bind, AnyOptimizer::base_rates, AnyOptimizer::step, AnyOptimizer::elementwise,
      AnyOptimizer::needs_closure, AnyOptimizer::accept_momentum, AnyOptimizer::save_state, AnyOptimizer::load_state;
};

// core/policy.hpp
using etude::ParallelCategory, etude::PrecisionCategory, etude::CheckpointCategory, etude::ParallelPolicy,
    etude::PrecisionPolicy, etude::SavingPolicy, etude::OneDevicePolicy;
struct OfOneDevicePolicy : etude::OneDevicePolicy {
  using OneDevicePolicy::category, OneDevicePolicy::world;
};

// core/random.hpp
using etude::Rng;
struct OfRng : etude::Rng {
  using Rng::bits, Rng::uniform, Rng::integer, Rng::shuffle, Rng::generator;
};

// core/report.hpp
using etude::Metrics, etude::Timing, etude::GpuMemory, etude::Span, etude::Report, etude::NoticeKind, etude::Notice,
    etude::Reject, etude::Status, etude::Summary, etude::to_string;
struct OfTiming : etude::Timing {
  using Timing::data, Timing::forward, Timing::backward, Timing::optimizer;
};
struct OfGpuMemory : etude::GpuMemory {
  using GpuMemory::allocated, GpuMemory::peak_allocated, GpuMemory::reserved, GpuMemory::peak_reserved;
};
static_assert(exist(Span::train, Span::epoch, Span::valid));
struct OfReport : etude::Report {
  using Report::span, Report::epoch, Report::updates, Report::skipped_updates, Report::metrics, Report::weight,
      Report::utterances, Report::frames, Report::seconds, Report::timing, Report::rates, Report::grad_norm,
      Report::loss_scale, Report::gpu_memory, Report::padded_frames;
};
static_assert(exist(NoticeKind::info, NoticeKind::warning, NoticeKind::skipped, NoticeKind::rejected));
struct OfNotice : etude::Notice {
  using Notice::kind, Notice::message, Notice::keys;
};
struct OfReject : etude::Reject {
  using Reject::key, Reject::reason;
};
static_assert(exist(Status::finished, Status::early_stopped, Status::preempted));
struct OfSummary : etude::Summary {
  using Summary::status, Summary::updates, Summary::skipped_updates, Summary::utterances, Summary::epochs,
      Summary::rejected_utterances, Summary::seconds, Summary::train, Summary::valid, Summary::dropped_utterances,
      Summary::unreadable_utterances;
};

// core/run.hpp
using etude::Progress, etude::Update, etude::Run;
struct OfProgress : etude::Progress {
  using Progress::epochs, Progress::batches, Progress::batches_in_epoch, Progress::updates, Progress::skipped_updates,
      Progress::utterances;
};
struct OfUpdate : etude::Update {
  using Update::applied, Update::loss, Update::grad_norm, Update::rate, Update::loss_scale;
};
struct OfRun : etude::Run {
  using Run::options, Run::world, Run::module, Run::resumed, Run::epoch, Run::progress, Run::running_loss, Run::rate,
      Run::updates, Run::last_update, Run::every, Run::validation, Run::summary, Run::request_stop, Run::request_save,
      Run::request_preemption, Run::tell;
};

// core/scheduler.hpp
using etude::Cadence, etude::Scheduler, etude::MetricScheduler, etude::AnyScheduler;
static_assert(exist(Cadence::update, Cadence::epoch, Cadence::metric));
struct OfAnyScheduler : etude::AnyScheduler {
  using AnyScheduler::cadence, AnyScheduler::rate, AnyScheduler::momentum, AnyScheduler::metric, AnyScheduler::observe,
      AnyScheduler::save_state, AnyScheduler::load_state;
};

// core/state.hpp
using etude::NamedTensors, etude::State, etude::Facts, etude::Stateful;
struct OfState : etude::State {
  using State::values, State::tensors;
};

// core/step_output.hpp
using etude::Number, etude::Ratio, etude::Stat, etude::StepOutput;
struct OfNumber : etude::Number {
  using Number::is_tensor, Number::tensor, Number::value;
};
struct OfRatio : etude::Ratio {
  using Ratio::numerator, Ratio::denominator;
};
struct OfStat : etude::Stat {
  using Stat::value, Stat::denominator;
};
struct OfStepOutput : etude::StepOutput {
  using StepOutput::loss, StepOutput::weight, StepOutput::stats, StepOutput::optim_idx;
};

// core/version.hpp
using etude::kVersion;

// core/world.hpp
using etude::JoinOptions, etude::World;
struct OfJoinOptions : etude::JoinOptions {
  using JoinOptions::device, JoinOptions::timeout_seconds;
};
struct OfWorld : etude::World {
  using World::from_env, World::device, World::rank, World::size;
};

// data/batch_stream.hpp
using etude::BatchStream;
struct OfBatchStream : etude::BatchStream<Batch> {
  using BatchStream::next_loaded, BatchStream::next;
};

// data/dry_run.hpp
using etude::DryRun, etude::dry_run;
struct OfDryRun : etude::DryRun {
  using DryRun::batches, DryRun::utterances, DryRun::frames, DryRun::padded_frames, DryRun::shapes, DryRun::rejects,
      DryRun::unreadable, DryRun::seconds, DryRun::hours, DryRun::padding;
};

// data/loader.hpp
using etude::LoaderOptions, etude::UnreadableUtterance, etude::Loader;
struct OfLoaderOptions : etude::LoaderOptions {
  using LoaderOptions::num_workers, LoaderOptions::prefetch_factor, LoaderOptions::pin_memory;
};
struct OfUnreadableUtterance : etude::UnreadableUtterance {
  using UnreadableUtterance::index, UnreadableUtterance::key;
};
struct OfLoader : etude::Loader<Batch> {
  using Loader::Make, Loader::set_seed, Loader::set_epoch, Loader::size, Loader::rejects, Loader::fingerprint,
      Loader::stream, Loader::begin, Loader::end;
};

// data/manifest.hpp
using etude::Utterance, etude::LengthLimits, etude::Manifest;
struct OfUtterance : etude::Utterance {
  using Utterance::key, Utterance::source, Utterance::target, Utterance::source_len, Utterance::target_len,
      Utterance::has_target, Utterance::file, Utterance::line, Utterance::start, Utterance::duration,
      Utterance::channel, Utterance::extra_text, Utterance::extras, Utterance::audio_path, Utterance::where;
};
struct OfLengthLimits : etude::LengthLimits {
  using LengthLimits::min_source_length, LengthLimits::max_source_length, LengthLimits::min_target_length,
      LengthLimits::max_target_length, LengthLimits::max_token_length;
};
struct OfManifest : etude::Manifest {
  using Manifest::utterances, Manifest::rejects, Manifest::size, Manifest::reject_if, Manifest::limit_lengths;
};

// data/manifest_builder.hpp
using etude::ManifestOptions;
struct OfManifestOptions : etude::ManifestOptions {
  using ManifestOptions::require_target, ManifestOptions::seconds_of, ManifestOptions::max_unreadable,
      ManifestOptions::require_files, ManifestOptions::slice, ManifestOptions::num_slices;
};

// data/padding.hpp
using etude::Padded, etude::pad;
struct OfPadded : etude::Padded {
  using Padded::values, Padded::lengths, Padded::sizes, Padded::to, Padded::pin_memory;
};

// data/read_manifest.hpp
using etude::read_manifest;

// data/resample.hpp
using etude::resample, etude::change_speed, etude::draw_speed;

// data/sampler.hpp
using etude::BatchType, etude::SamplerOptions, etude::EpochPlan, etude::Indices, etude::BatchSampler;
static_assert(exist(BatchType::example, BatchType::length, BatchType::token));
struct OfSamplerOptions : etude::SamplerOptions {
  using SamplerOptions::batch_type, SamplerOptions::batch_size, SamplerOptions::sort_size, SamplerOptions::shuffle,
      SamplerOptions::batch_size_sample_max, SamplerOptions::keep_oversized, SamplerOptions::num_shapes;
};
struct OfEpochPlan : etude::EpochPlan {
  using EpochPlan::batches, EpochPlan::utterances, EpochPlan::shapes, EpochPlan::frames, EpochPlan::padded_frames,
      EpochPlan::padding;
};
struct OfBatchSampler : etude::BatchSampler {
  using BatchSampler::batches, BatchSampler::padded_length, BatchSampler::plan, BatchSampler::rejects,
      BatchSampler::fingerprint;
};

// data/sliced_loader.hpp
using etude::SlicedLoader;
struct OfSlicedLoader : etude::SlicedLoader<Batch> {
  using SlicedLoader::Open, SlicedLoader::set_seed, SlicedLoader::set_epoch, SlicedLoader::rejects,
      SlicedLoader::fingerprint, SlicedLoader::size_if_known, SlicedLoader::stream, SlicedLoader::begin,
      SlicedLoader::end;
};

// data/speech_batch.hpp
using etude::SpeechBatch;
struct OfSpeechBatch : etude::SpeechBatch {
  using SpeechBatch::keys, SpeechBatch::speech, SpeechBatch::text, SpeechBatch::size, SpeechBatch::frames,
      SpeechBatch::padded_frames, SpeechBatch::shapes, SpeechBatch::to, SpeechBatch::pin_memory;
};

// formats/audio_header.hpp
using etude::audio_seconds;

// formats/files.hpp
using etude::save_text;

// formats/pt_writer.hpp
using etude::save_pt;

// formats/safetensors.hpp
using etude::save_safetensors;

// formats/text_file.hpp
using etude::read_lines;

// formats/weights_file.hpp
using etude::WeightsFile;
struct OfWeightsFile : etude::WeightsFile {
  using WeightsFile::shapes, WeightsFile::read;
};

// optim/adam.hpp
using etude::AdamOptions, etude::AdamWOptions, etude::Adam, etude::AdamW;
struct OfAdamOptions : etude::AdamOptions {
  using AdamOptions::lr, AdamOptions::betas, AdamOptions::eps, AdamOptions::weight_decay, AdamOptions::amsgrad,
      AdamOptions::groups;
};
struct OfAdamWOptions : etude::AdamWOptions {
  using AdamWOptions::lr, AdamWOptions::betas, AdamWOptions::eps, AdamWOptions::weight_decay, AdamWOptions::amsgrad,
      AdamWOptions::groups;
};

// optim/adaptive.hpp
using etude::AdadeltaOptions, etude::Adadelta, etude::AdagradOptions, etude::Adagrad, etude::AdamaxOptions,
    etude::Adamax, etude::FairseqAdamOptions, etude::FairseqAdam, etude::RmspropOptions, etude::Rmsprop;
struct OfAdadeltaOptions : etude::AdadeltaOptions {
  using AdadeltaOptions::lr, AdadeltaOptions::rho, AdadeltaOptions::eps, AdadeltaOptions::weight_decay,
      AdadeltaOptions::groups;
};
struct OfAdadelta : etude::Adadelta {
  using Adadelta::step;
};
struct OfAdagradOptions : etude::AdagradOptions {
  using AdagradOptions::lr, AdagradOptions::lr_decay, AdagradOptions::weight_decay,
      AdagradOptions::initial_accumulator_value, AdagradOptions::eps, AdagradOptions::groups;
};
struct OfAdagrad : etude::Adagrad {
  using Adagrad::step;
};
struct OfAdamaxOptions : etude::AdamaxOptions {
  using AdamaxOptions::lr, AdamaxOptions::betas, AdamaxOptions::eps, AdamaxOptions::weight_decay, AdamaxOptions::groups;
};
struct OfAdamax : etude::Adamax {
  using Adamax::accept_momentum, Adamax::step;
};
struct OfFairseqAdamOptions : etude::FairseqAdamOptions {
  using FairseqAdamOptions::lr, FairseqAdamOptions::adam_betas, FairseqAdamOptions::adam_eps,
      FairseqAdamOptions::weight_decay, FairseqAdamOptions::amsgrad, FairseqAdamOptions::groups;
};
struct OfFairseqAdam : etude::FairseqAdam {
  using FairseqAdam::accept_momentum, FairseqAdam::step;
};
struct OfRmspropOptions : etude::RmspropOptions {
  using RmspropOptions::lr, RmspropOptions::alpha, RmspropOptions::eps, RmspropOptions::weight_decay,
      RmspropOptions::momentum, RmspropOptions::centered, RmspropOptions::groups;
};
struct OfRmsprop : etude::Rmsprop {
  using Rmsprop::accept_momentum, Rmsprop::step;
};

// optim/asgd.hpp
using etude::AsgdOptions, etude::Asgd;
struct OfAsgdOptions : etude::AsgdOptions {
  using AsgdOptions::lr, AsgdOptions::lambd, AsgdOptions::alpha, AsgdOptions::t0, AsgdOptions::weight_decay,
      AsgdOptions::groups;
};
struct OfAsgd : etude::Asgd {
  using Asgd::step;
};

// optim/cyclic_lr.hpp
using etude::CosineRestartsLrOptions, etude::CosineRestartsLr, etude::CycleMode, etude::CyclicLrOptions,
    etude::CyclicLr, etude::OneCycleLrOptions, etude::OneCycleLr;
struct OfCosineRestartsLrOptions : etude::CosineRestartsLrOptions {
  using CosineRestartsLrOptions::t_0, CosineRestartsLrOptions::t_mult, CosineRestartsLrOptions::eta_min,
      CosineRestartsLrOptions::cadence;
};
struct OfCosineRestartsLr : etude::CosineRestartsLr {
  using CosineRestartsLr::cadence, CosineRestartsLr::rate;
};
static_assert(exist(CycleMode::triangular, CycleMode::triangular2, CycleMode::exp_range));
struct OfCyclicLrOptions : etude::CyclicLrOptions {
  using CyclicLrOptions::base_lr, CyclicLrOptions::max_lr, CyclicLrOptions::step_size_up,
      CyclicLrOptions::step_size_down, CyclicLrOptions::mode, CyclicLrOptions::gamma, CyclicLrOptions::cycle_momentum,
      CyclicLrOptions::base_momentum, CyclicLrOptions::max_momentum;
};
struct OfCyclicLr : etude::CyclicLr {
  using CyclicLr::cadence, CyclicLr::rate, CyclicLr::momentum;
};
struct OfOneCycleLrOptions : etude::OneCycleLrOptions {
  using OneCycleLrOptions::max_lr, OneCycleLrOptions::total_steps, OneCycleLrOptions::pct_start,
      OneCycleLrOptions::cosine, OneCycleLrOptions::cycle_momentum, OneCycleLrOptions::base_momentum,
      OneCycleLrOptions::max_momentum, OneCycleLrOptions::div_factor, OneCycleLrOptions::final_div_factor,
      OneCycleLrOptions::three_phase;
};
struct OfOneCycleLr : etude::OneCycleLr {
  using OneCycleLr::cadence, OneCycleLr::rate, OneCycleLr::momentum;
};

// optim/decay_lr.hpp
using etude::LambdaLr, etude::StepLrOptions, etude::StepLr, etude::MultiStepLrOptions, etude::MultiStepLr,
    etude::ExponentialLrOptions, etude::ExponentialLr, etude::CosineLrOptions, etude::CosineLr, etude::PlateauLrOptions,
    etude::PlateauLr;
struct OfLambdaLr : etude::LambdaLr {
  using LambdaLr::cadence, LambdaLr::rate;
};
struct OfStepLrOptions : etude::StepLrOptions {
  using StepLrOptions::step_size, StepLrOptions::gamma, StepLrOptions::cadence;
};
struct OfMultiStepLrOptions : etude::MultiStepLrOptions {
  using MultiStepLrOptions::milestones, MultiStepLrOptions::gamma, MultiStepLrOptions::cadence;
};
struct OfExponentialLrOptions : etude::ExponentialLrOptions {
  using ExponentialLrOptions::gamma, ExponentialLrOptions::cadence;
};
struct OfCosineLrOptions : etude::CosineLrOptions {
  using CosineLrOptions::t_max, CosineLrOptions::eta_min, CosineLrOptions::cadence;
};
struct OfCosineLr : etude::CosineLr {
  using CosineLr::cadence, CosineLr::rate;
};
struct OfPlateauLrOptions : etude::PlateauLrOptions {
  using PlateauLrOptions::metric, PlateauLrOptions::better, PlateauLrOptions::factor, PlateauLrOptions::patience,
      PlateauLrOptions::threshold, PlateauLrOptions::relative, PlateauLrOptions::cooldown, PlateauLrOptions::min_lr,
      PlateauLrOptions::eps;
};
struct OfPlateauLr : etude::PlateauLr {
  using PlateauLr::cadence, PlateauLr::metric, PlateauLr::rate, PlateauLr::observe, PlateauLr::save_state,
      PlateauLr::load_state;
};

// optim/deepspeed_lr.hpp
using etude::LrDecay, etude::DeepSpeedLrOptions, etude::DeepSpeedLr;
static_assert(exist(LrDecay::none, LrDecay::linear, LrDecay::cosine));
struct OfDeepSpeedLrOptions : etude::DeepSpeedLrOptions {
  using DeepSpeedLrOptions::decay, DeepSpeedLrOptions::warmup_num_steps, DeepSpeedLrOptions::total_num_steps,
      DeepSpeedLrOptions::log_warmup, DeepSpeedLrOptions::warmup_min_lr, DeepSpeedLrOptions::warmup_max_lr,
      DeepSpeedLrOptions::warmup_min_ratio, DeepSpeedLrOptions::cos_min_ratio;
};
struct OfDeepSpeedLr : etude::DeepSpeedLr {
  using DeepSpeedLr::cadence, DeepSpeedLr::rate;
};

// optim/groups.hpp
using etude::ParamGroup;
struct OfParamGroup : etude::ParamGroup {
  using ParamGroup::match, ParamGroup::lr, ParamGroup::weight_decay;
};

// optim/rprop.hpp
using etude::RpropOptions, etude::Rprop;
struct OfRpropOptions : etude::RpropOptions {
  using RpropOptions::lr, RpropOptions::etas, RpropOptions::step_sizes, RpropOptions::groups;
};
struct OfRprop : etude::Rprop {
  using Rprop::step;
};

// optim/several.hpp
using etude::OptimizerFor, etude::Optimizers, etude::Schedulers;
struct OfOptimizerFor : etude::OptimizerFor {
  using OptimizerFor::match, OptimizerFor::optimizer;
};
struct OfOptimizers : etude::Optimizers {
  using Optimizers::bind, Optimizers::base_rates, Optimizers::step, Optimizers::elementwise, Optimizers::save_state,
      Optimizers::load_state;
};
struct OfSchedulers : etude::Schedulers {
  using Schedulers::cadence, Schedulers::rate, Schedulers::save_state, Schedulers::load_state;
};

// optim/sgd.hpp
using etude::SgdOptions, etude::Sgd;
struct OfSgdOptions : etude::SgdOptions {
  using SgdOptions::lr, SgdOptions::momentum, SgdOptions::dampening, SgdOptions::weight_decay, SgdOptions::nesterov,
      SgdOptions::groups;
};
struct OfSgd : etude::Sgd {
  using Sgd::accept_momentum, Sgd::step;
};

// optim/stock.hpp
using etude::StockOptimizer, etude::stock;
struct OfStockOptimizer : etude::StockOptimizer {
  using StockOptimizer::bind, StockOptimizer::base_rates, StockOptimizer::step, StockOptimizer::elementwise,
      StockOptimizer::needs_closure, StockOptimizer::save_state, StockOptimizer::load_state;
};

// optim/warmup_lr.hpp
using etude::ConstantLr, etude::WarmupLrOptions, etude::WarmupLr, etude::LinearLrOptions, etude::LinearLr,
    etude::NoamLrOptions, etude::NoamLr, etude::TriStageLrOptions, etude::TriStageLr;
struct OfConstantLr : etude::ConstantLr {
  using ConstantLr::cadence, ConstantLr::rate;
};
struct OfWarmupLrOptions : etude::WarmupLrOptions {
  using WarmupLrOptions::warmup_steps;
};
struct OfWarmupLr : etude::WarmupLr {
  using WarmupLr::cadence, WarmupLr::rate;
};
struct OfLinearLrOptions : etude::LinearLrOptions {
  using LinearLrOptions::warmup_steps, LinearLrOptions::total_steps, LinearLrOptions::min_lr_ratio;
};
struct OfLinearLr : etude::LinearLr {
  using LinearLr::cadence, LinearLr::rate;
};
struct OfNoamLrOptions : etude::NoamLrOptions {
  using NoamLrOptions::model_size, NoamLrOptions::warmup_steps;
};
struct OfNoamLr : etude::NoamLr {
  using NoamLr::cadence, NoamLr::rate;
};
struct OfTriStageLrOptions : etude::TriStageLrOptions {
  using TriStageLrOptions::max_update, TriStageLrOptions::phase_ratio, TriStageLrOptions::init_lr_scale,
      TriStageLrOptions::final_lr_scale;
};
struct OfTriStageLr : etude::TriStageLr {
  using TriStageLr::cadence, TriStageLr::rate;
};

// parallel/ddp_policy.hpp
using etude::DdpOptions, etude::DdpPolicy;
struct OfDdpOptions : etude::DdpOptions {
  using DdpOptions::bucket_mb, DdpOptions::reduce_dtype, DdpOptions::uneven, DdpOptions::share_buffers_each_update,
      DdpOptions::working_dtype;
};

// parallel/deepspeed_policy.hpp
using etude::DeepSpeedOptions, etude::DeepSpeedLikePolicy;
struct OfDeepSpeedOptions : etude::DeepSpeedOptions {
  using DeepSpeedOptions::stage, DeepSpeedOptions::offload_optimizer, DeepSpeedOptions::offload_weights,
      DeepSpeedOptions::overlap, DeepSpeedOptions::units, DeepSpeedOptions::persistent_below,
      DeepSpeedOptions::prefetch, DeepSpeedOptions::bucket_mb, DeepSpeedOptions::reduce_dtype, DeepSpeedOptions::uneven,
      DeepSpeedOptions::share_buffers_each_update, DeepSpeedOptions::working_dtype;
};

// parallel/estimate.hpp
using etude::MemoryEstimate;
struct OfMemoryEstimate : etude::MemoryEstimate {
  using MemoryEstimate::weights, MemoryEstimate::gradients, MemoryEstimate::optimizer, MemoryEstimate::transient,
      MemoryEstimate::host, MemoryEstimate::steady;
};

// parallel/fsdp_policy.hpp
using etude::FsdpStrategy, etude::FsdpOptions, etude::FsdpPolicy;
static_assert(exist(FsdpStrategy::full_shard, FsdpStrategy::shard_grad_op, FsdpStrategy::hybrid_shard));
struct OfFsdpOptions : etude::FsdpOptions {
  using FsdpOptions::strategy, FsdpOptions::group_size, FsdpOptions::units, FsdpOptions::prefetch, FsdpOptions::offload,
      FsdpOptions::bucket_mb, FsdpOptions::reduce_dtype, FsdpOptions::uneven, FsdpOptions::share_buffers_each_update,
      FsdpOptions::working_dtype;
};

// parallel/join.hpp
using etude::adopt_group;

// parallel/launch.hpp
using etude::LaunchOptions, etude::LaunchResult, etude::is_launched, etude::launch, etude::own_command;
struct OfLaunchOptions : etude::LaunchOptions {
  using LaunchOptions::nproc, LaunchOptions::command, LaunchOptions::grace_seconds;
};
struct OfLaunchResult : etude::LaunchResult {
  using LaunchResult::status, LaunchResult::failure;
};

// parallel/rank_policy.hpp
using etude::AnyParallelPolicy;
struct OfAnyParallelPolicy : etude::AnyParallelPolicy {
  using AnyParallelPolicy::category, AnyParallelPolicy::world, AnyParallelPolicy::estimate_memory,
      AnyParallelPolicy::on_fit_begin;
};

// parallel/sharding.hpp
using etude::Uneven, etude::UnitOptions;
static_assert(exist(Uneven::train_on_all, Uneven::stop_with_shortest));
struct OfUnitOptions : etude::UnitOptions {
  using UnitOptions::names, UnitOptions::types, UnitOptions::max_parameters;
};

// report/console_reporter.hpp
using etude::ConsoleOptions, etude::ConsoleReporter;
struct OfConsoleOptions : etude::ConsoleOptions {
  using ConsoleOptions::stream, ConsoleOptions::progress_bar;
};
struct OfConsoleReporter : etude::ConsoleReporter {
  using ConsoleReporter::on_fit_begin, ConsoleReporter::on_update_end, ConsoleReporter::on_report,
      ConsoleReporter::on_notice, ConsoleReporter::on_fit_end;
};

// report/json_reporter.hpp
using etude::JsonOptions, etude::JsonReporter;
struct OfJsonOptions : etude::JsonOptions {
  using JsonOptions::dir;
};
struct OfJsonReporter : etude::JsonReporter {
  using JsonReporter::state_name, JsonReporter::on_fit_begin, JsonReporter::on_report, JsonReporter::on_notice,
      JsonReporter::on_fit_end, JsonReporter::save_state, JsonReporter::load_state;
};

// report/model_summary.hpp
using etude::ModelSummary, etude::summarize;
struct OfModelSummary : etude::ModelSummary {
  using ModelSummary::parameters, ModelSummary::trainable, ModelSummary::bytes;
};

// report/profiler.hpp
using etude::ProfilerOptions, etude::Profiler;
struct OfProfilerOptions : etude::ProfilerOptions {
  using ProfilerOptions::path, ProfilerOptions::first_update, ProfilerOptions::updates, ProfilerOptions::record_shapes;
};
struct OfProfiler : etude::Profiler {
  using Profiler::on_fit_begin, Profiler::on_update_begin, Profiler::on_fit_end, Profiler::on_fit_failure;
};

// report/tensorboard_reporter.hpp
using etude::TensorBoardOptions, etude::TensorBoardReporter;
struct OfTensorBoardOptions : etude::TensorBoardOptions {
  using TensorBoardOptions::dir, TensorBoardOptions::enabled;
};
struct OfTensorBoardReporter : etude::TensorBoardReporter {
  using TensorBoardReporter::state_name, TensorBoardReporter::on_fit_begin, TensorBoardReporter::on_report,
      TensorBoardReporter::save_state, TensorBoardReporter::load_state;
};

// report/wandb_reporter.hpp
using etude::WandbOptions, etude::WandbReporter;
struct OfWandbOptions : etude::WandbOptions {
  using WandbOptions::dir, WandbOptions::follower, WandbOptions::python, WandbOptions::project, WandbOptions::team,
      WandbOptions::name, WandbOptions::token, WandbOptions::wait_seconds, WandbOptions::enabled;
};
struct OfWandbReporter : etude::WandbReporter {
  using WandbReporter::state_name, WandbReporter::on_fit_begin, WandbReporter::on_update_end, WandbReporter::on_fit_end,
      WandbReporter::on_fit_failure, WandbReporter::save_state, WandbReporter::load_state;
};

// segment/graphed.hpp
using etude::graphed;

// segment/recompute.hpp
using etude::recompute;

// trainer.hpp
using etude::Trainer;
struct OfTrainer : etude::Trainer<std::shared_ptr<torch::nn::Module>, etude::Sgd, etude::ConstantLr> {
  using Trainer::fit, Trainer::validate, Trainer::model, Trainer::optimizer, Trainer::scheduler, Trainer::policy;
};

}  // namespace released
// NOLINTEND(misc-unused-using-decls)
