# A reward model, from pairs of a chosen and a rejected reply.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  stage: rm
  datasets:
    - path: recipes/data/preferences.jsonl
      eval_size: 2
  max_length: 256
training:
  output_dir: out/rm
  num_train_epochs: 1
  per_device_train_batch_size: 2
  learning_rate: 1e-5
