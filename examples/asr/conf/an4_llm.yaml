# A speech LLM on AN4, sized for two CPU cores: whisper-tiny's frozen encoder, a projector, and SmolLM2 under LoRA.
model: LLMASR
model_conf: {}

audio_encoder: openai/whisper-tiny
audio_encoder_conf: {hub: hf, freeze: true}
audio_adaptor: Linear
audio_adaptor_conf: {downsample_rate: 5, ffn_dim: 1024}
llm_conf:
  init_param_path: HuggingFaceTB/SmolLM2-135M-Instruct
  freeze: true
  use_lora: true
  lora_conf: {r: 16, lora_alpha: 32, lora_dropout: 0.0, target_modules: [q_proj, v_proj]}

frontend: WhisperFrontend
frontend_conf: {n_mels: 80, do_pad_trim: false}  # AN4's recordings would be nine tenths padding
tokenizer: HuggingfaceTokenizer
tokenizer_conf:
  init_param_path: ${llm_conf.init_param_path}
max_new_tokens: 24

train_data_set_list: data/train.jsonl
valid_data_set_list: data/dev.jsonl
dataset: AudioLLMQwenAudioDataset
dataset_conf:
  prompt: "Transcript:\n"
  batch_size: 8
  sort_size: 256
  num_workers: 0

seed: 0
optim: adamw
optim_conf: {lr: 0.001, weight_decay: 0.0}
scheduler: custom_lambdalr
scheduler_conf: {warmup_steps: 20, total_steps: 318}
train_conf:
  max_epoch: 3
  grad_clip: 1
  log_interval: 20
  keep_nbest_models: 1
  avg_nbest_model: 0
  avg_keep_nbest_models_type: wer
