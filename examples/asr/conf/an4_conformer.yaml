# A small hybrid Conformer over AN4's words, for FunASR's trainer and for etude-asr alike. scripts/an4/funasr_models.py
# writes the files under data/, and runs both.
model: Conformer
model_conf:
  ctc_weight: 0.5
  lsm_weight: 0.1
  length_normalized_loss: false

encoder: ConformerEncoder
encoder_conf:
  output_size: 96
  attention_heads: 4
  linear_units: 192
  num_blocks: 3
  dropout_rate: 0.1
  positional_dropout_rate: 0.0
  attention_dropout_rate: 0.0
  input_layer: linear
  pos_enc_layer_type: abs_pos
  selfattention_layer_type: selfattn
  macaron_style: false
  use_cnn_module: true
  cnn_module_kernel: 9

decoder: TransformerDecoder
decoder_conf:
  attention_heads: 4
  linear_units: 32
  num_blocks: 2
  dropout_rate: 0.1
  positional_dropout_rate: 0.3

ctc_conf:
  ignore_nan_grad: false

frontend: WavFrontend
frontend_conf:
  fs: 16000
  window: hamming
  n_mels: 40
  frame_length: 25
  frame_shift: 10
  lfr_m: 11
  lfr_n: 10
  dither: 0.0
  cmvn_file: data/am.mvn

specaug: SpecAugLFR
specaug_conf:
  apply_time_warp: false
  apply_freq_mask: true
  freq_mask_width_range: [0, 5]
  lfr_rate: 11
  num_freq_mask: 2
  apply_time_mask: true
  time_mask_width_range: [0, 1]
  num_time_mask: 2

tokenizer: CharTokenizer
tokenizer_conf:
  token_list: data/tokens.json
  seg_dict: data/seg_dict
  unk_symbol: <unk>
  split_with_space: true

train_data_set_list: data/train.jsonl
valid_data_set_list: data/dev.jsonl
dataset: AudioDataset
dataset_conf:
  index_ds: IndexDSJsonl
  batch_sampler: BatchSampler
  batch_type: length
  batch_size: 3600
  sort_size: 128
  shuffle: true
  num_workers: 0

optim: adamw
optim_conf:
  lr: 0.004
  betas: [0.9, 0.98]
  weight_decay: 0.3
scheduler: warmuplr
scheduler_conf:
  warmup_steps: 200

seed: 0
ncpu: 1
train_conf:
  max_epoch: 55
  grad_clip: 5
  log_interval: 200
  keep_nbest_models: 5
  avg_nbest_model: 5
