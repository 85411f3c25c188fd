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
  time_stretch: 0.2
  mel_scale: 0.06
  offset: 0.2
  num_freq_mask: 2
  max_freq_mask: 24
  num_time_mask: 2
  max_time_mask: 20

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
  interctc_weight: 0.4
  blank_bias: 4  # at 0, some seeds spend half the run with the space in the blank's part

dataset_conf:
  batch_type: length
  batch_size: 3000
  sort_size: 200
  pad_multiple: 32  # fewer shapes, for which LibTorch makes fewer convolution plans
  num_workers: 1

optim: muon
optim_conf:
  lr: 0.012
  weight_decay: 0.1
  adjust_lr_fn: match_rms_adamw
  ns_dtype: float32
  exclude: [head]
  adamw:
    lr: 0.005
    betas: [0.9, 0.98]
    weight_decay: 0.05

scheduler: custom_lambdalr
scheduler_conf:
  warmup_steps: 200
  total_steps: 3280
  min_lr_ratio: 0.02

train_conf:
  max_epoch: 38
  grad_clip: 5
  log_interval: 100
  validate_interval: 0
  keep_nbest_models: 5
  avg_keep_nbest_models_type: cer
