# The model of FunASR's Conformer recipe for AISHELL-1. The batches are ready-made, so there is no SpecAugment.
model: Conformer
model_conf: {ctc_weight: 0.3, lsm_weight: 0.1, length_normalized_loss: false}
ctc_conf: {dropout_rate: 0.0, ignore_nan_grad: true}

encoder: ConformerEncoder
encoder_conf:
  num_blocks: 12
  output_size: 256
  attention_heads: 4
  linear_units: 2048
  input_layer: conv2d
  pos_enc_layer_type: rel_pos
  selfattention_layer_type: rel_selfattn
  activation_type: swish
  macaron_style: true
  use_cnn_module: true
  cnn_module_kernel: 15
  dropout_rate: 0.1
  positional_dropout_rate: 0.1
  attention_dropout_rate: 0.0

decoder: TransformerDecoder
decoder_conf:
  num_blocks: 6
  attention_heads: 4
  linear_units: 2048
  dropout_rate: 0.1
  positional_dropout_rate: 0.1
  self_attention_dropout_rate: 0.0
  src_attention_dropout_rate: 0.0

frontend: WavFrontend
frontend_conf: {n_mels: 80, lfr_m: 1, lfr_n: 1}
tokenizer: CharTokenizer
seed: 0
