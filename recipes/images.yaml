# Conversations with images, packed, with LoRA on the language model. It needs the extra `images`.
model:
  model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  use_peft: true
  lora_target_modules: [gate_proj, up_proj, down_proj]  # the tower has none of these
data:
  datasets:
    - path: recipes/data/media/shapes.jsonl
      eval_size: 2
  media_dir: recipes/data/media
  max_length: 1280
  packing: true
training:
  output_dir: out/images
  num_train_epochs: 3
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
  learning_rate: 1e-3
  activation_checkpointing: false
  logging_steps: 1
  save_total_limit: 1
