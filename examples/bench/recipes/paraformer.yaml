# The layers and the losses of FunASR's Paraformer-large, with 12 + 4 blocks in place of its 50 + 16.
model: Paraformer
model_conf:
  ctc_weight: 0.0
  lsm_weight: 0.1
  length_normalized_loss: true
  predictor_weight: 1.0
  predictor_bias: 1
  sampling_ratio: 0.75

encoder: SANMEncoder
encoder_conf:
  num_blocks: 12
  output_size: 512
  attention_heads: 4
  linear_units: 2048
  input_layer: pe
  selfattention_layer_type: sanm
  kernel_size: 11
  dropout_rate: 0.1
  positional_dropout_rate: 0.1
  attention_dropout_rate: 0.1

decoder: ParaformerSANMDecoder
decoder_conf:
  num_blocks: 4
  att_layer_num: 4
  attention_heads: 4
  linear_units: 2048
  kernel_size: 11
  sanm_shfit: 0
  dropout_rate: 0.1
  positional_dropout_rate: 0.1
  self_attention_dropout_rate: 0.1
  src_attention_dropout_rate: 0.1

predictor: CifPredictorV2
predictor_conf: {idim: 512, threshold: 1.0, l_order: 1, r_order: 1, tail_threshold: 0.45}

frontend: WavFrontend
frontend_conf: {n_mels: 80, lfr_m: 7, lfr_n: 6}
tokenizer: CharTokenizer
seed: 0
