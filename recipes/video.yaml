# Conversations with video. It needs the extra `media`; and the model's processor needs torchvision and num2words.
model:
  model_name_or_path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  use_peft: true
  lora_target_modules: [gate_proj, up_proj, down_proj]  # the tower has none of these
data:
  datasets:
    - path: recipes/data/media/moves.jsonl
      eval_size: 2
  media_dir: recipes/data/media
  max_length: 1024
  packing: true
training:
  output_dir: out/video
  num_train_epochs: 3
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
  learning_rate: 1e-3
  activation_checkpointing: false
  logging_steps: 1
  save_total_limit: 1
