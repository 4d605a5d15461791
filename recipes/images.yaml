# Conversations with images, packed. It needs the extra `images`.
model: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  datasets:
    - path: recipes/data/media/shapes.jsonl
      eval_size: 2
  media_dir: recipes/data/media
  max_length: 2048
  packing: true
training:
  output_dir: out/images
  num_train_epochs: 2
  per_device_train_batch_size: 1
  per_device_eval_batch_size: 1
  learning_rate: 5e-5
  logging_steps: 1
  save_total_limit: 1
