# A small Conformer-CTC for AN4, sized for a few minutes on two CPU cores. The paths are where the demo puts things.
train_data_set_list: build/release/demo/data/train.jsonl
valid_data_set_list: build/release/demo/data/dev.jsonl
output_dir: exp/an4
seed: 0
ncpu: 1  # its operators are too small to gain from a second thread, so that core loads the data

frontend_conf:
  fs: 16000
  n_mels: 80
  subtract_mean: true

specaug_conf:
  time_stretch: 0.15
  mel_scale: 0.1
  offset: 0.2
  num_freq_mask: 2
  max_freq_mask: 6
  num_time_mask: 2
  max_time_mask: 10

encoder_conf:
  output_size: 64
  attention_heads: 4
  linear_units: 256
  num_blocks: 4
  cnn_module_kernel: 31
  subsampling_channels: 16
  dropout_rate: 0.0
  macaron_style: false
  positional_encoding: false
  distance_penalty: 0.5
  branch_gain: 0.25  # at 1, some seeds take half the run to find CTC's alignment

model_conf:
  interctc_weight: 0.3

dataset_conf:
  batch_type: length
  batch_size: 1500
  sort_size: 200
  pad_multiple: 8
  num_workers: 1

optim: adamw
optim_conf:
  lr: 0.005
  betas: [0.9, 0.98]
  weight_decay: 0.05

scheduler: custom_lambdalr
scheduler_conf:
  warmup_steps: 1000
  total_steps: 7400
  min_lr_ratio: 0.02

train_conf:
  max_epoch: 44
  grad_clip: 5
  log_interval: 100
  validate_interval: 0
  keep_nbest_models: 5
  avg_keep_nbest_models_type: cer
