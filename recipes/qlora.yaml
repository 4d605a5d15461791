# QLoRA: a LoRA adapter on a model whose weights are loaded in 4 bits. It needs the extra `qlora`.
# On a GPU, add model.dtype=bfloat16.
model:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  load_in_4bit: true
  use_peft: true
  lora_target_modules: all-linear
data:
  datasets:
    - path: recipes/data/support.jsonl
      eval_size: 4
  max_length: 256
  packing: true
training:
  output_dir: out/qlora
  num_train_epochs: 2
  per_device_train_batch_size: 1
  learning_rate: 5e-4
  logging_steps: 5
  eval_strategy: epoch
  eval_on_start: true
  save_total_limit: 1
