# Continued pretraining that starts on mostly general text, and ends on mostly the app's manual.
model: HuggingFaceTB/SmolLM2-135M
data:
  stage: pt
  datasets:
    - recipes/data/general.txt
    - recipes/data/manual.jsonl
  mix_by: tokens
  phases:
    - {size: 640, weights: {general: 3, manual: 1}}
    - {size: 512, weights: {general: 1, manual: 7}}
  track: true
  eval_size: 2
  max_length: 64
training:
  output_dir: out/staged_mix
  num_train_epochs: 1
  per_device_train_batch_size: 2
  learning_rate: 1e-4
  logging_steps: 2
  eval_on_start: true
  save_strategy: "no"
