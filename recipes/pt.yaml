# Continued pre-training. Documents are joined into rows of max_length, and do not attend to each other.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  stage: pt
  datasets:
    - path: recipes/data/manual.jsonl
      eval_size: 2
  max_length: 128
training:
  output_dir: out/pt
  num_train_epochs: 2
  per_device_train_batch_size: 2
  learning_rate: 5e-5
  eval_strategy: epoch
