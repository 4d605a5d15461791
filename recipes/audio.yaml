# Conversations with sound, packed, with LoRA on the language model. It needs the extra `media`, and a GPU.
model:
  model_name_or_path: Qwen/Qwen2-Audio-7B-Instruct
  dtype: bfloat16
  use_peft: true
  lora_target_modules: [gate_proj, up_proj, down_proj]
data:
  datasets:
    - path: recipes/data/media/tones.jsonl
      eval_size: 2
  media_dir: recipes/data/media
  max_length: 512
  packing: true
training:
  output_dir: out/audio
  num_train_epochs: 4
  per_device_train_batch_size: 1
  learning_rate: 1e-4
  logging_steps: 1
  save_total_limit: 1
