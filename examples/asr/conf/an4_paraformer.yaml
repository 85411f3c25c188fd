# A small Paraformer over AN4's words, for FunASR's trainer and for etude-asr alike. scripts/an4/funasr_models.py writes
# the files under data/, and runs both.
model: Paraformer
model_conf:
  ctc_weight: 0.3
  lsm_weight: 0.1
  length_normalized_loss: true
  predictor_weight: 1.0
  predictor_bias: 1
  sampling_ratio: 0.4

encoder: SANMEncoder
encoder_conf:
  output_size: 96
  attention_heads: 4
  linear_units: 256
  num_blocks: 3
  dropout_rate: 0.0
  positional_dropout_rate: 0.0
  attention_dropout_rate: 0.0
  input_layer: pe
  pos_enc_class: SinusoidalPositionEncoder
  normalize_before: true
  kernel_size: 11
  sanm_shfit: 0
  selfattention_layer_type: sanm

decoder: ParaformerSANMDecoder
decoder_conf:
  attention_heads: 4
  linear_units: 256
  num_blocks: 1
  att_layer_num: 1
  dropout_rate: 0.0
  positional_dropout_rate: 0.0
  self_attention_dropout_rate: 0.0
  src_attention_dropout_rate: 0.0
  kernel_size: 5
  sanm_shfit: 0

predictor: CifPredictorV2
predictor_conf:
  idim: 96
  threshold: 1.0
  l_order: 1
  r_order: 1
  tail_threshold: 0.45
  dropout: 0.0

ctc_conf:
  ignore_nan_grad: false

frontend: WavFrontend
frontend_conf:
  fs: 16000
  window: hamming
  n_mels: 40
  frame_length: 25
  frame_shift: 10
  lfr_m: 7
  lfr_n: 6
  dither: 0.0
  cmvn_file: data/am.mvn

specaug: SpecAugLFR
specaug_conf:
  apply_time_warp: false
  apply_freq_mask: true
  freq_mask_width_range: [0, 5]
  lfr_rate: 6
  num_freq_mask: 2
  apply_time_mask: true
  time_mask_width_range: [0, 2]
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
  batch_size: 2400
  sort_size: 128
  shuffle: true
  num_workers: 0

optim: adamw
optim_conf:
  lr: 0.005
  betas: [0.9, 0.98]
  weight_decay: 0.05
scheduler: warmuplr
scheduler_conf:
  warmup_steps: 200

seed: 0
ncpu: 1
train_conf:
  max_epoch: 20
  grad_clip: 5
  log_interval: 200
  keep_nbest_models: 5
  avg_nbest_model: 5
