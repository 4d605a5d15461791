# Supervised fine-tuning on conversations. For LoRA, add model.use_peft=true.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  stage: sft
  datasets:
    - path: recipes/data/support.jsonl
      eval_size: 4
  max_length: 256
  packing: true
training:
  output_dir: out/sft
  num_train_epochs: 2
  per_device_train_batch_size: 1
  learning_rate: 1e-4
  activation_checkpointing: false
  logging_steps: 5
  eval_strategy: epoch
  eval_on_start: true
  save_total_limit: 1
