# Direct preference optimization, with LoRA.
model:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  use_peft: true
  lora_target_modules: all-linear
data:
  stage: dpo
  datasets:
    - path: recipes/data/preferences.jsonl
      eval_size: 2
  max_length: 256
training:
  output_dir: out/dpo
  num_train_epochs: 1
  per_device_train_batch_size: 2
  learning_rate: 5e-5
