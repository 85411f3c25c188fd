# A small SenseVoice, for a short run on AN4. scripts/an4/funasr_models.py writes the files under data/.
model: SenseVoiceSmall
model_conf:
  length_normalized_loss: true
  sos: 1
  eos: 2
  ignore_id: -1

encoder: SenseVoiceEncoderSmall
encoder_conf:
  output_size: 64
  attention_heads: 4
  linear_units: 256
  num_blocks: 3
  tp_blocks: 1
  dropout_rate: 0.0
  positional_dropout_rate: 0.0
  attention_dropout_rate: 0.0
  input_layer: pe
  pos_enc_class: SinusoidalPositionEncoder
  normalize_before: true
  kernel_size: 11
  sanm_shfit: 0
  selfattention_layer_type: sanm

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

tokenizer: SentencepiecesTokenizer
tokenizer_conf:
  bpemodel: data/bpe.model
  unk_symbol: <unk>
  split_with_space: true

train_data_set_list: data/train.jsonl
valid_data_set_list: data/dev.jsonl
dataset: SenseVoiceCTCDataset
dataset_conf:
  index_ds: IndexDSJsonl
  batch_sampler: BatchSampler
  batch_type: length
  batch_size: 1200
  sort_size: 128
  shuffle: true
  num_workers: 0

optim: adamw
optim_conf:
  lr: 0.005
  weight_decay: 0.05
scheduler: warmuplr
scheduler_conf:
  warmup_steps: 100

seed: 0
ncpu: 1
train_conf:
  max_epoch: 5
  grad_clip: 5
  log_interval: 200
  keep_nbest_models: 1
  avg_nbest_model: 1
