# A short fine-tuning of whisper-tiny's LoRA adapter on AN4, sized for one CPU core.
train_data_set_list: data/train.jsonl
seed: 0
ncpu: 1

dataset_conf:
  batch_size: 2
  num_workers: 0

optim: adamw
optim_conf:
  lr: 0.003
scheduler: custom_lambdalr
scheduler_conf:
  warmup_steps: 6
  total_steps: 60

train_conf:
  max_update: 50
  grad_clip: 1
  log_interval: 10
