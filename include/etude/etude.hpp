// All of etude but config/yaml.hpp, which needs yaml-cpp.
#pragma once

#include "etude/core/version.hpp"
// The version checks come first, so that their message is the first error.
#include <torch/torch.h>

#include "etude/amp/amp_policy.hpp"
#include "etude/checkpoint/checkpoint_policy.hpp"
#include "etude/checkpoint/freeze.hpp"
#include "etude/checkpoint/inspect.hpp"
#include "etude/checkpoint/pretrained.hpp"
#include "etude/config/training_config.hpp"
#include "etude/data/dry_run.hpp"
#include "etude/data/read_manifest.hpp"
#include "etude/data/resample.hpp"
#include "etude/data/sliced_loader.hpp"
#include "etude/data/speech_batch.hpp"
#include "etude/formats/pt_writer.hpp"
#include "etude/optim/adam.hpp"
#include "etude/optim/sgd.hpp"
#include "etude/optim/stock.hpp"
#include "etude/optim/warmup_lr.hpp"
#include "etude/parallel/ddp_policy.hpp"
#include "etude/parallel/deepspeed_policy.hpp"
#include "etude/parallel/fsdp_policy.hpp"
#include "etude/parallel/launch.hpp"
#include "etude/report/console_reporter.hpp"
#include "etude/report/json_reporter.hpp"
#include "etude/report/model_summary.hpp"
#include "etude/report/profiler.hpp"
#include "etude/segment/graphed.hpp"
#include "etude/segment/recompute.hpp"
#include "etude/trainer.hpp"
